// The pass for jattn.statistics: each tile's weights are computed again, and summed or ranked.
// It computes only the results that the call has.
//
// A task takes one "owner" of the sums over queries, which is a key/value head, or one of `parts`
// interleaved shares of its queries. Each part sums in a copy of its own, and the copies are added
// in a fixed order.

class Statistics : Worker {
 public:
  Statistics(const Plan& plan, Index block_tiles, Index parts)
      : Worker(plan, parts, true),
        top_(call_.has(TopScores) || call_.has(TopKeys) ? call_.top : 0),
        columns_(call_.has(WeightMap) ? call_.map_columns : 0),
        columns_by_query_(columns_ ? plan.lanes : 0, columns_) {
    block_.reserve(block_tiles);
    for (Index i = 0; i < block_tiles; ++i) block_.emplace_back(plan, top_, columns_);
  }

  // `arrays` is the call, with this part's copies in place of KeyMass and WeightMap.
  void run(const Call& arrays, Index owner, Index sharers, Index part) {
    const Index size = block_.size(), blocks = ceil_div(plan_.query_tiles, size);
    head_.seek(arrays, 0, owner);
    clear_sums();
    for (Index block = part; block < sharers * blocks; block += parts_) {
      head_.seek(arrays, block / blocks, owner);
      const Index begin = block % blocks * size, count = plan_.tiles_from(head_, begin, size);
      for (Index i = 0; i < count; ++i) start(block_[i], begin + i);
      over_key_tiles(block_.data(), count, [](Index) { return true; }, [&] { visit_keys(count); });
      for (Index i = 0; i < count; ++i) finish(block_[i]);
    }
    report_visits();
  }

 private:
  struct Tile : QueryTile {
    Tile(const Plan& plan, Index top, Index columns)
        : q(plan.lanes, plan.call.d),
          top_scores(top, plan.lanes),
          top_keys(top, plan.lanes),
          column_sums(whole_vectors(columns), plan.lanes) {
      if (columns) clear(column_sums, whole_vectors(columns));
    }
    QueryRows q;
    Scratch top_scores, top_keys;  // [top, queries], best first; the keys are integers
    Scratch column_sums;           // [the map's columns, queries]
    Index first_column, end_column;  // outside these, column_sums is zero
    float peak[kTileRows], total[kTileRows], log_total[kTileRows], entropy[kTileRows];
  };

  float& key_mass(Index member, Index key) const {
    const Operand& x = call_[KeyMass];
    return *reinterpret_cast<float*>(head_.get(KeyMass) + member * x.group + key * x.key);
  }

  float* map_row(Index member, Index row) const {
    char* const map = head_.get(WeightMap) + member * call_[WeightMap].group;
    return reinterpret_cast<float*>(map) + row * columns_;
  }

  void clear_sums() {
    for (Index member = 0; member < call_.group; ++member) {
      for (Index key = 0; call_.has(KeyMass) && key < call_.k_len; ++key) key_mass(member, key) = 0;
      if (columns_) std::fill_n(map_row(member, 0), call_.map_rows * columns_, 0.f);
    }
  }

  __attribute__((noinline)) void start(Tile& tile, Index index) {
    plan_.describe(tile, head_, index);
    tile.q.read(plan_, head_, Q, tile, [&](int) { return call_.scale; }, [](int) { return false; });
    plan_.rows_of<float>(head_, Peak, tile).gather(tile.peak);
    plan_.rows_of<float>(head_, Total, tile).gather(tile.total);
    std::fill(tile.total + tile.rows, tile.total + tile.lanes, 0.f);
    for (int i = 0; i < tile.lanes; ++i) {
      tile.log_total[i] = tile.total[i] == 0 ? 0 : std::log(tile.total[i]);
      tile.entropy[i] = 0;
    }
    for (Index rank = 0; rank < top_; ++rank) {
      std::fill_n(tile.top_scores[rank], tile.rows, kMasked);
      std::fill_n(tile.top_scores[rank] + tile.rows, tile.lanes - tile.rows, INFINITY);  // unbeaten
      for (int i = 0; i < tile.lanes; i += kLanes) store(tile.top_keys[rank] + i, splat_bits(-1));
    }
    tile.first_column = columns_, tile.end_column = 0;
  }

  void visit_keys(Index count) {
    bool read = false;
    for (Index i = 0; i < count; ++i) {
      if (!enter(block_[i])) continue;
      if (!std::exchange(read, true)) {
        read_keys(1);
        const int32_t width = call_.keys_per_column;
        for (int j = 0; columns_ && j < keys_.count; ++j) {
          column_[j] = int32_t(keys_.slots[j]) / width;
        }
      }
      for (const Piece& piece : pieces_) summarize(block_[i], piece);
    }
  }

  __attribute__((noinline)) void summarize(Tile& tile, const Piece& piece) {
    multiply_scores(tile, tile.q, piece);
    for (int i = piece.lane; i < piece.lane + piece.lanes; i += kLanes) {
      const Place place = piece.strip(i);
      modify_and_mask(scores_, place);
      if (top_) call_.has(List) ? rank<false>(tile, place) : rank<true>(tile, place);
      if (call_.has(Entropy) || call_.has(KeyMass) || columns_) weigh(tile, place);
      if (columns_) add_to_columns(tile, place);
    }
    if (call_.has(KeyMass)) add_to_key_mass(tile, piece);
  }

  // An insertion sort in each lane. Of equal scores, the earlier key is ahead.
  template <bool kKeysInOrder>
  void rank(Tile& tile, Place place) {
    const Matrix scores = scores_.from(place.key, place.lane);
    const Matrix best = tile.top_scores.from(0, place.lane);
    const Matrix keys = tile.top_keys.from(0, place.lane);
    const Index last = top_ - 1;
    for (int j = 0; j < place.keys; ++j) {
      const Vec score = load(scores[j]);
      Vec held = load(best[last]);
      if (!any(kKeysInOrder ? score > held : score >= held)) continue;
      const Vec key = splat_bits(keys_.slots[place.key + j]);
      Vec held_key = load(keys[last]);
      Ints beats = ahead<kKeysInOrder>(score, key, held, held_key);
      for (Index rank = last; rank > 0; --rank) {
        const Vec above = load(best[rank - 1]), above_key = load(keys[rank - 1]);
        const Ints beats_above = ahead<kKeysInOrder>(score, key, above, above_key);
        store(best[rank], beats_above ? above : max(score, held));
        store(keys[rank], beats_above ? above_key : beats ? key : held_key);
        held = above, held_key = above_key, beats = beats_above;
      }
      store(best[0], max(score, held));
      store(keys[0], beats ? key : held_key);
    }
  }

  template <bool kKeysInOrder>
  static JATTN_INLINE Ints ahead(Vec score, Vec key, Vec other, Vec other_key) {
    if constexpr (kKeysInOrder) return score > other;
    return (score > other) | ((score == other) & ((Ints)key < (Ints)other_key));
  }

  // Turns scores into weights, which are exactly 0 where masked and in a spare lane.
  void weigh(Tile& tile, Place place) {
    constexpr int kCount = 4;
    const Matrix scores = scores_.from(place.key, place.lane);
    const Vec peak = load(tile.peak + place.lane), total = load(tile.total + place.lane);
    const Vec inverse = 1 / total, log_total = load(tile.log_total + place.lane);
    const Ints reads = total != 0;
    Vec entropy{};
    JATTN_EACH (n) store(scores[place.keys + n], splat(kMasked));
    for (int j = 0; j < place.keys; j += kCount) {
      Vec x[kCount];
      JATTN_EACH (n) x[n] = load(scores[j + n]) - peak;
      exp_each(x);
      JATTN_EACH (n) {
        const Vec score = load(scores[j + n]);
        const Vec weight = (Vec)(reads & (score != kMasked) & (Ints)(x[n] * inverse));
        x[n] = (Vec)((weight != 0) & (Ints)(weight * (log_total - (score - peak))));
        store(scores[j + n], weight);
      }
      entropy += (x[0] + x[1]) + (x[2] + x[3]);
    }
    store(tile.entropy + place.lane, load(tile.entropy + place.lane) + entropy);
  }

  void add_to_columns(Tile& tile, Place place) {
    const Matrix weights = scores_.from(0, place.lane), sums = tile.column_sums.from(0, place.lane);
    Index first = tile.first_column, end = tile.end_column;
    for (int j = place.key, stop = j + place.keys; j < stop;) {
      const Index column = column_[j];
      Vec sum = load(weights[j]);
      for (++j; j < stop && column_[j] == column; ++j) sum += load(weights[j]);
      store(sums[column], load(sums[column]) + sum);
      first = std::min(first, column), end = std::max(end, column + 1);
    }
    tile.first_column = first, tile.end_column = end;
  }

  // The heads that share a tile each have a run of its lanes.
  void add_to_key_mass(const Tile& tile, const Piece& piece) {
    const Matrix weights = scores_.from(piece.key);
    const int end = std::min(piece.lane + piece.lanes, tile.rows);
    for (int begin = piece.lane, stop = begin; begin < end; begin = stop) {
      const int member = tile.member[begin];
      while (stop < end && tile.member[stop] == member) ++stop;
      for (int j = 0; j < piece.keys; j += kLanes) {
        Vec sums[kLanes] = {};
        for (int i = begin / kLanes * kLanes; i < stop; i += kLanes) {
          const Ints own = load<Ints>(tile.member + i) == member;
          JATTN_UNROLL
          for (int n = 0; n < kLanes; ++n) {
            sums[n] += (Vec)(own & load<Ints>(weights[std::min(j + n, piece.keys - 1)] + i));
          }
        }
        const Vec mass = sum_each(sums);
        for (int n = 0; n < std::min(kLanes, piece.keys - j); ++n) {
          key_mass(member, keys_.slots[piece.key + j + n]) += mass[n];
        }
      }
    }
  }

  __attribute__((noinline)) void finish(Tile& tile) {
    write_by_query(tile, Entropy, {tile.entropy, 0}, 1);
    write_by_query(tile, TopScores, tile.top_scores, top_);
    write_by_query(tile, TopKeys, tile.top_keys, top_);
    if (tile.first_column < tile.end_column) add_to_map(tile);
  }

  // `from` is [count, queries], of any type of 32 bits.
  void write_by_query(const Tile& tile, Name name, Matrix from, Index count) {
    if (!call_.has(name)) return;
    const auto to = plan_.rows_of<float>(head_, name, tile);
    for (int i = 0; i < tile.rows; ++i) {
      for (Index n = 0; n < count; ++n) std::memcpy(to[i] + n, from[n] + i, sizeof(float));
    }
  }

  // Queries in the same row of the map are summed first, which keeps the long sums accurate.
  void add_to_map(Tile& tile) {
    const Index first = tile.first_column / kLanes * kLanes, count = tile.end_column - first;
    const Matrix sums = columns_by_query_;
    transpose(sums, tile.column_sums.from(first), count, tile.lanes);
    clear(tile.column_sums.from(first), count);
    const auto rows = plan_.rows_of<int32_t>(head_, MapRow, tile);
    const auto target = [&](int i) { return map_row(tile.member[i], *rows[i]) + first; };
    for (int i = 0; i < tile.rows; ++i) {
      const bool same_row = i + 1 < tile.rows && target(i + 1) == target(i);
      write_row(same_row ? sums[i + 1] : target(i), sums[i], count, 1, true);
    }
  }

  const Index top_, columns_;  // 0 if that result is not wanted
  Scratch columns_by_query_;
  int32_t column_[kTileKeys];  // of the map, for each key of the tile
  std::vector<Tile> block_;
};

inline void statistics(const Call& call) {
  constexpr Index kCopiedBytes = 64 << 20;
  const Plan plan(call);
  zero(call[Visits]);
  const Index block_tiles = plan.block_tiles(2 * call.d);
  const Index bytes = call[KeyMass].bytes + call[WeightMap].bytes;
  const Index owners = call.owners(), sharers = call.kv_heads / owners;
  const Index blocks = sharers * ceil_div(plan.query_tiles, block_tiles);
  const Index parts = plan.parts(owners, std::min(blocks, 1 + kCopiedBytes / (bytes + 1)));
  // The first part sums in the results themselves.
  std::vector<Call> arrays(parts, call);
  std::vector<std::unique_ptr<float[]>> copies;
  for (Index part = 1; part < parts; ++part) {
    for (Name name : {KeyMass, WeightMap}) {
      if (!call.has(name)) continue;
      copies.emplace_back(new float[call[name].bytes / sizeof(float)]);
      arrays[part].operands[name].data = reinterpret_cast<char*>(copies.back().get());
    }
  }
  Tasks::run(call.pool, plan.threads, owners * parts, [&](Tasks& tasks) {
    Statistics worker(plan, block_tiles, parts);
    for (Tasks::Turn turn; tasks.take(turn);) {
      worker.run(arrays[turn.task % parts], turn.task / parts, sharers, turn.task % parts);
    }
  });
  const auto floats = [](const Operand& x) { return reinterpret_cast<float*>(x.data); };
  for (Index part = 1; part < parts; ++part) {
    for (Name name : {KeyMass, WeightMap}) {
      write_row(floats(call[name]), floats(arrays[part][name]), call[name].bytes / 4, 1, true);
    }
  }
}
