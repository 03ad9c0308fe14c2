// Sharing out the backward pass. A task is a key head. Those that do not go round are cut into
// parts, by the columns of their states.

// Some columns of one key head, as a call of their own. The gradients of q, k and the gates are
// sums over all columns, so a part keeps its share of them.
class Part {
 public:
  Part(const LinearCall& whole, Index key_head, Index first, Index end) : call(whole) {
    const Index keys = whole.seq, values = keys * whole.states;
    const auto skip = [&](Rows& rows, Index count) {
      rows.data = rows[rows ? key_head * count : 0];
    };
    const auto narrow = [&](Rows& rows) {
      rows.data += first * size_of(rows.type), rows.width = end - first;
    };
    for (LinearTokens* tokens : {&call.tokens, &call.gradients}) {
      skip(tokens->q, keys * whole.queries), skip(tokens->k, keys), skip(tokens->v, values);
      skip(tokens->log_decay, values), skip(tokens->beta, values), narrow(tokens->v);
    }
    skip(call.output, values * whole.queries), narrow(call.output);
    if (call.valid) call.valid += key_head * keys;
    if (call.starts) call.starts += key_head * keys;
    const Index offset = key_head * whole.states * whole.d_k * whole.state_pitch + first;
    call.state += offset, call.first += offset, call.d_v = end - first, call.key_heads = 1;
    keep_share(call.gradients.q, keys * whole.queries), keep_share(call.gradients.k, keys);
    keep_share(call.gradients.log_decay, values), keep_share(call.gradients.beta, values);
  }

  // Writes the sum of all the parts of a key head.
  static void add_up(const Part* parts, Index count) {
    const Scratch total(1, parts->call.d_k);
    for (size_t i = 0; i < parts->shares_.size(); ++i) {
      const Rows& to = parts->shares_[i].to;
      for (Index row = 0; row < parts->shares_[i].rows; ++row) {
        for (Index n = 0; n < count; ++n) {
          const float* share = parts[n].shares_[i].memory.get() + row * to.width;
          write_row(total.data, share, to.width, 1, n > 0);
        }
        write(to, row, total.data, to.width);
      }
    }
  }

  LinearCall call;

 private:
  struct Share {
    Rows to;
    Index rows;
    std::unique_ptr<float[]> memory;
  };

  void keep_share(Rows& gradient, Index rows) {
    if (!gradient) return;
    shares_.push_back({gradient, rows, std::unique_ptr<float[]>(new float[rows * gradient.width])});
    char* const data = reinterpret_cast<char*>(shares_.back().memory.get());
    gradient = {data, Type::Float32, gradient.width, 4 * gradient.width};
  }

  std::vector<Share> shares_;
};

inline void run_key_heads(const LinearCall& call, Index whole, const Part* parts, Tasks& tasks) {
  Tasks::Turn turn;
  if (tasks.take(turn) && turn.task < whole) {
    BackwardWorker worker(call);
    do worker.run(turn.task);
    while (tasks.take(turn) && turn.task < whole);
  }
  for (; turn.task != Tasks::kNone; tasks.take(turn)) {
    BackwardWorker(parts[turn.task - whole].call).run(0);
  }
}

void linear_backward(const LinearCall& call) {
  const Index threads = threads_for(call), strips = ceil_div(call.d_v, kStrip);
  // With at most one part for each thread, the shares take about as much as the threads' scratch.
  const Index left = call.key_heads < 8 * threads ? call.key_heads % threads : 0;
  const Index each = left ? std::min(threads / left, strips) : 1;
  const Index whole = call.key_heads - (each > 1 ? left : 0);
  std::vector<Part> parts;
  for (Index head = whole; head < call.key_heads; ++head) {
    for (Index n = 0; n < each; ++n) {
      const Index first = n * strips / each * kStrip, end = (n + 1) * strips / each * kStrip;
      parts.emplace_back(call, head, first, std::min(end, call.d_v));
    }
  }
  Tasks::run(call.pool, threads, whole + parts.size(),
             [&](Tasks& tasks) { run_key_heads(call, whole, parts.data(), tasks); });
  Tasks::run(call.pool, threads, call.key_heads - whole, [&](Tasks& tasks) {
    for (Tasks::Turn turn; tasks.take(turn);) Part::add_up(&parts[turn.task * each], each);
  });
}
