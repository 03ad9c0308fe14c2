// The inner loops: a block of steps over one strip of a state.

// States with each strip's rows side by side, and zeros in the columns beyond d_v.
class States {
 public:
  States(const LinearCall& call, Index count)
      : d_k_(call.d_k),
        d_v_(call.d_v),
        pitch_(call.state_pitch),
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
        write_row(strip(state, n) + i * kStrip, from + i * pitch_ + n * kStrip, width(n), 1, false);
      }
    }
  }

  void write(Index state, float* to, Index begin, Index end) const {
    for (Index i = 0; i < d_k_; ++i) {
      for (Index n = begin; n < end; ++n) {
        write_row(to + i * pitch_ + n * kStrip, strip(state, n) + i * kStrip, width(n), 1, false);
      }
    }
  }

  // The rows from `first` on, as one strip of the transposed state.
  void transpose_to(float* to, Index state, Index first) const {
    for (Index j = 0; j < d_v_; j += kLanes) {
      const float* from = strip(state, j / kStrip) + j % kStrip;
      for (Index i = 0; i < kStrip; i += kLanes) {
        Vec x[kLanes] = {};
        for (Index n = 0; n < std::min<Index>(kLanes, d_k_ - first - i); ++n) {
          x[n] = load(from + (first + i + n) * kStrip);
        }
        transpose(x);
        for (int n = 0; n < kLanes; ++n) store(to + (j + n) * kStrip + i, x[n]);
      }
    }
  }

 private:
  Index width(Index n) const { return std::min(kStrip, d_v_ - n * kStrip); }

  const Index d_k_, d_v_, pitch_, strips_;
  Scratch memory_;
};

// Runs a body on each row of a strip. It is inlined twice, so its test of `decays` costs nothing.
template <class Body>
JATTN_INLINE void each_row(float* strip, Index rows, bool decays, Body body) {
  if (decays) {
    JATTN_PRAGMA(GCC unroll 2)
    for (Index i = 0; i < rows; ++i) body(i, strip + i * kStrip, true);
  } else {
    JATTN_PRAGMA(GCC unroll 2)
    for (Index i = 0; i < rows; ++i) body(i, strip + i * kStrip, false);
  }
}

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
    each_row(strip, d_k, block.decays[t + 1], [&](Index i, float* row, bool decays) JATTN_INLINED {
      Vec s[kCount];
      JATTN_EACH (n) s[n] = load(row + n * kLanes) + k[i] * u[n];
      if constexpr (kOutput)
        JATTN_EACH (n) output[n] += q[i] * s[n];
      if (decays)
        JATTN_EACH (n) s[n] *= decay[i];
      if constexpr (kDelta)
        JATTN_EACH (n) found[n] += next[i] * s[n];
      JATTN_EACH (n) store(row + n * kLanes, s[n]);
    });
    const float owed = block.owed[t + 1], beta = block.beta[t + 1] / owed;
    float *done = block.v[t] + column, *values = block.v[t + 1] + column;
    JATTN_EACH (n) {
      const Vec error = load(values + n * kLanes) - owed * found[n];
      u[n] = beta * error;
      if constexpr (kOutput) store(done + n * kLanes, block.owed[t] * output[n]);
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
        d_q(block.rows, whole_strips(block.d_k)),
        written(block.rows, block.d_k),
        looked_up(block.rows, whole_strips(block.d_k)),
        sums(block.d_k) {
    clear(u, block.rows), clear(d_output, block.rows);
  }

  Scratch u, d_output, d_u;    // for the stored state: u over `owed`, the others times it
  Scratch d_q;                 // for the scaled q
  Scratch written, looked_up;  // k's gradient is the first, less beta times the second
  RowSums sums;
};

// Moves a strip of the state's gradient G back through the block, and gives `d_u` and `written`:
//   G += outer(q, d_output);  d_u = k G;  written = G u;  G -= outer(k, beta d_u);  G *= decay
// Each pass finishes step t + 1 and begins step t.
template <bool kDelta>
__attribute__((noinline)) void retreat(float* strip, const Block& block, const BlockGradients& of,
                                       Index column, Prefetcher& ahead) {
  const Index d_k = block.d_k;
  float* const sums = of.sums.data();
  Vec d_found[kCount] = {};
  for (Index t = block.count; t >= 0; --t) {
    const float *k = block.k[t], *q = block.q[t], *later = block.k[t + 1];
    const float *decay = block.decay[t + 1], *u = of.u[t] + column;
    const float* d_output = of.d_output[t] + column;
    Vec d_u[kCount] = {};
    ahead.step();
    each_row(strip, d_k, block.decays[t + 1], [&](Index i, float* row, bool decays) JATTN_INLINED {
      Vec g[kCount];
      JATTN_EACH (n) g[n] = load(row + n * kLanes);
      if constexpr (kDelta)
        JATTN_EACH (n) g[n] += later[i] * d_found[n];
      if (decays)
        JATTN_EACH (n) g[n] *= decay[i];
      JATTN_EACH (n) g[n] += q[i] * load(d_output + n * kLanes);
      JATTN_EACH (n) d_u[n] += k[i] * g[n];
      const Vec written = dot(g, u);
      JATTN_EACH (n) store(row + n * kLanes, g[n]);
      store(sums + i * kLanes, written);
    });
    of.sums.add_to(of.written[t]);
    JATTN_EACH (n) store(of.d_u[t] + column + n * kLanes, d_u[n]);
    JATTN_EACH (n) d_found[n] = -block.beta[t] * d_u[n];
  }
}

// Moves the state through the block again, and gives the gradients that depend on it:
//   S *= decay;  looked_up = S d_u;  S += outer(k, u);  d_q = S d_output
// These sum along S's rows, so the strip is one of its transpose: the rows from `first` on.
template <bool kDelta>
__attribute__((noinline)) void replay(float* strip, Index d_v, const Block& block,
                                      const BlockGradients& of, Index first, Prefetcher& ahead) {
  for (Index t = 1; t <= block.count; ++t) {
    const float *u = of.u[t], *d_u = of.d_u[t], *d_output = of.d_output[t];
    Vec k[kCount], decay[kCount], looked_up[kCount] = {}, d_q[kCount] = {};
    JATTN_EACH (n) k[n] = load(block.k[t] + first + n * kLanes);
    JATTN_EACH (n) decay[n] = load(block.decay[t] + first + n * kLanes);
    ahead.step();
    each_row(strip, d_v, block.decays[t], [&](Index j, float* row, bool decays) JATTN_INLINED {
      Vec s[kCount];
      JATTN_EACH (n) s[n] = load(row + n * kLanes);
      if (decays)
        JATTN_EACH (n) s[n] *= decay[n];
      if constexpr (kDelta)
        JATTN_EACH (n) looked_up[n] += d_u[j] * s[n];
      JATTN_EACH (n) s[n] += u[j] * k[n];
      JATTN_EACH (n) d_q[n] += d_output[j] * s[n];
      JATTN_EACH (n) store(row + n * kLanes, s[n]);
    });
    JATTN_EACH (n) store(of.d_q[t] + first + n * kLanes, d_q[n]);
    JATTN_EACH (n) store(of.looked_up[t] + first + n * kLanes, looked_up[n]);
  }
}
