// A head's tokens in blocks, as rows of float32.

// A strip of a state is this many vectors wide: enough to hide a sum's latency, and at most 16 KiB
// at d_k = 128.
constexpr int kCount = kLanes == 16 ? 2 : 4;
constexpr Index kStrip = kCount * kLanes;
constexpr Index whole_strips(Index n) { return ceil_div(n, kStrip) * kStrip; }

// The nearest float16, ties to even. Adding a power of two rounds off the bits that do not fit.
JATTN_INLINE Bits to_float16(Vec x) {
  const Bits size = (Bits)x & 0x7fffffff, exponent = size & 0x7f800000;
  const Bits least = Bits{} + (113 << 23), power = (exponent < least ? least : exponent);
  const Bits sum = (Bits)((Vec)size + (Vec)(power + (13 << 23)));
  const Bits rounded = ((power - least) >> 13) + (sum & 0xfff);
  const Bits special = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  return (size < 0x47800000 ? rounded : special) | ((Bits)x ^ size) >> 16;
}

JATTN_INLINE Bits to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

// Writes n numbers into a row, from its column `first` on. `from` has whole vectors.
inline void write(const Rows& rows, Index row, const float* from, Index n, Index first = 0) {
  char* to = rows[row] + first * size_of(rows.type);
  if (rows.type == Type::Float32) return write_row(reinterpret_cast<float*>(to), from, n, 1, false);
  for (Index i = 0; i < n; i += kLanes) {
    const Vec x = load(from + i);
    const Halves halves = __builtin_convertvector(
        rows.type == Type::Float16 ? to_float16(x) : to_bfloat16(x), Halves);
    if (i + kLanes <= n) std::memcpy(to + 2 * i, &halves, sizeof halves);
    else std::memcpy(to + 2 * i, &halves, 2 * (n - i));
  }
}

inline void read(float* to, const Rows& rows, Index row, float factor = 1) {
  read_row(to, rows[row], rows.type, rows.width, factor);
}

inline float read_one(const Rows& rows, Index row) {
  if (rows.type == Type::Float32) return load<float>(rows[row]);
  if (rows.type == Type::Float16) return load_as_float<Type::Float16>(rows[row], 0, 1)[0];
  return load_as_float<Type::BFloat16>(rows[row], 0, 1)[0];
}

inline void fill(float* row, Index n, float value) {
  for (Index i = 0; i < n; i += kLanes) store(row + i, splat(value));
}

JATTN_INLINE float sum(Vec x) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += x[i];
  return total;
}

JATTN_INLINE Vec decay_of(Vec log_decay) { return exp(-max(splat(-89), -log_decay)); }

inline float head_decay(const LinearCall& call, Index row) {
  const Rows& log_decay = call.tokens.log_decay;
  return log_decay ? decay_of(splat(read_one(log_decay, row)))[0] : 1;
}

// One decay for each row of the state.
inline void read_decays(float* to, const LinearCall& call, Index row) {
  const Rows& log_decay = call.tokens.log_decay;
  if (log_decay.width <= 1) return fill(to, call.d_k, head_decay(call, row));
  read(to, log_decay, row);
  for (Index i = 0; i < call.d_k; i += kLanes) store(to + i, decay_of(load(to + i)));
}

// A step is one query head's turn at one real token. Only the first changes the state.
struct Step {
  Index token, query;
};

// Steps that follow each other in one segment.
struct Run {
  Index first, count;
  bool starts;  // from a state of zeros
};

class Steps {
 public:
  static constexpr Index kLongestRun = 128;

  void find(const LinearCall& call, Index key_head) {
    all.clear(), runs.clear(), padding.clear();
    for (Index token = 0, at = key_head * call.seq; token < call.seq; ++token, ++at) {
      if (call.valid && !call.valid[at]) {
        padding.push_back(token);
        continue;
      }
      for (Index query = 0; query < call.queries; ++query) {
        const bool starts = query == 0 && call.starts && call.starts[at];
        if (starts || runs.empty() || runs.back().count == kLongestRun) {
          runs.push_back({Index(all.size()), 0, starts});
        }
        all.push_back({token, query}), ++runs.back().count;
      }
    }
  }

  std::vector<Step> all;
  std::vector<Run> runs;
  std::vector<Index> padding;  // the tokens that are left out
};

// Where a state's tokens lie among the rows of each array.
struct Place {
  const LinearCall& call;
  Index head;  // counts the states of all key heads

  Index key(Step step) const { return head / call.states * call.seq + step.token; }
  Index value(Step step) const { return head * call.seq + step.token; }
  Index query(Step step) const { return row(head / call.states, step); }
  Index output(Step step) const { return row(head, step); }

 private:
  Index row(Index group, Step step) const {
    return (group * call.queries + step.query) * call.seq + step.token;
  }
};

// A run's steps are the rows from 1 to `count`. Those before and after them change nothing, so that
// a sweep can finish one step and begin the next in the same pass over the state.
//
// A head's one decay need not touch the state at each step. It gathers in `owed`, and the true
// state is that times the stored one. Only a step that `decays` multiplies it in, before it gets
// small.
struct Block {
  static constexpr float kLeastOwed = 0x1p-12f;

  Block(const LinearCall& call, Index columns)
      : rows(std::min(Steps::kLongestRun, call.seq * call.queries) + 2),
        columns(columns),
        q(rows, call.d_k),
        k(rows, whole_strips(call.d_k)),
        decay(rows, whole_strips(call.d_k)),
        v(rows, columns),
        beta(rows, 1),
        owed(rows, 1),
        decays(rows),
        d_k(call.d_k),
        delta(call.tokens.beta) {
    clear(k, rows), clear(decay, rows), clear(v, rows);
    make_neutral(0);
  }

  void read_keys(const Place& place, const Step* steps, Index n, bool with_queries) {
    const LinearCall& call = place.call;
    count = n;
    for (Index t = 1; t <= count; ++t) {
      const Step step = steps[t - 1];
      if (step.query > 0) {
        make_neutral(t), decay_by(t, 1);
      } else {
        read(k[t], call.tokens.k, place.key(step));
        decays[t] = call.tokens.log_decay.width > 1;
        if (decays[t]) read_decays(decay[t], call, place.value(step));
        else decay_by(t, head_decay(call, place.value(step)));
        beta[t] = delta ? read_one(call.tokens.beta, place.value(step)) : 1;
      }
      if (with_queries) read(q[t], call.tokens.q, place.query(step), call.scale);
    }
    make_neutral(count + 1), settle(count + 1, owed[count]);
  }

  void read_values(const Place& place, const Step* steps) {
    for (Index t = 1; t <= count; ++t) {
      const bool writes = steps[t - 1].query == 0;
      if (writes) read(v[t], place.call.tokens.v, place.value(steps[t - 1]));
      // The columns beyond d_v enter the backward pass's sums, and a sweep may have left NaN there.
      const Index end = writes ? whole_vectors(place.call.d_v) : 0;
      fill(v[t] + end, columns - end, 0);
    }
  }

  const Index rows, columns;
  Index count = 0;
  Scratch q, k, decay, v;
  std::vector<float> beta, owed;
  std::vector<char> decays;
  const Index d_k;
  const bool delta;

 private:
  void make_neutral(Index t) { fill(q[t], d_k, 0), fill(k[t], d_k, 0), beta[t] = 0; }

  void decay_by(Index t, float factor) {
    owed[t] = owed[t - 1] * factor, decays[t] = false;
    if (!(owed[t] >= kLeastOwed && owed[t] <= 1)) settle(t, owed[t]);
  }

  void settle(Index t, float factor) { fill(decay[t], d_k, factor), owed[t] = 1, decays[t] = true; }
};

// Has the rows of these tokens fetched during the next sweeps.
inline void want(Prefetcher& ahead, const Rows& rows, Index first, Index count) {
  if (rows && rows.bytes >= 64)
    ahead.want_later({rows[first], ceil_div(count * rows.bytes, 256), 256, 256});
}

inline void want_run(Prefetcher& ahead, const Place& place, const Steps& steps, const Run& run,
                     bool with_queries, bool with_values) {
  const LinearTokens& tokens = place.call.tokens;
  const Step step = steps.all[run.first];
  const Index count = run.count / place.call.queries;
  want(ahead, tokens.k, place.key(step), count);
  want(ahead, tokens.log_decay, place.value(step), count);
  if (with_queries) want(ahead, tokens.q, place.query(step), count);
  if (with_values) want(ahead, tokens.v, place.value(step), count);
}
