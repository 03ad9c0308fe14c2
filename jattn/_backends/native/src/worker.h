// What both passes do with a tile. They share this code, so they see the very same scores.
//
// A tile is [keys, queries], with the queries along the lanes: softmax then needs no sum across
// a vector, and K and V are read where they lie.

// Rows in float32 as the left factor of a product.
inline Left plain(Stored rows) {
  return {reinterpret_cast<const float*>(rows.data), rows.stride / 4, 1};
}
inline Left transposed(Stored rows) { return {plain(rows).data, 1, rows.stride / 4}; }

// A tile's rows of an array like q, kept both ways round.
struct QueryRows {
  QueryRows(Index lanes, Index width)
      : rows(lanes, width), columns(whole_vectors(width), lanes), finite(width), width(width) {}

  // Row i is multiplied by factor(i), or is all zeros if skip(i).
  template <class Factor, class Skip>
  void read(const Plan& plan, const Head& head, Name name, const QueryTile& tile, Factor factor,
            Skip skip) {
    const auto from = plan.rows_of(head, name, tile);
    const Type type = plan.call[name].type;
    const Matrix to = rows;
    for (Index i = 0, count = tile.rows, n = width; i < count; ++i) {
      if (skip(i)) clear(to.from(i), 1);
      else read_row(to[i], from[i], type, n, factor(i));
    }
    clear(to.from(tile.rows), tile.lanes - tile.rows);
    if (!plan.narrow) transpose(columns, rows, tile.lanes, width);
    finite.reset(stored(rows)), largest_.reset();
  }

  float largest(const QueryTile& tile) {
    if (largest_) return *largest_;
    Largest found;
    for (int i = 0; i < tile.rows; ++i) found.add(rows[i], width);
    return largest_.emplace(found.value());
  }

  Scratch rows, columns;
  FiniteRows finite;
  Index width;

 private:
  std::optional<float> largest_;
};

// A sum of rows of K or V for each query of a tile: [width, queries], or the reverse if narrow.
struct QuerySums : Scratch {
  QuerySums(const Plan& plan, Index width)
      : Scratch(plan.narrow ? kNarrow : whole_vectors(width), plan.narrow ? width : plan.lanes),
        rows(plan.narrow ? kNarrow : whole_vectors(width)),
        width(width),
        narrow(plan.narrow) {}

  void add(int query, float weight, const float* row) const {
    for (Index i = 0; i < width; ++i)
      (narrow ? (*this)[query][i] : (*this)[i][query]) += weight * row[i];
  }

  // As [queries, width], written to `spare` if need be.
  Matrix by_query(Matrix spare, const QueryTile& tile) const {
    if (narrow) return *this;
    transpose(spare, *this, rows, tile.lanes);
    return spare;
  }

  Index rows, width;
  bool narrow;
};

constexpr int kPaddedKeys = kTileKeys + 16;  // some loops run a few keys past the last

// What one thread keeps from task to task, in either pass.
class Worker {
 protected:
  Worker(const Plan& plan, Index parts, bool only_narrow)
      : plan_(plan),
        call_(plan.call),
        program_(call_.program),
        parts_(parts),
        key_tiles_(call_),
        machine_(plan, head_),
        pieces_(plan),
        scores_(kPaddedKeys, plan.lanes),
        k_(plan, K, KScale, call_.d, only_narrow),
        v_(plan, V, VScale, call_.dv, only_narrow) {
    if (plan.narrow) clear(scores_, kPaddedKeys);  // the spare lanes, which no product writes
  }

  // Calls `visit` with each key tile that `mine` picks and one of these query tiles needs, as
  // keys_.
  template <class Tile, class Mine, class Visit>
  JATTN_INLINE void over_key_tiles(Tile* tiles, Index count, Mine mine, Visit visit) {
    key_tiles_.seek(head_);
    for (Index j = 0, end = key_tiles_.count(); j < end;) {
      Index needed = end;
      for (Index i = 0; i < count; ++i) needed = std::min(needed, plan_.skip_empty(tiles[i], j));
      if (needed == j && mine(j)) key_tiles_.describe(keys_, j), largest_key_.reset(), visit();
      j = std::max(needed, j + 1);
    }
  }

  // Cuts this tile of scores into pieces. False if there is nothing to compute.
  JATTN_INLINE bool enter(const QueryTile& tile) {
    return enter(tile, [] { return false; });
  }

  // `negligible` says whether a NegligibleBias tile may be skipped.
  template <class Negligible>
  JATTN_INLINE bool enter(const QueryTile& tile, Negligible negligible) {
    const Cover cover = plan_.cover(tile, keys_.number);
    if (cover == Empty || (cover == NegligibleBias && negligible())) return false;
    machine_.enter(tile, keys_);
    const bool needed =
        pieces_.cut(machine_, tile, keys_, cover) && !(pieces_.faint && negligible());
    ++entered_, computed_ += needed;
    return needed;
  }

  // Are the weights of a NegligibleBias tile exactly 0, with no NaN among its keys and values to
  // spread?
  __attribute__((noinline)) bool underflows(const QueryTile& tile, QueryRows& q,
                                            const float* peaks) {
    if (plan_.narrow || call_.has(KScale)) return false;  // reading the keys is most of the work
    if (!largest_key_) {
      largest_key_ = v_.largest(head_, keys_) < 0x1p60f ? k_.largest(head_, keys_) : INFINITY;
    }
    const float highest = kFaintBias + 2 * call_.d * q.largest(tile) * *largest_key_;
    return std::all_of(peaks, peaks + tile.rows, [&](float peak) { return highest + 110 < peak; });
  }

  // Also asks for the key tile that lies `step` further on.
  void read_keys(Index step) {
    if (keys_.number + step < key_tiles_.count()) {
      key_tiles_.describe(next_keys_, keys_.number + step);
      ahead_.want_keys(stream(head_, K, next_keys_), stream(head_, V, next_keys_));
    }
    k_.read(head_, keys_, ahead_), v_.read(head_, keys_, ahead_);
  }

  // Asks for a key tile of the next task's head, if it is known where that lies.
  void want_next_keys(Name name, Index number) {
    if (call_.has(Pages) && call_.has(List)) return;
    KeyTile tile;
    tile.rows.first = number * kTileKeys;
    tile.count = std::min<Index>(kTileKeys, call_.k_len - tile.rows.first);
    if (const int32_t* list = next_head_.get<int32_t>(List)) {  // its first keys, repeats and all
      if (call_.list_block == 1) {
        const Index rows = std::min<Index>(kTileKeys, call_.list_length);
        return ahead_.want_later(
            {next_head_.get(name), rows, call_[name].key, row_bytes(name), list});
      }
      tile.rows.first = std::clamp<Index>(*list * call_.list_block, 0, call_.k_len - 1);
      tile.count = std::min<Index>(kTileKeys, call_.list_block);
    }
    if (const int32_t* pages = next_head_.get<int32_t>(Pages)) {  // as far as its first page goes
      const Index size = call_.page_size, offset = tile.rows.first % size;
      tile.rows.first = pages[tile.rows.first / size] * size + offset;
      tile.count = std::min<Index>(tile.count, size - offset);
    }
    ahead_.want_later(stream(next_head_, name, tile));
  }

  // One tile's rows of an array like K.
  Stream stream(const Head& head, Name name, const KeyTile& tile) const {
    constexpr Index kRun = 512;  // of bytes, where rows follow each other without a gap
    const Index stride = call_[name].key, rows = tile.count, bytes = row_bytes(name);
    if (!tile.rows.consecutive) return {head.get(name), rows, stride, bytes, tile.rows.each};
    const char* start = head.get(name) + tile.rows.first * stride;
    if (stride == bytes) return {start, ceil_div(rows * stride, kRun), kRun, kRun};
    return {start, rows, stride, bytes};
  }

  // Asks for some tiles' rows of an array like q; of their first head, if several share a tile.
  void want_queries(const Head& head, Name name, Index begin, Index end) {
    const Operand& x = call_[name];
    for (Index index = begin; index < begin + plan_.tiles_from(head, begin, end - begin); ++index) {
      const auto [member, position] = plan_.corner(index);
      const char* start = head.get(name) + member * x.group + position * x.query;
      const Index rows = std::min<Index>(kTileRows, head.q_len - position);
      ahead_.want_later({start, rows, x.query, row_bytes(name)});
    }
  }

  Index row_bytes(Name name) const {
    return (name == V || name == Out || name == DV ? call_.dv : call_.d) *
           size_of(call_[name].type);
  }

  // The scaled products, before any modifier or mask.
  void multiply_scores(const QueryTile& tile, const QueryRows& q, const Piece& piece) {
    multiply_rows(scores_, k_, q, tile, piece);
  }

  // The dot product of each row of K or V with each query's row.
  void multiply_rows(Matrix products, const KeyRows& keys, const QueryRows& queries,
                     const QueryTile& tile, const Piece& piece) {
    const Matrix to = piece.of(products);
    const Stored from = keys.rows().from(piece.key);
    if (!plan_.narrow) {
      const Matrix columns = queries.columns.from(0, piece.lane);
      return multiply(ahead_, {to, plain(from), columns, piece.keys, piece.lanes, queries.width});
    }
    multiply_narrow<Dots>(ahead_, {to, from, queries.rows, piece.keys, queries.width}, tile.rows);
    if (const float* scales = keys.unapplied_scales) {
      for (int j = 0; j < piece.keys; ++j) store(to[j], load(to[j]) * scales[piece.key + j]);
    }
  }

  // Adds weights^T rows to each query's sum. Its earlier terms are first multiplied by `keep`.
  JATTN_INLINE void add_weighted(const QuerySums& sums, Matrix weights, FiniteRows& rows,
                                 const CleanRows& clean, const QueryTile& tile, const Piece& piece,
                                 const float* keep = nullptr) {
    const Stored from = clean.rows.from(piece.key);
    if (plan_.narrow) {
      for (int i = 0; keep && i < tile.rows; ++i) {
        if (keep[i] != 1) write_row(sums[i], sums[i], sums.width, keep[i], false);
      }
      multiply_narrow<Mix>(ahead_, {piece.of(weights), from, sums, piece.keys, sums.width},
                           tile.rows);
    } else {
      multiply(ahead_, {sums.from(0, piece.lane), transposed(from), piece.of(weights), sums.width,
                        piece.lanes, piece.keys, true, keep ? keep + piece.lane : nullptr});
    }
    if (!clean.zeroed) return;
    pieces_.each_allowed(piece, clean.zeroed, row_bits(0, tile.rows), [&](int key, int lane) {
      sums.add(lane, weights[key][lane], rows.original(key));
    });
  }

  Strip products(Place place) const { return strip_of(scores_.from(place.key, place.lane)); }

  // Writes what the softmax sees of one strip: modified scores, and kMasked where masked.
  void modify_and_mask(Matrix to, Place place) {
    const Strip scores =
        program_.has(Modify) ? machine_.run(Modify, place, products(place)) : products(place);
    to = to.from(place.key, place.lane);
    if (pieces_.partial) {
      const Strip may = pieces_.allowed(place);
      for (int j = 0; j < place.keys; ++j) {
        store(to[j], may.at<Ints>(j) < 0 ? scores.at(j) : splat(kMasked));
      }
    } else if (scores.data != to.data) {
      for (int j = 0; j < place.keys; ++j) store(to[j], scores.at(j));
    }
  }

  // Adds to the counts of tiles that the plan let in, and of those that the mask then left.
  void report_visits() {
    if (!call_.has(Visits)) return;
    int32_t* counts = reinterpret_cast<int32_t*>(call_[Visits].data);
    __atomic_fetch_add(counts, std::exchange(entered_, 0), __ATOMIC_RELAXED);
    __atomic_fetch_add(counts + 1, std::exchange(computed_, 0), __ATOMIC_RELAXED);
  }

  const Plan& plan_;
  const Call& call_;
  const Program& program_;
  const Index parts_;
  Head head_, next_head_;
  Prefetcher ahead_;
  KeyTiles key_tiles_;
  KeyTile keys_, next_keys_;
  Machine machine_;
  Pieces pieces_;
  Scratch scores_;
  KeyRows k_, v_;
  std::optional<float> largest_key_;  // of keys_, once it is needed
  Index entered_ = 0, computed_ = 0;
};

inline void zero(const Operand& x) { std::fill_n(x.data, x.bytes, 0); }
