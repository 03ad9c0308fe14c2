// The forward pass: online softmax over tiles of keys.

class Forward : Worker {
 public:
  // Each task is one block of query tiles with one of `parts` interleaved shares of the keys.
  // Part p writes its results p whole arrays after the start of Out, Peak and Total.
  Forward(const Plan& plan, Index block_tiles, Index parts)
      : Worker(plan, parts, true), finished_(plan.lanes, call_.dv) {
    block_.reserve(block_tiles);
    for (Index i = 0; i < block_tiles; ++i) block_.emplace_back(plan);
  }

  void run(Tasks::Turn turn) {
    const Index size = block_.size(), part = turn.task % parts_, begin = seek(head_, turn.task);
    const Index count = plan_.tiles_from(head_, begin, size);
    ahead_.forget_later();
    if (turn.next != Tasks::kNone && !plan_.in_cache) {
      want_queries(head_, Out, begin, begin + size);
      const Index next = seek(next_head_, turn.next);
      want_queries(next_head_, Q, next, next + size);
      for (Name name : {K, V}) want_next_keys(name, turn.next % parts_);
    }

    for (Index i = 0; i < count; ++i) start(block_[i], begin + i);
    const auto mine = [&](Index j) { return parts_ == 1 || j % parts_ == part; };
    over_key_tiles(block_.data(), count, mine, [&] {
      bool read = false;
      for (Index i = 0; i < count; ++i) {
        Tile& tile = block_[i];
        if (!enter(tile, [&] { return underflows(tile, tile.q, tile.peak); })) continue;
        if (!std::exchange(read, true)) read_keys(parts_);
        const CleanRows v = pieces_.clean_keys(v_.finite);
        for (const Piece& piece : pieces_) attend(tile, piece, v);
      }
    });
    for (Index i = 0; i < count; ++i) finish(block_[i], part);
    report_visits();
  }

 private:
  struct Tile : QueryTile {
    explicit Tile(const Plan& plan) : q(plan.lanes, plan.call.d), out(plan, plan.call.dv) {}
    QueryRows q;
    QuerySums out;  // not yet divided by the total
    float peak[kTileRows], total[kTileRows];
  };

  // Gives the task's first query tile. Under a causal mask, the longest tasks come first.
  Index seek(Head& head, Index task) const {
    const Index size = block_.size(), blocks = ceil_div(plan_.query_tiles, size);
    head.seek(call_, task / parts_ / blocks);
    return (blocks - 1 - task / parts_ % blocks) * size;
  }

  __attribute__((noinline)) void start(Tile& tile, Index index) {
    plan_.describe(tile, head_, index);
    tile.q.read(plan_, head_, Q, tile, [&](int) { return call_.scale; }, [](int) { return false; });
    clear(tile.out, tile.out.rows);
    std::fill_n(tile.peak, tile.lanes, -FLT_MAX);  // finite, so a masked score minus it is -inf
    std::fill_n(tile.total, tile.lanes, 0.f);
  }

  __attribute__((noinline)) void attend(Tile& tile, const Piece& piece, const CleanRows& v) {
    multiply_scores(tile, tile.q, piece);
    float keep[kTileRows];
    for (int i = piece.lane; i < piece.lane + piece.lanes; i += kLanes) {
      modify_and_mask(scores_, piece.strip(i));
      store(keep + i, exponentiate(tile, piece.strip(i)));
      if (program_.has(Factor)) reweigh(piece.strip(i));
    }

    if (const float* scales = v_.unapplied_scales) {  // that of a key that is not read may be NaN
      for (int j = piece.key; j < piece.key + piece.keys; ++j) {
        const Vec weight = load(scores_[j]);
        store(scores_[j], weight == 0 ? Vec{} : weight * scales[j]);
      }
    }
    add_weighted(tile.out, scores_, v_.finite, v, tile, piece, keep);
  }

  // The factor of a key that is not read may be NaN.
  void reweigh(Place place) {
    const Strip factor = machine_.run(Factor, place);
    const Matrix weights = scores_.from(place.key, place.lane);
    for (int j = 0; j < place.keys; ++j) {
      const Vec weight = load(weights[j]);
      store(weights[j], weight == 0 ? Vec{} : weight * factor.at(j));
    }
  }

  // Turns scores into exp(score - peak). Gives what the sums under the old peak are worth now.
  JATTN_INLINE Vec exponentiate(Tile& tile, Place place) {
    constexpr int kCount = 4;
    const Matrix scores = scores_.from(place.key, place.lane);
    const Vec old = load(tile.peak + place.lane);
    Vec x[kCount], total{};
    JATTN_EACH (n) x[n] = old, store(scores[place.keys + n], splat(kMasked));
    for (int j = 0; j < place.keys; j += kCount) {
      JATTN_EACH (n) x[n] = max(load(scores[j + n]), x[n]);
    }
    const Vec peak = max(max(x[0], x[1]), max(x[2], x[3])), keep = exp(old - peak);
    for (int j = 0; j < place.keys; j += kCount) {
      JATTN_EACH (n) x[n] = load(scores[j + n]) - peak;
      exp_each(x);
      JATTN_EACH (n) store(scores[j + n], x[n]);
      total += (x[0] + x[1]) + (x[2] + x[3]);
    }
    store(tile.peak + place.lane, peak);
    store(tile.total + place.lane, load(tile.total + place.lane) * keep + total);
    return keep;
  }

  __attribute__((noinline)) void finish(const Tile& tile, Index part) {
    const Matrix sums = tile.out.by_query(finished_, tile);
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
  zero(call[Visits]);
  const Index block_tiles = plan.block_tiles(call.d + call.dv);
  const Index blocks = call.kv_heads * ceil_div(plan.query_tiles, block_tiles);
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
    for (Tasks::Turn turn; tasks.take(turn);) worker.run(turn);
  });
  if (parts > 1) merge(whole, call, parts);
}
