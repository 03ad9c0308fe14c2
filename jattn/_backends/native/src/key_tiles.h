// Which keys a tile holds, and where they lie: in order, on a list, or in the pages of a pool.

// One index for each key of a tile.
struct Indices {
  Index first = 0;
  bool consecutive = true;
  int32_t each[kTileKeys];  // unless they are consecutive
  Index operator[](Index key) const { return consecutive ? first + key : each[key]; }
};

struct KeyTile {
  Index number = 0;
  int count = 0;
  Indices slots;  // along the grid's key axis
  Indices rows;   // of K, V and their scales
};

class KeyTiles {
 public:
  explicit KeyTiles(const Call& call)
      : call_(call), seen_(call.has(List) ? ceil_div(call.k_len, call.list_block) : 0) {}

  void seek(const Head& head) {
    pages_ = head.get<int32_t>(Pages), keys_ = call_.k_len;
    if (call_.has(List)) read_list(head.get<int32_t>(List));
  }

  Index count() const { return ceil_div(keys_, kTileKeys); }

  JATTN_INLINE void describe(KeyTile& tile, Index number) const {
    const Index first = number * kTileKeys;
    tile.number = number, tile.count = std::min<Index>(kTileKeys, keys_ - first);
    tile.slots.first = tile.rows.first = first;
    if (!call_.has(List) && !pages_) return;
    if (call_.has(List)) look_up(tile.slots, first, tile.count, blocks_.data(), call_.list_block);
    if (!pages_) {
      tile.rows = tile.slots;
    } else if (tile.slots.consecutive) {
      look_up(tile.rows, tile.slots.first, tile.count, pages_, call_.page_size);
    } else {
      for (Index j = 0, size = call_.page_size; j < tile.count; ++j) {
        tile.rows.each[j] = pages_[tile.slots[j] / size] * size + tile.slots[j] % size;
      }
      tile.rows.consecutive = false;
    }
  }

 private:
  // Drops repeats and entries that name no block. The last block may be short, so it goes last.
  void read_list(const int32_t* list) {
    const Index size = call_.list_block, last = seen_.size() - 1;
    blocks_.clear();
    for (Index i = 0; i < call_.list_length; ++i) {
      const Index block = list[i];
      if (block < 0 || block > last || std::exchange(seen_[block], 1)) continue;
      if (block < last) blocks_.push_back(block);
    }
    keys_ = blocks_.size() * size;
    if (seen_[last]) blocks_.push_back(last), keys_ += call_.k_len - last * size;
    for (int32_t block : blocks_) seen_[block] = 0;
  }

  // Entries `first` to `first + count - 1` of some blocks of `size` indices, laid end to end.
  static void look_up(Indices& to, Index first, int count, const int32_t* blocks, Index size) {
    blocks += first / size;
    Index offset = first % size;
    to.first = *blocks * size + offset, to.consecutive = true;
    if (offset + count <= size) return;
    for (int j = 0; j < count; ++j) {
      to.each[j] = *blocks * size + offset;
      to.consecutive &= to.each[j] == to.first + j;
      if (++offset == size) offset = 0, ++blocks;
    }
  }

  const Call& call_;
  const int32_t* pages_ = nullptr;
  std::vector<int32_t> blocks_;
  std::vector<uint8_t> seen_;
  Index keys_ = 0;
};
