// The backward pass: each tile's weights are computed again, then all three gradients from them.
//
// With enough heads, a task is one key/value head. With fewer, its queries and its keys are each
// dealt into `parts` shares, and round r pairs query share p with key share p + r. No two tasks of
// a round add to the same gradient, so the sums need no copies and always run in the same order.

class Backward : Worker {
 public:
  Backward(const Plan& plan, Index block_tiles, Index parts)
      : Worker(plan, parts),
        d_scores_(kTileKeys, Scores::lanes(plan)),
        dk_(kTileKeys, call_.d),
        dv_(kTileKeys, call_.dv) {
    block_.reserve(block_tiles);
    for (Index i = 0; i < block_tiles; ++i) block_.emplace_back(plan);
  }

  void run(Index task, Index round) {
    const Index size = block_.size(), blocks = ceil_div(plan_.query_tiles, size);
    const Index kv_head = task / parts_, part = task % parts_, key_part = (part + round) % parts_;
    key_tiles_.clear();
    for (Index j = key_part * size; j < plan_.key_tiles; j += parts_ * size) {
      for (Index n = j; n < std::min(j + size, plan_.key_tiles); ++n) key_tiles_.push_back(n);
    }
    written_.assign(plan_.key_tiles, round > 0);

    head_.seek(call_, kv_head, 0);
    for (Index block = part; block < call_.group / plan_.fold * blocks; block += parts_) {
      if (block >= blocks) head_.seek(call_, kv_head, block / blocks);
      const Index begin = block % blocks * size, count = std::min(size, plan_.query_tiles - begin);
      for (Index i = 0; i < count; ++i) start(block_[i], begin + i);
      sweep(count);
      for (Index i = 0; i < count; ++i) finish(block_[i], round > 0);
    }
    read_.fill(false);
    for (Index j : key_tiles_) {
      if (!written_[j]) write_keys(j);
    }
  }

 private:
  struct Tile : QueryTile {
    explicit Tile(const Plan& plan)
        : q(Scores::lanes(plan), plan.call.d),
          d_out(Scores::lanes(plan), plan.call.dv),
          dq(whole_vectors(plan.call.d), Scores::lanes(plan)) {}
    QueryRows q, d_out;
    Scratch dq;  // [d, queries]
    float peak[kTileRows], total[kTileRows], d_total[kTileRows];
  };

  // Dividing d_out and d_total by the total here spares dividing every weight.
  void start(Tile& tile, Index index) {
    plan_.describe(tile, head_, index);
    plan_.rows_of<float>(head_, Peak, tile).gather(tile.peak);
    plan_.rows_of<float>(head_, Total, tile).gather(tile.total);
    plan_.rows_of<float>(head_, DTotal, tile).gather(tile.d_total);
    float inverse[kTileRows];
    for (int i = 0; i < tile.lanes; i += kLanes) {
      const Vec total = load(tile.total + i);
      store(inverse + i, 1 / total);
      store(tile.peak + i, total == 0 ? splat(INFINITY) : load(tile.peak + i));
      store(tile.d_total + i, total == 0 ? Vec{} : load(tile.d_total + i) * load(inverse + i));
    }
    const auto empty = [&](int i) { return tile.total[i] == 0; };
    tile.q.read(
        plan_, head_, Q, tile, [&](int) { return call_.scale; }, empty);
    tile.d_out.read(
        plan_, head_, Out, tile, [&](int i) { return inverse[i]; }, empty);
    clear(tile.dq, whole_vectors(call_.d));
  }

  void sweep(Index count) {
    const Plan::KeySpans spans = plan_.key_spans(head_);
    for (Index j : key_tiles_) {
      bool read = false;
      for (Index i = 0; i < count; ++i) {
        const Keys keys = plan_.readable(head_, spans, block_[i], j);
        if (!keys.count()) continue;
        if (!std::exchange(read, true)) {
          read_keys(j, j + 1);
          clear(dk_, tile_keys(j)), clear(dv_, tile_keys(j));
          read_.fill(false);
        }
        differentiate(block_[i], keys);
      }
      if (read) write_keys(j);
    }
  }

  void differentiate(Tile& tile, Keys keys) {
    if (!scores_.compute(head_, tile, tile.q, k_[keys], keys, ahead_)) return;
    const Index count = keys.count(), at = keys.begin % kTileKeys, d = call_.d, dv = call_.dv;
    const bool* unread = scores_.unread();
    for (Index n = 0; n < count; ++n) read_[at + n] |= !unread || !unread[n];
    multiply(ahead_, {d_scores_, plain(v_[keys]), tile.d_out.columns, count, tile.lanes, dv});
    through_softmax(tile, count);
    multiply(ahead_, {dv_.from(at), plain(scores_), tile.d_out.rows, count, dv, tile.rows, true});
    multiply(ahead_, {dk_.from(at), plain(d_scores_), tile.q.rows, count, d, tile.rows, true});
    const Matrix k = k_.without(keys, unread);
    multiply(ahead_, {tile.dq, transposed(k), d_scores_, d, tile.lanes, count, true});
  }

  // Turns scores into weights, and the weights' gradient into the scores'.
  void through_softmax(const Tile& tile, Index count) {
    const Matrix scores = scores_, d_scores = d_scores_, slope = scores_.slope;
    for (int i = 0; i < tile.lanes; i += kLanes) {
      const Vec peak = load(tile.peak + i), d_total = load(tile.d_total + i);
      for (Index j = 0; j < count; ++j) {
        const Vec score = load(scores[j] + i), weight = exp(score - peak);
        Vec d_score = weight * (load(d_scores[j] + i) + d_total);
        if (slope.data) d_score *= load(slope[j] + i);
        store(scores[j] + i, score == kMasked ? Vec{} : weight);
        store(d_scores[j] + i, score == kMasked ? Vec{} : d_score);
      }
    }
  }

  Index tile_keys(Index j) const { return std::min<Index>(kTileKeys, call_.k_len - j * kTileKeys); }

  void write_keys(Index j) {
    const Index d = call_.d, dv = call_.dv;
    const bool add = written_[j];
    float* to_k = head_.get<float>(DK) + j * kTileKeys * d;
    float* to_v = head_.get<float>(DV) + j * kTileKeys * dv;
    for (Index n = 0, count = tile_keys(j); n < count; ++n) {
      // Its weights of 0 may have met a NaN from elsewhere.
      if (!read_[n]) clear(dk_.from(n), 1), clear(dv_.from(n), 1);
      write_row(to_k + n * d, dk_[n], d, 1, add);
      write_row(to_v + n * dv, dv_[n], dv, 1, add);
    }
    written_[j] = true;
  }

  void finish(Tile& tile, bool add) {
    const Matrix dq = tile.q.rows;  // which has served its purpose
    const auto to = plan_.rows_of<float>(head_, DQ, tile);
    transpose(dq, tile.dq, call_.d, tile.lanes);
    for (int i = 0; i < tile.rows; ++i) {
      // An empty row's zeros may have met a NaN key that its neighbours read.
      if (tile.total[i] == 0) clear(dq.from(i), 1);
      write_row(to[i], dq[i], call_.d, call_.scale, add);
    }
  }

  Scratch d_scores_, dk_, dv_;
  std::array<bool, kTileKeys> read_;  // the keys of dk_ and dv_ that some query has read
  std::vector<Tile> block_;
  std::vector<Index> key_tiles_;  // this task's share
  std::vector<bool> written_;     // whether a key tile's dk and dv hold anything yet
};

inline void backward(const Call& call) {
  const Plan plan(call);
  const Index members = call.group / plan.fold;
  const Index parts =
      plan.parts(call.kv_heads, std::min(members * plan.query_tiles, plan.key_tiles));
  const Index block_tiles = plan.block_tiles(call.kv_heads * members, 2 * (call.d + call.dv));
  for (Index round = 0; round < parts; ++round) {
    Tasks::run(call.pool, plan.threads, call.kv_heads * parts, [&](Tasks& tasks) {
      Backward worker(plan, block_tiles, parts);
      for (Index task; tasks.take(task);) worker.run(task, round);
    });
  }
}
