// The two products for a tile of at most kNarrow queries, as in decoding. Memory is the limit
// here, so K and V are read once, where they lie and in their own type, with vectors along a row.

constexpr int kNarrow = std::min(kLanes, 8);

// Rows of K or V. One shorter than a vector is followed by zeros up to a whole one.
struct Stored {
  const char* data;
  Index stride;
  Type type;
  Stored from(Index row) const { return {data + row * stride, stride, type}; }
};
inline Stored stored(Matrix m, Type type = Type::Float32) {
  return {reinterpret_cast<const char*>(m.data), 4 * m.pitch, type};
}

struct NarrowProduct {
  Matrix scores;   // [keys, queries]
  Stored stored;   // [keys, width]
  Matrix queries;  // [queries, width], with rows to spare up to a power of two
  Index keys, width;
};

// The last vector of a row. It moves back to end with the row, so it may overlap the one before.
struct Tail {
  explicit Tail(Index width) : at(std::max<Index>(width - kLanes, 0)) {
    for (int i = 0; i < kLanes; ++i) fresh[i] = -(i >= whole_vectors(at) - at);
  }
  JATTN_INLINE Vec without_overlap(Vec x) const { return (Vec)((Ints)x & fresh); }

  Index at;
  Ints fresh;
};

// scores = stored queries^T
struct Dots {
  template <Type kType, int kQueries>
  __attribute__((noinline)) static void run(Prefetcher& ahead, const NarrowProduct& product) {
    constexpr int kKeys = kLanes / kQueries;
    const NarrowProduct p = product;
    const Tail tail(p.width);
    for (Index key = 0; key < p.keys; key += kKeys) {
      const char* rows[kKeys];
      JATTN_UNROLL
      for (int i = 0; i < kKeys; ++i) rows[i] = p.stored.from(std::min(key + i, p.keys - 1)).data;
      ahead.keep_up(kKeys * p.width * size_of(kType));
      Vec sums[kLanes] = {};
      Index at = 0;
      do {
        add<kType, kQueries>(sums, rows, p.queries, at);
      } while ((at += kLanes) <= tail.at);
      if (at < p.width) add<kType, kQueries>(sums, rows, p.queries, tail.at, &tail);
      float dots[kLanes];
      store(dots, sum_each(sums));
      JATTN_UNROLL
      for (int i = 0; i < kKeys; ++i) {
        std::memcpy(p.scores[key + i], dots + i * kQueries, kQueries * sizeof(float));
      }
    }
  }

  // An overlap is cleared in both factors, since either may be infinite.
  template <Type kType, int kQueries, int kKeys>
  JATTN_INLINE static void add(Vec (&sums)[kLanes], const char* (&rows)[kKeys], Matrix queries,
                               Index at, const Tail* tail = nullptr) {
    Vec x[kKeys];
    JATTN_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      x[i] = load_as_float<kType>(rows[i], at);
      if (tail) x[i] = tail->without_overlap(x[i]);
    }
    JATTN_UNROLL
    for (int n = 0; n < kQueries; ++n) {
      Vec query = in_register(load(queries[n] + at));
      if (tail) query = tail->without_overlap(query);
      JATTN_UNROLL
      for (int i = 0; i < kKeys; ++i) sums[i * kQueries + n] += x[i] * query;
    }
  }
};

// queries += scores^T stored
struct Mix {
  template <Type kType, int kQueries>
  __attribute__((noinline)) static void run(Prefetcher& ahead, const NarrowProduct& product) {
    constexpr int kVectors = std::min(4, kRegisters * 3 / 4 / kQueries);
    constexpr Index kKeys = 64 / size_of(kType);  // whose rows stay in the first-level cache
    const NarrowProduct p = product;
    const Tail tail(p.width);
    for (Index key = 0; key < p.keys; key += kKeys) {
      const Index end = std::min(key + kKeys, p.keys);
      blocks<kType, kQueries, kVectors>(ahead, p, tail, key, end, 0);
    }
  }

  // As wide as they come, but leaving no single vector for last if that can be helped.
  template <Type kType, int kQueries, int kVectors>
  JATTN_INLINE static void blocks(Prefetcher& ahead, const NarrowProduct& p, const Tail& tail,
                                  Index key, Index end, Index at) {
    for (Index left = ceil_div(p.width - at, kLanes);
         left >= kVectors && (kVectors < 3 || left != kVectors + 1); left -= kVectors) {
      block<kType, kQueries, kVectors>(ahead, p, tail, key, end, at);
      at += kVectors * kLanes;
    }
    if constexpr (kVectors > 1) {
      blocks<kType, kQueries, (kVectors + 1) / 2>(ahead, p, tail, key, end, at);
    }
  }

  template <Type kType, int kQueries, int kVectors>
  JATTN_INLINE static void block(Prefetcher& ahead, const NarrowProduct& p, const Tail& tail,
                                 Index key, Index end, Index at) {
    ahead.keep_up((end - key) * kVectors * kLanes * size_of(kType));
    Index offsets[kVectors];
    JATTN_UNROLL
    for (int j = 0; j < kVectors; ++j) offsets[j] = j * kLanes;
    const bool overlaps = at + offsets[kVectors - 1] > tail.at;
    if (overlaps) offsets[kVectors - 1] = tail.at - at;
    Vec sums[kQueries * kVectors] = {};
    do {
      const char* row = p.stored.from(key).data + at * size_of(kType);
      Vec x[kVectors];
      JATTN_UNROLL
      for (int j = 0; j < kVectors; ++j) x[j] = load_as_float<kType>(row, offsets[j]);
      JATTN_UNROLL
      for (int n = 0; n < kQueries * kVectors; ++n) {
        sums[n] += x[n % kVectors] * p.scores[key][n / kVectors];
      }
    } while (++key < end);
    JATTN_UNROLL
    for (int n = 0; n < kQueries * kVectors; ++n) {
      if (overlaps && n % kVectors == kVectors - 1) sums[n] = tail.without_overlap(sums[n]);
      float* const to = p.queries[n / kVectors] + at + offsets[n % kVectors];
      store(to, load(to) + sums[n]);
    }
  }
};

template <class Which, int kQueries = 1>
void multiply_narrow(Prefetcher& ahead, const NarrowProduct& p, Index queries) {
  if constexpr (kQueries < kNarrow) {
    if (queries > kQueries) return multiply_narrow<Which, 2 * kQueries>(ahead, p, queries);
  }
  if (p.stored.type == Type::Float32) Which::template run<Type::Float32, kQueries>(ahead, p);
  else if (p.stored.type == Type::Float16) Which::template run<Type::Float16, kQueries>(ahead, p);
  else if (p.stored.type == Type::Int8) Which::template run<Type::Int8, kQueries>(ahead, p);
  else Which::template run<Type::BFloat16, kQueries>(ahead, p);
}
