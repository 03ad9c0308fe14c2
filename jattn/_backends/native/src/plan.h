// How a call is cut into tiles and shared between threads, and which tiles it skips.

constexpr int kTileRows = 64, kTileKeys = 64;  // as in kernel.py's tile

// As in the engine's plan.py, which has no NegligibleBias. That is a tile whose biases are all
// kFaintBias or less, as where a mask is filled with the lowest float. It is skipped if its weights
// must be 0.
enum Cover : int8_t { Empty, Partial, Full, NegligibleBias };
constexpr float kFaintBias = -0x1p15f;  // as in program.py

// A run of key tiles with the same cover. It begins where the one before it ends.
struct Run {
  uint32_t bits;
  Index end() const { return bits >> 2; }
  Cover cover() const { return Cover(bits & 3); }
};

// Up to kTileRows queries of one key/value head, one a lane. Spare lanes repeat the last query,
// so they read no key that it does not.
struct QueryTile {
  Index plan_row;
  // How far it has come along that row: its run, where that begins, and its first note.
  const Run* run;
  Index run_start, note;
  int rows, lanes;
  int32_t position[kTileRows], member[kTileRows];
  std::vector<uint64_t>
      listed_by;  // with a MaskList: for each key, a bit for each lane that lists it
};

// Where an operand keeps the row of each query of a tile.
template <class T>
struct TileRows {
  char* start;
  Index group, query;
  const QueryTile& tile;

  T* operator[](int i) const {
    return reinterpret_cast<T*>(start + tile.member[i] * group + tile.position[i] * query);
  }

  void gather(T* to) const {
    for (int i = 0, lanes = tile.lanes; i < lanes; ++i) to[i] = *(*this)[i];
  }
};

class Plan {
 public:
  explicit Plan(const Call& call)
      : call(call),
        member_tiles(ceil_div(call.group, call.members)),
        query_tiles(member_tiles * ceil_div(call.q_len, kTileRows)),
        keys(call.has(List) ? std::min(call.k_len, call.list_length * call.list_block)
                            : call.k_len),
        key_tiles(ceil_div(keys, kTileKeys)),
        rows(call.members * std::min<Index>(call.q_len, kTileRows)),
        lanes(whole_vectors(rows)),
        narrow(rows <= kNarrow),
        in_cache(call[Q].bytes + call[K].bytes + call[V].bytes < 2 << 20),
        threads(useful_threads()),
        only_run_{uint32_t(key_tiles << 2 | (call.program.has(Mask) ? Partial : Full))} {
    if (call.has(Runs) && !call.has(MaskList)) make_room_for_notes();
  }

  const Call& call;
  const Index member_tiles, query_tiles;
  const Index keys, key_tiles;  // the most that a query tile meets
  const Index rows, lanes;      // of the largest tile
  const bool narrow;            // few rows, as in decoding
  const bool in_cache;  // so small that prefetching for the next task costs more than it saves
  const Index threads;

  // How many of the `size` query tiles from `begin` on this head has. It may be 0 or less.
  Index tiles_from(const Head& head, Index begin, Index size) const {
    const Index all =
        head.q_len == call.q_len ? query_tiles : member_tiles * ceil_div(head.q_len, kTileRows);
    return std::min(size, all - begin);
  }

  // How many query tiles to take through the keys together: as many as stay in the second-level
  // cache, while every thread still gets several tasks.
  Index block_tiles(Index floats_per_row) const {
    Index tiles = std::clamp<Index>(1024 / floats_per_row, 1, 8);
    while (tiles > 1 && call.kv_heads * ceil_div(query_tiles, tiles) < 8 * threads) tiles /= 2;
    return std::min(tiles, query_tiles);
  }

  // Into how many parts to cut each of `tasks` tasks so that the threads get equal shares.
  Index parts(Index tasks, Index limit) const {
    if (tasks >= 4 * threads) return 1;
    return std::max<Index>(1, std::min(threads / std::gcd(tasks, threads), limit));
  }

  template <class T = char>
  TileRows<T> rows_of(const Head& head, Index name, const QueryTile& tile) const {
    return {head.get(name), call[name].group, call[name].query, tile};
  }

  // Whether an operand may differ between the queries of one tile.
  bool varies_by_lane(const Operand& x) const { return x.query || (x.group && call.members > 1); }

  // The first member of the group, and the first query, of a tile.
  std::pair<Index, Index> corner(Index index) const {
    return {index % member_tiles * call.members, index / member_tiles * kTileRows};
  }

  void describe(QueryTile& tile, const Head& head, Index index) const {
    const auto [member, position] = corner(index);
    const int members = std::min(call.members, call.group - member);
    const int positions = std::min<Index>(kTileRows, head.q_len - position);
    int i = 0;
    for (int m = 0; m < members; ++m) {
      for (int p = 0; p < positions; ++p, ++i) {
        tile.member[i] = member + m, tile.position[i] = position + p;
      }
    }
    tile.rows = i, tile.lanes = whole_vectors(i);
    std::fill(tile.member + i, tile.member + tile.lanes, tile.member[i - 1]);
    std::fill(tile.position + i, tile.position + tile.lanes, tile.position[i - 1]);
    if (call.has(MaskList)) mark_listed(tile, head.get<int32_t>(MaskList));
    tile.plan_row = tile.run_start = tile.note = 0, tile.run = &only_run_;
    if (!call.has(Runs)) return;
    const Operand& x = call[Runs];
    const char* row =
        head.get(Runs) + member / call.members * x.group + position / kTileRows * x.query;
    tile.run = reinterpret_cast<const Run*>(row);
    tile.plan_row = (row - x.data) / (call.runs * sizeof(Run));
    if (!notes_.empty()) tile.note = first_note_[tile.plan_row];
  }

  // Moves a query tile on to `key_tile`. Gives that, or the end of the empty run that it lies in.
  JATTN_INLINE Index skip_empty(QueryTile& tile, Index key_tile) const {
    for (; tile.run->end() <= key_tile; tile.run_start = tile.run++->end()) {
      if (tile.run->cover() == Partial) tile.note += tile.run->end() - tile.run_start;
    }
    return tile.run->cover() == Empty ? tile.run->end() : key_tile;
  }

  JATTN_INLINE Cover cover(const QueryTile& tile, Index key_tile) const {
    if (tile.run->cover() != Partial || notes_.empty()) return tile.run->cover();
    return Cover(__atomic_load_n(&notes_[tile.note + key_tile - tile.run_start], __ATOMIC_RELAXED));
  }

  // Heads usually share a mask, so the first to find a partial tile empty or full tells the others.
  void note(const QueryTile& tile, Index key_tile, Cover found) const {
    if (notes_.empty()) return;
    __atomic_store_n(&notes_[tile.note + key_tile - tile.run_start], found, __ATOMIC_RELAXED);
  }

 private:
  __attribute__((noinline)) void mark_listed(QueryTile& tile, const int32_t* lists) const {
    const Index size = call.list_block, length = call.list_length, k_len = call.k_len;
    const uint32_t blocks = ceil_div(k_len, size);
    tile.listed_by.assign(k_len, 0);
    uint64_t* const listed_by = tile.listed_by.data();
    for (int i = 0, end = 0; i < tile.lanes; i = end) {
      const Index row = tile.position[i] / call.list_queries;
      while (end < tile.lanes && tile.position[end] / call.list_queries == row) ++end;
      const uint64_t lanes = row_bits(i, end);
      for (const int32_t *at = lists + row * length, *stop = at + length; at < stop; ++at) {
        const uint32_t block = *at;
        if (block >= blocks) continue;
        listed_by[block * size] |= lanes;
        if (size == 1) continue;
        const Index last = std::min((block + 1) * size, k_len);
        for (Index key = block * size + 1; key < last; ++key) listed_by[key] |= lanes;
      }
    }
  }

  Index useful_threads() const {
    // In multiply-adds: with less than this each, waking a thread costs more than it saves.
    constexpr double kShare = 1 << 20;
    const double queries = double(call.kv_heads) * query_tiles * lanes;
    const double indexer = double(call.kv_heads) * call.q_len * call.index_heads * call.d;
    const double work = (keys + 32) * (queries * (call.d + call.dv + 16) + indexer);
    return std::clamp<double>(work / kShare, 1, call.pool.threads);
  }

  // One for each partial tile, if heads share the plan. A function without bounds leaves all tiles
  // partial, so there is a limit.
  void make_room_for_notes() {
    const Index plan_rows = call[Runs].bytes / sizeof(Run) / call.runs;
    if (plan_rows == call.kv_heads * query_tiles) return;
    const Run* run = reinterpret_cast<const Run*>(call[Runs].data);
    Index count = 0;
    for (Index row = 0; row < plan_rows; ++row) {
      first_note_.push_back(count);
      for (Index i = 0, start = 0; i < call.runs; ++i, start = run++->end()) {
        if (run->cover() == Partial) count += run->end() - start;
      }
    }
    if (count <= 16 << 20) notes_.assign(count, Partial);
  }

  const Run only_run_;  // for a call without a plan
  std::vector<Index> first_note_;
  mutable std::vector<int8_t> notes_;
};
