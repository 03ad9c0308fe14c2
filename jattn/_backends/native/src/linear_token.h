// A single token, on the state where it lies. Its time is that of reading and writing the state.

class TokenWorker {
 public:
  explicit TokenWorker(const LinearCall& call)
      : call_(call), rows_(kRows, std::max(call.d_k, call.d_v)) {}

  static bool takes(const LinearCall& call) {
    return call.seq == 1 && call.queries == 1 && call.d_v % kStrip == 0;
  }

  void run(Index head, Index next) {
    const Place place{call_, head};
    const LinearTokens& tokens = call_.tokens;
    const Index key = place.key({}), size = call_.d_k * call_.d_v;
    float* const state = call_.state + head * size;
    if (call_.valid && !call_.valid[key]) {
      std::memset(call_.output[head], 0, call_.output.bytes);
      return;
    }
    read(rows_[kQuery], tokens.q, key, call_.scale), read(rows_[kKey], tokens.k, key);
    read(rows_[kValue], tokens.v, head), read_decays(rows_[kDecay], call_, head);
    const float beta = tokens.beta ? read_one(tokens.beta, head) : 1;
    ahead_ =
        reinterpret_cast<const char*>(next == Tasks::kNone ? state : call_.state + next * size);
    for (Index column = 0; column < call_.d_v; column += kStrip) update(state, column, beta);
    write(call_.output, head, rows_[kValue], call_.d_v);
  }

 private:
  enum { kQuery, kKey, kDecay, kValue, kRows };

  // A strip jumps through memory, so meanwhile the next head's state is fetched in order.
  JATTN_INLINE void update(float* state, Index column, float beta) {
    const Index d_k = call_.d_k, d_v = call_.d_v;
    const float *q = rows_[kQuery], *k = rows_[kKey], *decay = rows_[kDecay];
    const char* ahead = ahead_ + column * d_k * sizeof(float);
    constexpr Index kBytes = kStrip * sizeof(float);
    float* const values = rows_[kValue] + column;
    Vec found[kCount] = {}, u[kCount], output[kCount] = {};
    if (call_.tokens.beta) {
      for (Index i = 0; i < d_k; ++i) {
        const float decayed = k[i] * decay[i], *row = state + i * d_v + column;
        prefetch(ahead, i * kBytes / 2);
        JATTN_EACH (n) found[n] += decayed * load(row + n * kLanes);
      }
    }
    JATTN_EACH (n) u[n] = beta * (load(values + n * kLanes) - found[n]);
    for (Index i = d_k; i-- > 0;) {  // the last rows are still in the first-level cache
      float* row = state + i * d_v + column;
      Vec s[kCount];
      prefetch(ahead, (2 * d_k - 1 - i) * kBytes / 2);
      JATTN_EACH (n) s[n] = decay[i] * load(row + n * kLanes) + k[i] * u[n];
      JATTN_EACH (n) output[n] += q[i] * s[n];
      JATTN_EACH (n) store(row + n * kLanes, s[n]);
    }
    JATTN_EACH (n) store(values + n * kLanes, output[n]);
  }

  const LinearCall& call_;
  Scratch rows_;
  const char* ahead_ = nullptr;
};
