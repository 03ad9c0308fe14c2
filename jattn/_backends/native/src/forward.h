// The forward pass: online softmax over tiles of keys.

class Forward : Worker {
 public:
  // Each task is one block of query tiles with one of `parts` interleaved shares of the keys.
  // Part p writes its results p whole arrays after the start of Out, Peak and Total.
  Forward(const Plan& plan, Index block_tiles, Index parts)
      : Worker(plan, parts), finished_(Scores::lanes(plan), call_.dv) {
    block_.reserve(block_tiles);
    for (Index i = 0; i < block_tiles; ++i) block_.emplace_back(plan);
  }

  void run(Index task) {
    const Index size = block_.size(), blocks = ceil_div(plan_.query_tiles, size);
    const Index part = task % parts_, head = task / parts_ / blocks;
    const Index begin = (blocks - 1 - task / parts_ % blocks) * size;  // if causal, longest first
    const Index count = std::min(size, plan_.query_tiles - begin),
                members = call_.group / plan_.fold;
    head_.seek(call_, head / members, head % members);
    const Plan::KeySpans spans = plan_.key_spans(head_);

    for (Index i = 0; i < count; ++i) start(block_[i], begin + i);
    for (Index j = part; j < plan_.key_tiles; j += parts_) {
      bool read = false;
      for (Index i = 0; i < count; ++i) {
        const Keys keys = plan_.readable(head_, spans, block_[i], j);
        if (!keys.count()) continue;
        if (!std::exchange(read, true)) read_keys(j, j + parts_);
        attend(block_[i], keys);
      }
    }
    for (Index i = 0; i < count; ++i) finish(block_[i], part);
  }

 private:
  struct Tile : QueryTile {
    explicit Tile(const Plan& plan)
        : q(Scores::lanes(plan), plan.call.d),
          out(plan.narrow ? Scratch(plan.rows, plan.call.dv)
                          : Scratch(whole_vectors(plan.call.dv), Scores::lanes(plan))) {}
    QueryRows q;
    Scratch out;  // not yet divided by the total; [dv, queries], or [queries, dv] if narrow
    float peak[kTileRows], total[kTileRows];
  };

  void start(Tile& tile, Index index) {
    plan_.describe(tile, head_, index);
    tile.q.read(
        plan_, head_, Q, tile, [&](int) { return call_.scale; }, [](int) { return false; });
    clear(tile.out, plan_.narrow ? tile.rows : whole_vectors(call_.dv));
    std::fill_n(tile.peak, tile.lanes, -FLT_MAX);  // finite, so a masked score minus it is -inf
    std::fill_n(tile.total, tile.lanes, 0.f);
  }

  void attend(Tile& tile, Keys keys) {
    if (!scores_.compute(head_, tile, tile.q, k_[keys], keys, ahead_)) return;
    float keep[kTileRows];
    exponentiate(tile, keys.count(), keep);
    const Matrix v = v_.without(keys, scores_.unread());
    if (plan_.narrow) {
      for (int i = 0; i < tile.rows; ++i)
        write_row(tile.out[i], tile.out[i], call_.dv, keep[i], false);
      multiply(ahead_, {tile.out, transposed(scores_), v, tile.rows, call_.dv, keys.count(), true});
    } else {
      multiply(ahead_,
               {tile.out, transposed(v), scores_, call_.dv, tile.lanes, keys.count(), true, keep});
    }
  }

  // Turns scores into exp(score - peak). What was summed under the old peak shrinks by `keep`.
  template <int kVectors = 4>
  void exponentiate(Tile& tile, Index count, float* keep, int lane = 0) {
    for (; lane + kVectors * kLanes <= tile.lanes; lane += kVectors * kLanes) {
      const Matrix scores{scores_.data + lane, scores_.pitch};
      Vec peak[kVectors], total[kVectors] = {};
      JATTN_UNROLL
      for (int n = 0; n < kVectors; ++n) peak[n] = load(tile.peak + lane + n * kLanes);
      for (Index j = 0; j < count; ++j) {
        JATTN_UNROLL
        for (int n = 0; n < kVectors; ++n) {
          peak[n] = max(load(scores[j] + n * kLanes), peak[n]);
        }
      }
      for (Index j = 0; j < count; ++j) {
        JATTN_UNROLL
        for (int n = 0; n < kVectors; ++n) {
          const Vec weight = exp(load(scores[j] + n * kLanes) - peak[n]);
          store(scores[j] + n * kLanes, weight);
          total[n] += weight;
        }
      }
      JATTN_UNROLL
      for (int n = 0; n < kVectors; ++n) {
        const int i = lane + n * kLanes;
        const Vec shrink = exp(load(tile.peak + i) - peak[n]);
        store(keep + i, shrink);
        store(tile.peak + i, peak[n]);
        store(tile.total + i, load(tile.total + i) * shrink + total[n]);
      }
    }
    if constexpr (kVectors > 1) exponentiate<kVectors / 2>(tile, count, keep, lane);
  }

  void finish(const Tile& tile, Index part) {
    if (!plan_.narrow) transpose(finished_, tile.out, call_.dv, tile.lanes);
    const Matrix sums = plan_.narrow ? Matrix(tile.out) : finished_;
    const auto outs = plan_.rows_of<float>(head_, Out, tile);
    const auto peaks = plan_.rows_of<float>(head_, Peak, tile);
    const auto totals = plan_.rows_of<float>(head_, Total, tile);
    const Index skip = part * call_[Total].bytes / sizeof(float), dv = call_.dv;
    for (int i = 0, count = tile.rows; i < count; ++i) {
      const float total = totals[i][skip] = tile.total[i];
      peaks[i][skip] = total == 0 ? 0 : tile.peak[i];
      if (total == 0) std::fill_n(outs[i] + skip * dv, dv, 0.f);
      else write_row(outs[i] + skip * dv, sums[i], dv, 1 / total, false);
    }
  }

  Scratch finished_;
  std::vector<Tile> block_;
};

// Joins the results over `parts` shares of the keys, always in the same order.
inline void merge(const Call& whole, const Call& split, Index parts) {
  const auto floats = [](const Operand& x) { return reinterpret_cast<float*>(x.data); };
  const float *outs = floats(split[Out]), *peaks = floats(split[Peak]),
              *totals = floats(split[Total]);
  const Index rows = whole[Total].bytes / sizeof(float), dv = whole.dv;
  for (Index i = 0; i < rows; ++i) {
    float peak = -FLT_MAX, total = 0, *out = floats(whole[Out]) + i * dv;
    for (Index at = i; at < parts * rows; at += rows) {
      if (totals[at] != 0) peak = std::max(peak, peaks[at]);
    }
    std::fill_n(out, dv, 0.f);
    for (Index at = i; at < parts * rows; at += rows) {
      if (totals[at] == 0) continue;
      const float share = totals[at] * std::exp(peaks[at] - peak);
      write_row(out, outs + at * dv, dv, share, true);
      total += share;
    }
    if (total != 0) write_row(out, out, dv, 1 / total, false);
    floats(whole[Peak])[i] = total == 0 ? 0 : peak;
    floats(whole[Total])[i] = total;
  }
}

inline void forward(const Call& whole) {
  Call call = whole;
  const Plan plan(call);
  const Index heads = call.kv_heads * (call.group / plan.fold);
  const Index block_tiles = plan.block_tiles(heads, call.d + call.dv);
  const Index blocks = heads * ceil_div(plan.query_tiles, block_tiles);
  const Index parts = plan.parts(blocks, plan.key_tiles / 4);
  std::vector<float> partial[kNames];
  if (parts > 1) {
    for (Name name : {Out, Peak, Total}) {
      partial[name].resize(parts * call[name].bytes / sizeof(float));
      call.operands[name].data = reinterpret_cast<char*>(partial[name].data());
    }
  }
  Tasks::run(call.pool, plan.threads, blocks * parts, [&](Tasks& tasks) {
    Forward worker(plan, block_tiles, parts);
    for (Index task; tasks.take(task);) worker.run(task);
  });
  if (parts > 1) merge(whole, call, parts);
}
