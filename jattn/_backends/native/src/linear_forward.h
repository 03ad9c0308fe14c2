// The forward pass. A task is one state, or some of its strips where states are few.

// Waking a thread takes about as long as one step over this many numbers of a state.
inline Index threads_for(const LinearCall& call) {
  constexpr double kWorthAThread = 1 << 17;
  const double steps = double(call.key_heads) * call.states * call.queries * call.seq;
  return std::clamp<double>(steps * call.d_k * call.d_v / kWorthAThread, 1, call.pool.threads);
}

class ForwardWorker {
 public:
  explicit ForwardWorker(const LinearCall& call)
      : call_(call), state_(call, 1), block_(call, state_.strips() * kStrip) {}

  void run(Index head, Index begin, Index end) {
    const Place place{call_, head};
    const Index first = begin * kStrip, width = std::min(end * kStrip, call_.d_v) - first;
    const Index bytes = size_of(call_.output.type);
    float* const state = call_.state + head * call_.d_k * call_.d_v;
    steps_.find(call_, head / call_.states);
    for (Index token : steps_.padding) {
      for (Index query = 0; query < call_.queries; ++query) {
        std::memset(call_.output[place.output({token, query})] + first * bytes, 0, width * bytes);
      }
    }
    if (steps_.runs.empty()) return;

    state_.read(0, state, begin, end);
    for (const Run& run : steps_.runs) {
      const Step* steps = &steps_.all[run.first];
      if (run.starts) state_.clear(0);
      block_.read_keys(place, steps, run.count, true), block_.read_values(place, steps);
      ahead_.forget_later();
      if (&run != &steps_.runs.back()) want_run(ahead_, place, steps_, (&run)[1], true, true);
      const auto sweep = block_.delta ? advance<true, true> : advance<true, false>;
      for (Index n = begin; n < end; ++n) sweep(state_.strip(0, n), block_, n * kStrip, ahead_);
      for (Index t = 1; t <= run.count; ++t) {
        write(call_.output, place.output(steps[t - 1]), block_.v[t] + first, width, first);
      }
    }
    state_.write(0, state, begin, end);
  }

 private:
  const LinearCall& call_;
  States state_;
  Block block_;
  Steps steps_;
  Prefetcher ahead_;
};

inline void run_tokens(const LinearCall& call, Tasks& tasks) {
  TokenWorker worker(call);
  for (Tasks::Turn turn; tasks.take(turn);) worker.run(turn.task, turn.next);
}

inline void run_states(const LinearCall& call, Index parts, Tasks& tasks) {
  const Index strips = ceil_div(call.d_v, kStrip);
  ForwardWorker worker(call);
  for (Tasks::Turn turn; tasks.take(turn);) {
    const Index part = turn.task % parts;
    worker.run(turn.task / parts, part * strips / parts, (part + 1) * strips / parts);
  }
}

void linear_forward(const LinearCall& call) {
  const Index heads = call.key_heads * call.states, threads = threads_for(call);
  if (TokenWorker::takes(call)) {
    return Tasks::run(call.pool, threads, heads, [&](Tasks& tasks) { run_tokens(call, tasks); });
  }
  // Each part reads the queries and keys again, so states are split only to keep all threads busy.
  const Index wanted = heads >= 8 * threads ? 1 : threads / std::gcd(heads, threads);
  const Index parts = std::min(wanted, ceil_div(call.d_v, kStrip));
  Tasks::run(call.pool, threads, heads * parts,
             [&](Tasks& tasks) { run_states(call, parts, tasks); });
}
