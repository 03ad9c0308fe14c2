// The inner loops: a block of steps over one strip of a state.

// A strip is this many vectors wide: enough to hide a sum's latency, and at most 16 KiB at d_k =
// 128.
constexpr int kCount = kLanes == 16 ? 2 : 4;
constexpr Index kStrip = kCount * kLanes;

// States with each strip's rows side by side, and zeros in the columns beyond d_v.
class States {
 public:
  States(const LinearCall& call, Index count)
      : d_k_(call.d_k),
        d_v_(call.d_v),
        strips_(ceil_div(d_v_, kStrip)),
        memory_(count * strips_, d_k_ * kStrip) {}

  Index strips() const { return strips_; }
  float* strip(Index state, Index n) const { return memory_[state * strips_ + n]; }
  void clear(Index state) const {
    jattn::JATTN_NAMESPACE::clear(memory_.from(state * strips_), strips_);
  }

  void copy(Index state, const States& from, Index which) const {
    std::memcpy(strip(state, 0), from.strip(which, 0), strips_ * memory_.pitch * sizeof(float));
  }

  // From or to a state of [d_k, d_v], for the strips [begin, end).
  void read(Index state, const float* from, Index begin, Index end) const {
    if (end * kStrip > d_v_) std::memset(strip(state, end - 1), 0, d_k_ * kStrip * sizeof(float));
    for (Index i = 0; i < d_k_; ++i) {
      for (Index n = begin; n < end; ++n) {
        write_row(strip(state, n) + i * kStrip, from + i * d_v_ + n * kStrip, width(n), 1, false);
      }
    }
  }

  void write(Index state, float* to, Index begin, Index end) const {
    for (Index i = 0; i < d_k_; ++i) {
      for (Index n = begin; n < end; ++n) {
        write_row(to + i * d_v_ + n * kStrip, strip(state, n) + i * kStrip, width(n), 1, false);
      }
    }
  }

 private:
  Index width(Index n) const { return std::min(kStrip, d_v_ - n * kStrip); }

  const Index d_k_, d_v_, strips_;
  Scratch memory_;
};

// Moves the strip at `column` through the block. Each pass finishes step t, by adding its row u and
// reading its output, and begins the next, by decaying and looking its key up.
//
// With kOutput, the block's values become the outputs. Otherwise they become the errors, v - k S,
// of which u is beta times.
template <bool kOutput, bool kDelta>
__attribute__((noinline)) void advance(float* strip, const Block& block, Index column,
                                       Prefetcher& ahead) {
  const Index d_k = block.d_k;
  Vec u[kCount] = {};
  for (Index t = 0; t <= block.count; ++t) {
    const float *k = block.k[t], *q = block.q[t], *next = block.k[t + 1];
    const float* decay = block.decay[t + 1];
    Vec output[kCount] = {}, found[kCount] = {};
    ahead.step();
    float* row = strip;
    JATTN_PRAGMA(GCC unroll 4)
    for (Index i = 0; i < d_k; ++i, row += kStrip) {
      Vec s[kCount];
      JATTN_EACH (n) s[n] = load(row + n * kLanes) + k[i] * u[n];
      if constexpr (kOutput)
        JATTN_EACH (n) output[n] += q[i] * s[n];
      JATTN_EACH (n) s[n] *= decay[i];
      if constexpr (kDelta)
        JATTN_EACH (n) found[n] += next[i] * s[n];
      JATTN_EACH (n) store(row + n * kLanes, s[n]);
    }
    float *done = block.v[t] + column, *values = block.v[t + 1] + column;
    JATTN_EACH (n) {
      const Vec error = load(values + n * kLanes) - found[n];
      u[n] = block.beta[t + 1] * error;
      if constexpr (kOutput) store(done + n * kLanes, output[n]);
      else store(values + n * kLanes, error);
    }
  }
}

// Sums along the rows of a strip. Each row leaves a vector, and kLanes of them are added up at
// once.
class RowSums {
 public:
  explicit RowSums(Index d_k) : d_k_(d_k), memory_(1, whole_vectors(d_k) * kLanes) {
    clear(memory_, 1);
  }

  float* data() const { return memory_.data; }

  JATTN_INLINE void add_to(float* sums) const {
    for (Index i = 0; i < d_k_; i += kLanes) {
      Vec x[kLanes];
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) x[n] = load(memory_.data + (i + n) * kLanes);
      store(sums + i, load(sums + i) + sum_each(x));
    }
  }

 private:
  const Index d_k_;
  Scratch memory_;
};

JATTN_INLINE Vec dot(const Vec (&x)[kCount], const float* y) {
  Vec total = x[0] * load(y);
  JATTN_UNROLL
  for (int n = 1; n < kCount; ++n) total += x[n] * load(y + n * kLanes);
  return total;
}

// What the backward pass keeps for each step of a block, beside the block itself.
struct BlockGradients {
  BlockGradients(const Block& block, Index columns)
      : u(block.rows, columns),
        d_output(block.rows, columns),
        d_u(block.rows, columns),
        d_q(block.rows, block.d_k),
        written(block.rows, block.d_k),
        looked_up(block.rows, block.d_k),
        first(block.d_k),
        second(block.d_k) {
    clear(u, block.rows), clear(d_output, block.rows);
  }

  Scratch u, d_output, d_u;
  Scratch d_q;                 // for the scaled q
  Scratch written, looked_up;  // k's gradient is the first, less beta times the second
  RowSums first, second;
};

// Moves a strip of the state's gradient G back through the block, and gives `d_u` and `written`:
//   G += outer(q, d_output);  d_u = k G;  written = G u;  G -= outer(k, beta d_u);  G *= decay
// Each pass finishes step t + 1 and begins step t.
template <bool kDelta>
__attribute__((noinline)) void retreat(float* strip, const Block& block, const BlockGradients& of,
                                       Index column, Prefetcher& ahead) {
  const Index d_k = block.d_k;
  float* const sums = of.first.data();
  Vec d_found[kCount] = {};
  for (Index t = block.count; t >= 0; --t) {
    const float *k = block.k[t], *q = block.q[t], *later = block.k[t + 1];
    const float *decay = block.decay[t + 1], *u = of.u[t] + column;
    const float* d_output = of.d_output[t] + column;
    Vec d_u[kCount] = {};
    ahead.step();
    float* row = strip;
    JATTN_PRAGMA(GCC unroll 2)
    for (Index i = 0; i < d_k; ++i, row += kStrip) {
      Vec g[kCount];
      JATTN_EACH (n) g[n] = load(row + n * kLanes);
      if constexpr (kDelta)
        JATTN_EACH (n) g[n] += later[i] * d_found[n];
      JATTN_EACH (n) g[n] *= decay[i];
      JATTN_EACH (n) g[n] += q[i] * load(d_output + n * kLanes);
      JATTN_EACH (n) d_u[n] += k[i] * g[n];
      const Vec written = dot(g, u);
      JATTN_EACH (n) store(row + n * kLanes, g[n]);
      store(sums + i * kLanes, written);
    }
    of.first.add_to(of.written[t]);
    JATTN_EACH (n) store(of.d_u[t] + column + n * kLanes, d_u[n]);
    JATTN_EACH (n) d_found[n] = -block.beta[t] * d_u[n];
  }
}

// Moves a strip of the state through the block again, and gives the gradients that depend on it:
//   S *= decay;  looked_up = S d_u;  S += outer(k, u);  d_q = S d_output
template <bool kDelta>
__attribute__((noinline)) void replay(float* strip, const Block& block, const BlockGradients& of,
                                      Index column, Prefetcher& ahead) {
  const Index d_k = block.d_k;
  float *const first = of.first.data(), *const second = of.second.data();
  for (Index t = 1; t <= block.count; ++t) {
    const float *k = block.k[t], *decay = block.decay[t], *d_u = of.d_u[t] + column;
    Vec u[kCount], d_output[kCount];
    JATTN_EACH (n) u[n] = load(of.u[t] + column + n * kLanes);
    JATTN_EACH (n) d_output[n] = load(of.d_output[t] + column + n * kLanes);
    ahead.step();
    float* row = strip;
    JATTN_PRAGMA(GCC unroll 2)
    for (Index i = 0; i < d_k; ++i, row += kStrip) {
      Vec s[kCount];
      JATTN_EACH (n) s[n] = decay[i] * load(row + n * kLanes);
      const Vec looked_up = kDelta ? dot(s, d_u) : Vec{};
      JATTN_EACH (n) s[n] += k[i] * u[n];
      Vec d_q = {};
      JATTN_EACH (n) d_q = n ? d_q + s[n] * d_output[n] : s[n] * d_output[n];
      JATTN_EACH (n) store(row + n * kLanes, s[n]);
      store(first + i * kLanes, d_q);
      if constexpr (kDelta) store(second + i * kLanes, looked_up);
    }
    of.first.add_to(of.d_q[t]);
    if constexpr (kDelta) of.second.add_to(of.looked_up[t]);
  }
}
