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
      : plan_(plan),
        has_list_(plan.call.has(MaskList)),
        varies_by_lane_(plan.rows > 1 && (has_list_ || mask_varies_by_lane(plan))),
        allowed_(has_list_ || plan.call.program.has(Mask) ? kTileKeys : 0, plan.lanes) {}

  // False if the tile turns out to be empty.
  bool cut(Machine& machine, const QueryTile& tile, const KeyTile& key_tile, Cover cover) {
    const int keys = key_tile.count;
    if (has_list_) {
      const uint64_t* listed_by = tile.listed_by.data() + key_tile.slots.first;
      if (std::all_of(listed_by, listed_by + keys, std::logical_not{})) return false;
      return settle(evaluate<true>(machine, tile.lanes, keys, listed_by, cover != Full));
    }
    // Short heads are one tile each, and mostly share their mask with the head before.
    const std::pair<Index, int> which{tile.plan_row * plan_.key_tiles + key_tile.number, tile.rows};
    if (std::exchange(last_, which) == which && partial && plan_.call.has(Runs)) return true;
    pieces_[0] = {0, tile.lanes, 0, keys}, count_ = 1;
    read = ~uint64_t{0} >> (kTileKeys - keys);
    if (cover != Full) {
      cover = evaluate<false>(machine, tile.lanes, keys);
      if (cover != Partial) plan_.note(tile, key_tile.number, cover);
    }
    return settle(cover);
  }

  const Piece* begin() const { return pieces_; }
  const Piece* end() const { return pieces_ + count_; }

  // The mask of a partial tile.
  Strip allowed(Place place) const { return strip_of(allowed_.from(place.key, place.lane)); }

  bool allows(int key, int lane) const { return load<int32_t>(allowed_[key] + lane) < 0; }

  // A bit for each query that reads some key.
  uint64_t readers(const QueryTile& tile, int keys) const {
    uint64_t found = partial ? 0 : ~uint64_t{0};
    for (int i = 0; partial && i < tile.lanes; i += kLanes) {
      Ints some{};
      for (int j = 0; j < keys; ++j) some |= load<Ints>(allowed_[j] + i);
      for (int n = 0; n < kLanes; ++n) found |= uint64_t{some[n] < 0} << (i + n);
    }
    return found & row_bits(0, tile.rows);
  }

  // The rows of K or V for this tile's products, such that no NaN crosses the mask.
  JATTN_INLINE CleanRows clean_keys(FiniteRows& rows) const {
    const int first = __builtin_ctzll(read), end = kTileKeys - __builtin_clzll(read);
    const bool all_allowed = !partial || (!varies_by_lane_ && read == row_bits(first, end));
    return all_allowed ? CleanRows{rows.as_they_are()} : rows.cleaned(first, end);
  }

  // The same for rows of q or of the output's gradient.
  JATTN_INLINE CleanRows clean_queries(FiniteRows& rows, const QueryTile& tile) const {
    return partial ? rows.cleaned(0, tile.rows) : CleanRows{rows.as_they_are()};
  }

  // Calls `visit(key, lane)` where the mask allows, for the keys and lanes that have these bits.
  template <class Visit>
  __attribute__((noinline, cold)) void each_allowed(const Piece& piece, uint64_t keys,
                                                    uint64_t lanes, Visit visit) const {
    keys &= read & row_bits(piece.key, piece.key + piece.keys);
    lanes &= row_bits(piece.lane, piece.lane + piece.lanes);
    for (; keys; keys &= keys - 1) {
      for (uint64_t left = lanes; left; left &= left - 1) {
        const int key = __builtin_ctzll(keys), lane = __builtin_ctzll(left);
        if (allows(key, lane)) visit(key, lane);
      }
    }
  }

  bool partial = false, faint = false;
  uint64_t read = 0;  // a bit for each key that some query reads

 private:
  static constexpr int kWidth = std::max(16, 2 * kLanes);  // narrower products would be slow

  static Piece around(int lane, int lanes, uint64_t keys) {
    const int first = __builtin_ctzll(keys);
    return {lane, lanes, first, kTileKeys - __builtin_clzll(keys) - first};
  }

  static bool mask_varies_by_lane(const Plan& plan) {
    const Program& program = plan.call.program;
    for (int i = program.stages[Mask].begin; i < program.stages[Mask].end; ++i) {
      const auto [operation, to, a, b, array] = program.code[i];
      if (operation == Operation::load_by_distance) return true;
      if (operation == Operation::load && plan.varies_by_lane(plan.call[kNames + array]))
        return true;
    }
    return false;
  }

  bool settle(Cover cover) {
    faint = cover == NegligibleBias, partial = faint || cover == Partial;
    return cover != Empty;
  }

  // With kListed, a lane reads only the keys that it lists.
  template <bool kListed>
  __attribute__((noinline)) Cover evaluate(Machine& machine, int lanes, int keys,
                                           const uint64_t* listed_by = nullptr,
                                           bool run_mask = true) {
    const Ints everything = ~Ints{};
    const Matrix allowed = allowed_;
    Ints all = ~Ints{}, either{};
    int area = 0;
    read = 0, count_ = 0;
    for (int lane = 0; lane < lanes; lane += kWidth) {
      const int width = std::min(kWidth, lanes - lane);
      int reading = 0;  // the lanes up to the last vector that reads, as padding follows it
      for (int i = lane; i < lane + width; i += kLanes) {
        Ints some{};
        const Strip may = run_mask ? machine.run(Mask, {i, 0, keys})
                                   : Strip{reinterpret_cast<const float*>(&everything), 0};
        Bits own_bit;
        for (int n = 0; n < kLanes; ++n) own_bit[n] = 1u << (i + n) % 32;
        for (int j = 0; j < keys; ++j) {
          Ints x = may.at<Ints>(j);
          if constexpr (kListed) x &= (own_bit & uint32_t(listed_by[j] >> (i & 32))) != 0;
          store(allowed[j] + i, (Vec)x);
          all &= x, some |= x;
        }
        if (any(some)) either |= some, reading = i + kLanes - lane;
      }
      if (!reading) continue;
      uint64_t wanted = 0;
      for (int j = 0; j < keys; ++j) {
        Ints x = load<Ints>(allowed[j] + lane);
        for (int i = kLanes; i < width; i += kLanes) x |= load<Ints>(allowed[j] + lane + i);
        wanted |= uint64_t{any(x)} << j;
      }
      read |= wanted;
      area += reading * (pieces_[count_++] = around(lane, reading, wanted)).keys;
    }
    if (!read) return Empty;
    const Piece whole = around(0, lanes, read);
    if (5 * area > 4 * lanes * whole.keys) pieces_[0] = whole, count_ = 1;
    if (!any(either & 1)) return NegligibleBias;
    return any(all >= 0) ? Partial : Full;
  }

  const Plan& plan_;
  const bool has_list_, varies_by_lane_;  // whether the queries of a tile may differ in their masks
  Scratch allowed_;
  Piece pieces_[kTileRows / kWidth];
  int count_ = 0;
  std::pair<Index, int> last_;  // the last tile's place in the plan, and its rows
};
