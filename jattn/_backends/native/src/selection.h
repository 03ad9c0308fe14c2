// The pass for jattn.select_keys. The grid has one head, and a query's row of Q holds all heads of
// the indexer. Here the keys lie along the lanes, so that the sum over heads needs no sum across a
// vector, and one query of a decoding step fills a product as well as many do.

// One query's best keys. They must be offered in the order of their indices.
class BestKeys {
 public:
  // A score above its key, such that the smaller number is the better one.
  using Entry = uint64_t;

  void start(Index top) {
    top_ = top, size_ = 0, to_beat_ = kMasked;
    entries_.resize(top + std::max<Index>(top, kTileKeys) + kTileKeys);
  }

  // `scores` are those of a tile's keys, and kMasked where a key may not be chosen.
  JATTN_INLINE void offer(const float* scores, Index first_key, std::vector<Entry>& spare) {
    Entry* next = entries_.data() + size_;
    for (int j = 0; j < kTileKeys; j += kLanes) {
      const Ints beats = load(scores + j) > to_beat_;
      if (!any(beats)) continue;
      const Bits rank = flip(load<Bits>(scores + j));
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        *next = Entry{rank[n]} << 32 | (first_key + j + n);
        next -= beats[n];  // true is -1
      }
    }
    size_ = next - entries_.data();
    if (size_ + kTileKeys > Index(entries_.size())) keep_best(spare);
  }

  // Sorts by score, a byte at a time. That keeps the order of equal scores, so the earlier key
  // wins.
  __attribute__((noinline)) void keep_best(std::vector<Entry>& spare) {
    if (size_ == 0) return;
    spare.resize(entries_.size());
    uint32_t starts[4][256] = {};
    for (Index i = 0, size = size_; i < size; ++i) {
      const Entry entry = entries_[i];
      for (int byte = 0; byte < 4; ++byte) ++starts[byte][entry >> (32 + 8 * byte) & 255];
    }
    uint32_t sums[4] = {};
    for (int value = 0; value < 256; ++value) {
      for (int byte = 0; byte < 4; ++byte)
        sums[byte] += std::exchange(starts[byte][value], sums[byte]);
    }
    Entry *from = entries_.data(), *to = spare.data();
    for (int byte = 0; byte < 4; ++byte, std::swap(from, to)) {
      for (Index i = 0, size = size_; i < size; ++i) {
        const Entry entry = from[i];
        to[starts[byte][entry >> (32 + 8 * byte) & 255]++] = entry;
      }
    }
    if (size_ < top_) return;
    size_ = top_;
    to_beat_ = ((Vec)flip(Bits{} + uint32_t(entries_[top_ - 1] >> 32)))[0];
  }

  const Entry* begin() const { return entries_.data(); }
  const Entry* end() const { return entries_.data() + size_; }

 private:
  // From a float's bits to a number that falls as the float rises, and back.
  static JATTN_INLINE Bits flip(Bits x) { return (Ints)x < 0 ? x : x ^ 0x7fffffff; }

  std::vector<Entry> entries_;
  Index top_ = 0, size_ = 0;
  float to_beat_ = kMasked;
};

class Selection : Worker {
 public:
  Selection(const Plan& plan, Index parts)
      : Worker(plan, parts, false),
        heads_(call_.index_heads),
        together_(ceil_div(kProductRows, heads_)),
        q_(plan.rows * heads_, call_.d),
        key_rows_(kTileKeys, call_.d),
        key_columns_(whole_vectors(call_.d), kTileKeys),
        products_(together_ * heads_, kTileKeys),
        best_(plan.rows) {
    clear(key_rows_, kTileKeys);
  }

  // A task is a tile of queries with one of `parts` interleaved shares of the keys. For each query,
  // it calls `report` with the lane, the query's row of the result, and its best keys.
  template <class Report>
  void run(Index task, Report report) {
    const Index part = task % parts_, number = task / parts_;
    head_.seek(call_, number / plan_.query_tiles);
    // Under a causal mask, the longest tasks come first.
    plan_.describe(tile_, head_, plan_.query_tiles - 1 - number % plan_.query_tiles);
    for (BestKeys& each : best_) each.start(std::min(call_.top, call_.k_len));
    uint64_t in_scratch = 0;  // a bit for each query
    const auto mine = [&](Index j) { return j % parts_ == part; };
    over_key_tiles(&tile_, 1, mine, [&] {
      if (!enter(tile_)) return;
      read_key_columns();
      uint64_t left = pieces_.readers(tile_, keys_.count);
      read_queries(left & ~in_scratch), in_scratch |= left;
      while (left) {
        const int first = __builtin_ctzll(left);
        int end = first + 1;
        while (end < std::min<Index>(first + together_, tile_.rows) && left >> end & 1) ++end;
        score(first, end - first), left &= ~row_bits(first, end);
      }
    });
    const auto results = plan_.rows_of<int32_t>(head_, TopKeys, tile_);
    for (int i = 0; i < tile_.rows; ++i) {
      best_[i].keep_best(spare_), report(i, results[i], best_[i]);
    }
  }

 private:
  static constexpr Index kProductRows = 48;  // whose products stay in the first-level cache

  __attribute__((noinline)) void read_queries(uint64_t lanes) {
    const auto from = plan_.rows_of(head_, Q, tile_);
    for (; lanes; lanes &= lanes - 1) {
      const int i = __builtin_ctzll(lanes);
      for (Index h = 0; h < heads_; ++h) {
        read_row(q_[i * heads_ + h], from[i] + h * row_bytes(Q), call_[Q].type, call_.d,
                 call_.scale);
      }
    }
  }

  __attribute__((noinline)) void read_key_columns() {
    if (keys_.number + parts_ < key_tiles_.count()) {
      key_tiles_.describe(next_keys_, keys_.number + parts_);
      ahead_.want_keys(stream(head_, K, next_keys_), {});
    }
    const Stored from{head_.get(K), call_[K].key, call_[K].type};
    for (int j = 0; j < keys_.count; ++j) {
      read_row(key_rows_[j], from.from(keys_.rows[j]).data, from.type, call_.d);
    }
    transpose(key_columns_, key_rows_, kTileKeys, call_.d);
  }

  __attribute__((noinline)) void score(Index first, Index queries) {
    constexpr int kCount = kTileKeys / kLanes;
    const Left q = plain(q_.from(first * heads_));
    multiply(ahead_, {products_, q, key_columns_, queries * heads_, kTileKeys, call_.d});
    for (int i = first; i < first + queries; ++i) {
      const float* weights = plan_.rows_of<float>(head_, Weights, tile_)[i];
      const Matrix products = products_.from((i - first) * heads_);
      Vec sums[kCount] = {};
      for (Index h = 0; h < heads_; ++h) {
        JATTN_EACH (n) sums[n] += weights[h] * max(Vec{}, load(products[h] + n * kLanes));
      }
      // NaN is highest, kMasked is left for masked keys, and adding 0 takes the sign off a zero.
      float scores[kTileKeys];
      JATTN_EACH (n) {
        const Vec x = sums[n];
        store(scores + n * kLanes, x != x ? splat(INFINITY) : max(splat(-FLT_MAX), x + 0.f));
      }
      std::fill(scores + keys_.count, scores + kTileKeys, kMasked);
      for (int j = 0; pieces_.partial && j < keys_.count; ++j) {
        scores[j] = pieces_.allows(j, i) ? scores[j] : kMasked;
      }
      best_[i].offer(scores, keys_.slots.first, spare_);
    }
  }

  const Index heads_, together_;  // so many queries share a product
  QueryTile tile_;
  Scratch q_, key_rows_, key_columns_, products_;
  std::vector<BestKeys> best_;
  std::vector<BestKeys::Entry> spare_;
};

inline void select_keys(const Call& call) {
  const Plan plan(call);
  const Index tiles = call.kv_heads * plan.query_tiles;
  const Index parts = plan.parts(tiles, plan.key_tiles / 4);
  const auto write = [&](int32_t* row, const auto& best) {
    const Index count = std::min<Index>(call.top, best.end() - best.begin());
    for (Index n = 0; n < count; ++n) row[n] = int32_t(best.begin()[n]);
    std::fill(row + count, row + call.top, -1);
  };
  struct Share {
    int32_t* row = nullptr;
    std::vector<BestKeys::Entry> best;
  };
  std::vector<Share> shares(parts > 1 ? tiles * plan.rows * parts : 0);
  Tasks::run(call.pool, plan.threads, tiles * parts, [&](Tasks& tasks) {
    Selection worker(plan, parts);
    for (Tasks::Turn turn; tasks.take(turn);) {
      worker.run(turn.task, [&](int lane, int32_t* row, const BestKeys& best) {
        if (parts == 1) return write(row, best);
        const Index query = turn.task / parts * plan.rows + lane;
        shares[query * parts + turn.task % parts] = {row, {best.begin(), best.end()}};
      });
    }
  });
  for (auto share = shares.begin(); share != shares.end(); share += parts) {
    auto& best = share->best;
    for (auto other = share + 1; other != share + parts; ++other) {
      const auto added = best.insert(best.end(), other->best.begin(), other->best.end());
      std::inplace_merge(best.begin(), added, best.end());
      best.resize(std::min<size_t>(best.size(), call.top));
    }
    if (share->row) write(share->row, best);
  }
}
