// Which parts of a tile are worth computing. In a partial tile the mask runs before any product,
// and each few lanes get only the run of keys that they read.

struct Piece {
  int lane, lanes, key, keys;
  Matrix of(Matrix tile) const { return tile.from(key, lane); }
  Place strip(int at_lane) const { return {at_lane, key, keys}; }
};

class Pieces {
 public:
  explicit Pieces(const Plan& plan)
      : plan_(plan), allowed_(plan.call.program.has(Mask) ? kTileKeys : 0, plan.lanes) {}

  // False if the tile turns out to be empty.
  bool cut(Machine& machine, const QueryTile& tile, const KeyTile& key_tile, Cover cover) {
    // Short heads are one tile each, and mostly share their mask with the head before.
    const std::pair<Index, int> which{tile.plan_row * plan_.key_tiles + key_tile.number, tile.rows};
    if (std::exchange(last_, which) == which && partial && plan_.call.has(Runs)) return true;
    const int keys = key_tile.count;
    pieces_[0] = {0, tile.lanes, 0, keys}, count_ = 1;
    read = ~uint64_t{0} >> (kTileKeys - keys);
    if (cover != Full) {
      cover = evaluate(machine, tile.lanes, keys);
      if (cover != Partial) plan_.note(tile, key_tile.number, cover);
    }
    faint = cover == NegligibleBias, partial = faint || cover == Partial;
    return cover != Empty;
  }

  const Piece* begin() const { return pieces_; }
  const Piece* end() const { return pieces_ + count_; }

  // The mask of a partial tile.
  Strip allowed(Place place) const { return strip_of(allowed_.from(place.key, place.lane)); }

  // Whether a key that nothing reads lies between keys that are read.
  bool has_gaps() const {
    const uint64_t run = read >> __builtin_ctzll(read);
    return run & (run + 1);
  }

  bool partial = false, faint = false;
  uint64_t read = 0;  // a bit for each key that some query reads

 private:
  static constexpr int kWidth = std::max(16, 2 * kLanes);  // narrower products would be slow

  static Piece around(int lane, int lanes, uint64_t keys) {
    const int first = __builtin_ctzll(keys);
    return {lane, lanes, first, kTileKeys - __builtin_clzll(keys) - first};
  }

  __attribute__((noinline)) Cover evaluate(Machine& machine, int lanes, int keys) {
    const Matrix allowed = allowed_;
    Ints all = ~Ints{}, either{};
    int area = 0;
    read = 0, count_ = 0;
    for (int lane = 0; lane < lanes; lane += kWidth) {
      const int width = std::min(kWidth, lanes - lane);
      Ints some{};
      for (int i = lane; i < lane + width; i += kLanes) {
        const Strip may = machine.run(Mask, {i, 0, keys});
        for (int j = 0; j < keys; ++j) {
          const Ints x = may.at<Ints>(j);
          store(allowed[j] + i, (Vec)x);
          all &= x, some |= x;
        }
      }
      if (!any(some)) continue;
      either |= some;
      uint64_t wanted = 0;
      for (int j = 0; j < keys; ++j) {
        Ints x = load<Ints>(allowed[j] + lane);
        for (int i = kLanes; i < width; i += kLanes) x |= load<Ints>(allowed[j] + lane + i);
        wanted |= uint64_t{any(x)} << j;
      }
      read |= wanted;
      area += width * (pieces_[count_++] = around(lane, width, wanted)).keys;
    }
    if (!read) return Empty;
    const Piece whole = around(0, lanes, read);
    if (5 * area > 4 * lanes * whole.keys) pieces_[0] = whole, count_ = 1;
    if (!any(either & 1)) return NegligibleBias;
    return any(all >= 0) ? Partial : Full;
  }

  const Plan& plan_;
  Scratch allowed_;
  Piece pieces_[kTileRows / kWidth];
  int count_ = 0;
  std::pair<Index, int> last_;  // the last tile's place in the plan, and its rows
};
