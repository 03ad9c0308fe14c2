// The backward pass of one key head at a time, as all of its states add to the gradients of q and
// k.
//
// The forward pass saved nothing. A first sweep finds each step's error, and the state before each
// run. Then, from the last run, the state's gradient retreats through it and the state replays it.

class BackwardWorker {
 public:
  explicit BackwardWorker(const LinearCall& call)
      : call_(call),
        steps_in_head_(call.seq * call.queries),
        state_(call, 1),
        gradient_(call, call.states),
        saved_(call, call.states * (steps_in_head_ / Steps::kLongestRun + 1)),
        columns_(state_.strips() * kStrip),
        block_(call, columns_),
        of_(block_, columns_),
        errors_(call.states * steps_in_head_, columns_),
        d_q_(block_.rows, call.d_k),
        d_k_(block_.rows, call.d_k),
        d_decay_(1, call.d_k),
        transposed_(1, columns_ * kStrip) {}

  void run(Index key_head) {
    const Index first = key_head * call_.states, size = call_.d_k * call_.state_pitch;
    steps_.find(call_, key_head);
    Index saved = 0;
    for (Index i = 0; i < call_.states; ++i) {
      zero_padding({call_, first + i});
      state_.read(0, call_.first + (first + i) * size, 0, state_.strips());
      gradient_.read(i, call_.state + (first + i) * size, 0, state_.strips());
      saved = find_errors({call_, first + i}, i);
    }
    for (Index r = steps_.runs.size(); r-- > 0;) {
      const Run& run = steps_.runs[r];
      saved -= !run.starts;
      clear(d_q_, run.count + 1), clear(d_k_, run.count + 1);
      for (Index i = 0; i < call_.states; ++i) {
        if (run.starts) state_.clear(0);
        else state_.copy(0, saved_, saved * call_.states + i);
        ahead_.forget_later();
        if (i + 1 < call_.states) want_next({call_, first + i + 1}, i + 1, run);
        else if (r > 0) want_next({call_, first}, 0, steps_.runs[r - 1]);
        differentiate({call_, first + i}, i, run);
      }
      const Place place{call_, first};
      for (Index t = 1; t <= run.count; ++t) {
        const Step step = steps_.all[run.first + t - 1];
        write(call_.gradients.q, place.query(step), d_q_[t], call_.d_k);
        if (step.query == 0) write(call_.gradients.k, place.key(step), d_k_[t], call_.d_k);
      }
    }
    for (Index i = 0; i < call_.states; ++i) {
      gradient_.write(i, call_.state + (first + i) * size, 0, state_.strips());
    }
  }

 private:
  float* errors(Index state, Index step) const { return errors_[state * steps_in_head_ + step]; }

  void zero_padding(const Place& place) const {
    const auto& [q, k, v, log_decay, beta] = call_.gradients;
    for (Index token : steps_.padding) {
      for (Index query = 0; query < call_.queries; ++query) {
        std::memset(q[place.query({token, query})], 0, q.bytes);
      }
      std::memset(k[place.key({token, 0})], 0, k.bytes);
      for (const Rows& rows : {v, log_decay, beta}) {
        if (rows) std::memset(rows[place.value({token, 0})], 0, rows.width * size_of(rows.type));
      }
    }
  }

  void want_next(const Place& place, Index state, const Run& run) {
    const Rows rows{reinterpret_cast<char*>(errors(state, 0)), Type::Float32, columns_,
                    4 * errors_.pitch};
    want_run(ahead_, place, steps_, run, true, false);
    want(ahead_, call_.output, place.output(steps_.all[run.first]), run.count / call_.queries);
    want(ahead_, rows, run.first, run.count);
  }

  // Returns the number of states that it saved: one for each run that does not start from zeros.
  Index find_errors(const Place& place, Index state) {
    Index saved = 0;
    for (const Run& run : steps_.runs) {
      const Step* steps = &steps_.all[run.first];
      if (run.starts) state_.clear(0);
      else saved_.copy(saved++ * call_.states + state, state_, 0);
      block_.read_keys(place, steps, run.count, false), block_.read_values(place, steps);
      ahead_.forget_later();
      if (&run != &steps_.runs.back()) want_run(ahead_, place, steps_, (&run)[1], false, true);
      const auto sweep = block_.delta ? advance<false, true> : advance<false, false>;
      for (Index n = 0; n < state_.strips(); ++n) {
        sweep(state_.strip(0, n), block_, n * kStrip, ahead_);
      }
      std::memcpy(errors(state, run.first), block_.v[1], run.count * errors_.pitch * sizeof(float));
    }
    return saved;
  }

  // `state_` holds the state before the run.
  void differentiate(const Place& place, Index state, const Run& run) {
    const Step* steps = &steps_.all[run.first];
    block_.read_keys(place, steps, run.count, true);
    for (Index t = 1; t <= run.count; ++t) {
      read(of_.d_output[t], call_.output, place.output(steps[t - 1]), block_.owed[t]);
      const float beta = block_.beta[t] / block_.owed[t];
      write_row(of_.u[t], errors(state, run.first + t - 1), columns_, beta, false);
    }
    clear(of_.written, run.count + 1), clear(d_decay_, 1);
    for (Index n = 0; n < state_.strips(); ++n) {
      float* const gradient = gradient_.strip(state, n);
      (block_.delta ? retreat<true> : retreat<false>)(gradient, block_, of_, n * kStrip, ahead_);
      if (!run.starts) add_first_decay_gradient(state_.strip(0, n), gradient);
    }
    const auto sweep = block_.delta ? replay<true> : replay<false>;
    for (Index first = 0; first < call_.d_k; first += kStrip) {
      state_.transpose_to(transposed_.data, 0, first);
      sweep(transposed_.data, call_.d_v, block_, of_, first, ahead_);
    }
    if (run.starts) gradient_.clear(state);
    for (Index t = 1; t <= run.count; ++t) {
      if (steps[t - 1].query == 0) {
        write_own_gradients(place.value(steps[t - 1]), t, errors(state, run.first + t - 1));
      }
      add_shared_gradients(t);
    }
  }

  void add_first_decay_gradient(const float* strip, const float* gradient) const {
    for (Index i = 0; i < call_.d_k; ++i) {
      Vec s[kCount];
      JATTN_EACH (n) s[n] = load(strip + i * kStrip + n * kLanes);
      store(of_.sums.data() + i * kLanes, dot(s, gradient + i * kStrip));
    }
    of_.sums.add_to(d_decay_.data);
  }

  // Those of v and the gates.
  void write_own_gradients(Index row, Index t, const float* error) const {
    const LinearTokens& to = call_.gradients;
    float one[kLanes];
    if (to.log_decay) {
      // Where nothing is kept, the gradient is as small as the decay, far below the sum's rounding.
      const float least = FLT_EPSILON * block_.owed[t - 1];
      Vec total = {};
      for (Index i = 0; i < call_.d_k; i += kLanes) {
        Vec x = load(d_decay_.data + i);
        if (block_.decays[t]) x = load(block_.decay[t] + i) < least ? Vec{} : x;
        store(d_decay_.data + i, x), total += x;
      }
      store(one, splat(sum(total)));
      write(to.log_decay, row, to.log_decay.width == 1 ? one : d_decay_.data, to.log_decay.width);
    }
    float* d_u = of_.d_u[t];
    if (to.beta) {
      Vec total = {};
      for (Index i = 0; i < columns_; i += kLanes) total += load(d_u + i) * load(error + i);
      store(one, splat(sum(total) / block_.owed[t]));
      write(to.beta, row, one, 1);
    }
    write_row(d_u, d_u, columns_, block_.beta[t] / block_.owed[t], false);
    write(to.v, row, d_u, call_.d_v);
  }

  // Those of q and k. log_decay's gradient is the row sums of S times its own gradient, and from
  // one step to the next those change only by the terms that the step itself adds to either.
  void add_shared_gradients(Index t) const {
    for (Index i = 0; i < call_.d_k; i += kLanes) {
      const Vec d_q = load(of_.d_q[t] + i), written = load(of_.written[t] + i);
      const Vec looked_up = block_.beta[t] * load(of_.looked_up[t] + i);
      store(d_q_[t] + i, load(d_q_[t] + i) + call_.scale * d_q);
      store(d_k_[t] + i, load(d_k_[t] + i) + (written - looked_up));
      const Vec change =
          load(block_.k[t] + i) * (written + looked_up) - load(block_.q[t] + i) * d_q;
      store(d_decay_.data + i, load(d_decay_.data + i) + change);
    }
  }

  const LinearCall& call_;
  const Index steps_in_head_;
  States state_, gradient_, saved_;
  const Index columns_;
  Block block_;
  BlockGradients of_;
  Scratch errors_, d_q_, d_k_, d_decay_, transposed_;
  Steps steps_;
  Prefetcher ahead_;
};
