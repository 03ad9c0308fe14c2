// The backward pass: each tile's weights are computed again, then all the gradients from them.
//
// A task takes a run of "owners": heads of dk and dv, each with all the heads that share it. With
// too few of those, an owner's queries and keys are each dealt into `parts` shares, and round r
// pairs query share p with key share p + r. No two tasks of a round add to the same part of dq, dk
// or dv, so the sums need no copies and always run in the same order. Keys on a list may lie
// anywhere, so there each part takes all keys, in one round, and adds to its own copy of dk and dv.

class Backward : Worker {
 public:
  Backward(const Plan& plan, Index block_tiles, Index parts)
      : Worker(plan, parts, false),
        own_weights_(program_.has(Gradient) ? kPaddedKeys : 0, plan.lanes),
        weights_(program_.has(Gradient) ? Matrix(own_weights_) : scores_),
        d_scores_(kPaddedKeys, plan.lanes),
        dk_(kTileKeys, call_.d),
        dv_(kTileKeys, call_.dv) {
    if (plan.narrow) clear(d_scores_, kPaddedKeys);  // the spare lanes, which no product writes
    block_.reserve(block_tiles);
    for (Index i = 0; i < block_tiles; ++i) block_.emplace_back(plan);
  }

  // `arrays` is the call, with this task's copies in place of the gradients that tasks share.
  void run(const Call& arrays, Index owner, Index next_owner, Index sharers, Index part,
           Index round) {
    const Index size = block_.size(), blocks = ceil_div(plan_.query_tiles, size);
    const bool listed = call_.has(List);
    const auto mine = [&](Index j) {
      return listed || parts_ == 1 || j / size % parts_ == (part + round) % parts_;
    };
    written_.assign(plan_.key_tiles, listed || round > 0);

    head_.seek(arrays, 0, owner);
    for (Index block = part; block < sharers * blocks; block += parts_) {
      if (block >= blocks) head_.seek(arrays, block / blocks, owner);
      const Index begin = block % blocks * size, count = plan_.tiles_from(head_, begin, size);
      ahead_.forget_later();
      if (!plan_.in_cache) want_queries(head_, DQ, begin, begin + size);
      if (const Index next = block + parts_; next < sharers * blocks) {
        want_block(next / blocks, owner, next % blocks * size);
      } else if (next_owner != Tasks::kNone) {
        want_block(0, next_owner, 0);
      }
      for (Index i = 0; i < count; ++i) start(block_[i], begin + i);
      over_key_tiles(block_.data(), count, mine, [&] { visit_keys(count); });
      for (Index i = 0; i < count; ++i) finish(block_[i], round > 0);
    }
    key_tiles_.seek(head_);
    for (Index j = 0; j < plan_.key_tiles; ++j) {
      if (!written_[j] && mine(j)) key_tiles_.describe(keys_, j), clear_keys(), write_keys();
    }
    report_visits();
  }

 private:
  struct Tile : QueryTile {
    explicit Tile(const Plan& plan)
        : q(plan.lanes, plan.call.d), d_out(plan.lanes, plan.call.dv), dq(plan, plan.call.d) {}
    QueryRows q, d_out;
    QuerySums dq;
    float peak[kTileRows], total[kTileRows], d_total[kTileRows];
  };

  void want_block(Index sharer, Index owner, Index begin) {
    if (plan_.in_cache) return;
    next_head_.seek(call_, sharer, owner);
    for (Name name : {Q, Out}) want_queries(next_head_, name, begin, begin + block_.size());
    for (Name name : {K, V, DK, DV}) want_next_keys(name, 0);
  }

  // Dividing d_out and d_total by the total here spares dividing every weight.
  void start(Tile& tile, Index index) {
    plan_.describe(tile, head_, index);
    plan_.rows_of<float>(head_, Peak, tile).gather(tile.peak);
    plan_.rows_of<float>(head_, Total, tile).gather(tile.total);
    plan_.rows_of<float>(head_, DTotal, tile).gather(tile.d_total);
    std::fill(tile.total + tile.rows, tile.total + tile.lanes, 0.f);
    float inverse[kTileRows];
    for (int i = 0; i < tile.lanes; i += kLanes) {
      store(inverse + i, 1 / load(tile.total + i));
      store(tile.d_total + i, load(tile.d_total + i) * load(inverse + i));
    }
    const auto empty = [&](int i) { return tile.total[i] == 0; };
    tile.q.read(plan_, head_, Q, tile, [&](int) { return call_.scale; }, empty);
    tile.d_out.read(plan_, head_, Out, tile, [&](int i) { return inverse[i]; }, empty);
    clear(tile.dq, tile.dq.rows);
  }

  void clear_keys() { clear(dk_, keys_.count), clear(dv_, keys_.count); }

  void start_keys() {
    read_keys(1), clear_keys();
    if (!call_.has(List)) return;
    // The gradients of listed keys lie scattered, so the processor cannot foresee them.
    for (Name name : {DK, DV}) ahead_.want_later(stream(head_, name, keys_));
  }

  void visit_keys(Index count) {
    bool read = false;
    for (Index i = 0; i < count; ++i) {
      Tile& tile = block_[i];
      const auto negligible = [&] {
        const auto finite = [](float x) { return std::abs(x) < 0x1p60f; };
        return underflows(tile, tile.q, tile.peak) && tile.d_out.largest(tile) < 0x1p50f &&
               std::all_of(tile.d_total, tile.d_total + tile.rows, finite);
      };
      if (!enter(tile, negligible)) continue;
      if (!std::exchange(read, true)) start_keys();
      const CleanRows k = pieces_.clean_keys(k_.finite);
      const CleanRows q = pieces_.clean_queries(tile.q.finite, tile);
      const CleanRows d_out = pieces_.clean_queries(tile.d_out.finite, tile);
      for (const Piece& piece : pieces_) {
        differentiate(tile, piece);
        add_to_keys(dv_, call_.dv, weights_, tile.d_out.finite, d_out, tile, piece);
        add_to_keys(dk_, call_.d, d_scores_, tile.q.finite, q, tile, piece);
        add_weighted(tile.dq, d_scores_, k_.finite, k, tile, piece);
      }
    }
    if (read) write_keys();
  }

  // Fills in the piece's weights, and the gradients of its products.
  __attribute__((noinline)) void differentiate(Tile& tile, const Piece& piece) {
    multiply_scores(tile, tile.q, piece);
    multiply_rows(d_scores_, v_, tile.d_out, tile, piece);
    for (int i = piece.lane; i < piece.lane + piece.lanes; i += kLanes) {
      modify_and_mask(weights_, piece.strip(i));
      if (program_.has(Factor)) through_softmax<true>(tile, piece.strip(i));
      else through_softmax<false>(tile, piece.strip(i));
      if (program_.has(Gradient)) through_modifier(piece.strip(i));
    }
  }

  // Adds weights x rows to each key's sum. The rows are the queries'.
  JATTN_INLINE void add_to_keys(Matrix sums, Index width, Matrix weights, FiniteRows& rows,
                                const CleanRows& clean, const Tile& tile, const Piece& piece) {
    const Left from = plain(clean.rows.from(piece.lane));
    const Matrix right{const_cast<float*>(from.data), from.row};
    const Index queries = std::min(piece.lanes, tile.rows - piece.lane);
    multiply(ahead_, {sums.from(piece.key), plain(piece.of(weights)), right, piece.keys, width,
                      queries, true});
    if (!clean.zeroed) return;
    pieces_.each_allowed(piece, ~uint64_t{0}, clean.zeroed, [&](int key, int lane) {
      write_row(sums[key], rows.original(lane), width, weights[key][lane], true);
    });
  }

  // Turns scores into weights, and the weights' gradient into the scores'. Both are exactly 0 where
  // masked, in an empty row and in a spare lane.
  template <bool kFactor>
  void through_softmax(const Tile& tile, Place place) {
    const Strip factors = kFactor ? machine_.run(Factor, place) : Strip{};
    const Matrix weights = weights_.from(place.key, place.lane),
                 d_scores = d_scores_.from(place.key, place.lane);
    const Vec peak = load(tile.peak + place.lane), d_total = load(tile.d_total + place.lane);
    const Ints reads = load(tile.total + place.lane) != 0;
    constexpr int kCount = 4;
    for (int j = 0; j < place.keys; j += kCount) {
      Vec x[kCount];
      JATTN_EACH (n) x[n] = load(weights[j + n]) - peak;
      exp_each(x);
      JATTN_EACH (n) {
        const Vec factor = kFactor ? factors.at(std::min(j + n, place.keys - 1)) : splat(1);
        const Vec d_score = x[n] * (factor * load(d_scores[j + n]) + d_total);
        const Ints live = reads & (load(weights[j + n]) != kMasked);
        store(weights[j + n], (Vec)(live & (Ints)(x[n] * factor)));
        store(d_scores[j + n], (Vec)(live & (Ints)d_score));
      }
    }
  }

  void through_modifier(Place place) {
    const Matrix to = d_scores_.from(place.key, place.lane);
    const Strip d_products = machine_.run(Gradient, place, products(place), strip_of(to));
    if (d_products.data == to.data) return;
    for (int j = 0; j < place.keys; ++j) store(to[j], d_products.at(j));
  }

  __attribute__((noinline)) void write_keys() {
    const Index d = call_.d, dv = call_.dv, k_step = call_[DK].key / 4, v_step = call_[DV].key / 4;
    const bool add = written_[keys_.number];
    float *to_k = head_.get<float>(DK), *to_v = head_.get<float>(DV);
    for (Index n = 0, count = keys_.count; n < count; ++n) {
      const Index slot = keys_.slots[n];
      write_row(to_k + slot * k_step, dk_[n], d, 1, add);
      write_row(to_v + slot * v_step, dv_[n], dv, 1, add);
    }
    written_[keys_.number] = true;
  }

  __attribute__((noinline)) void finish(Tile& tile, bool add) {
    const Matrix dq = tile.dq.by_query(tile.q.rows, tile);  // q has served its purpose
    const auto to = plan_.rows_of<float>(head_, DQ, tile);
    for (int i = 0; i < tile.rows; ++i) {
      // An empty row's zeros may have met a NaN key that its neighbours read.
      if (tile.total[i] == 0) clear(dq.from(i), 1);
      write_row(to[i], dq[i], call_.d, call_.scale, add);
    }
  }

  Scratch own_weights_;  // the program's Gradient reads the products, so they must stay
  const Matrix weights_;
  Scratch d_scores_, dk_, dv_;
  std::vector<Tile> block_;
  std::vector<bool> written_;  // whether a key tile's dk and dv hold anything yet
};

inline void backward(const Call& call) {
  const Plan plan(call);
  zero(call[Visits]);
  const Index owners = call.owners(), sharers = call.kv_heads / owners;
  const Index runs = SharedGradients::runs(plan, owners);
  const Index key_shares = call.has(List) ? SharedGradients::kMostKeyCopies : plan.key_tiles;
  const Index parts = plan.parts(
      runs, std::min({sharers * plan.query_tiles, key_shares, SharedGradients::most_parts(call)}));
  const Index block_tiles = plan.block_tiles(2 * (call.d + call.dv));
  const auto first_owner = [&](Index run) { return run * owners / runs; };
  SharedGradients shared(call, runs, parts);
  for (Index round = 0; round < (call.has(List) ? 1 : parts); ++round) {
    Tasks::run(call.pool, plan.threads, runs * parts, [&](Tasks& tasks) {
      Backward worker(plan, block_tiles, parts);
      Call arrays = call;
      for (Tasks::Turn turn; tasks.take(turn);) {
        const Index run = turn.task / parts, part = turn.task % parts, end = first_owner(run + 1);
        const Index after = turn.next == Tasks::kNone ? turn.next : first_owner(turn.next / parts);
        shared.lend(arrays, run, part);
        for (Index owner = first_owner(run); owner < end; ++owner) {
          worker.run(arrays, owner, owner + 1 < end ? owner + 1 : after, sharers, part, round);
        }
      }
    });
  }
  shared.add_up();
}
