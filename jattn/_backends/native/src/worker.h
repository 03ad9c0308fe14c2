// What both passes do with a tile. They share this code, so they see the very same scores.
//
// A tile is [keys, queries], with the queries along the lanes: softmax then needs no sum across
// a vector, and K and V are read where they lie.

// One tile of K or V: in float32, unless only narrow products will read it.
class KeyRows {
 public:
  KeyRows(const Plan& plan, Name name, Index width, bool only_narrow)
      : plan_(plan),
        x_(plan.call[name]),
        name_(name),
        width_(width),
        // Rows that lie far apart would crowd a few sets of the cache.
        in_place_(plan.narrow ? width >= kLanes && (only_narrow || x_.type == Type::Float32)
                              : x_.type == Type::Float32 && x_.key <= 4 * width),
        copy_(in_place_ ? 0 : kTileKeys, width),
        cleaned_(plan.call.program.has(Mask) ? kTileKeys : 0, width) {}

  __attribute__((noinline)) void read(const Head& head, Index key_tile, Prefetcher& ahead) {
    const Stored from{head.get(name_) + key_tile * kTileKeys * x_.key, x_.key, x_.type};
    rows_ = in_place_ ? from : stored(copy_);
    if (in_place_) return;
    const Matrix to = copy_;
    for (Index j = 0, count = plan_.keys_in(key_tile), width = width_; j < count; ++j) {
      if (plan_.narrow) ahead.keep_up(width * size_of(from.type));
      read_row(to[j], from.from(j).data, from.type, width);
    }
  }

  Stored rows() const { return rows_; }

  // With zeros for the keys that nothing reads, since a weight of 0 would not cancel a NaN there.
  Stored without_unread(const Pieces& pieces) {
    if (x_.type == Type::Int8 || !pieces.has_gaps()) return rows_;
    for (Index j = 0; j < kTileKeys; ++j) {
      if (pieces.read >> j & 1) read_row(cleaned_[j], rows_.from(j).data, rows_.type, width_);
      else clear(cleaned_.from(j), 1);
    }
    return stored(cleaned_);
  }

 private:
  static Stored stored(Matrix m) {
    return {reinterpret_cast<const char*>(m.data), 4 * m.pitch, Type::Float32};
  }

  const Plan& plan_;
  const Operand& x_;
  const Name name_;
  const Index width_;
  const bool in_place_;
  Scratch copy_, cleaned_;
  Stored rows_{};
};

// Rows in float32 as the left factor of a product.
inline Left plain(Stored rows) {
  return {reinterpret_cast<const float*>(rows.data), rows.stride / 4, 1};
}
inline Left transposed(Stored rows) { return {plain(rows).data, 1, rows.stride / 4}; }

// A tile's rows of an array like q, kept both ways round.
struct QueryRows {
  QueryRows(Index lanes, Index width)
      : rows(lanes, width), columns(whole_vectors(width), lanes), width(width) {}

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
    transpose(columns, rows, tile.lanes, width);
  }

  Scratch rows, columns;
  Index width;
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
        machine_(plan, head_),
        pieces_(plan),
        scores_(kPaddedKeys, plan.lanes),
        k_(plan, K, call_.d, only_narrow),
        v_(plan, V, call_.dv, only_narrow) {
    if (plan.narrow) clear(scores_, kPaddedKeys);  // the spare lanes, which no product writes
  }

  // Makes this the current tile, and cuts it into pieces. False if there is nothing to compute.
  JATTN_INLINE bool enter(const QueryTile& tile, Index key_tile) {
    const Cover cover = plan_.cover(tile, key_tile);
    if (cover == Empty) return false;
    machine_.enter(tile, key_tile);
    const bool needed = pieces_.cut(machine_, tile, key_tile, cover);
    ++entered_, computed_ += needed;
    return needed;
  }

  void read_keys(Index key_tile, Index next) {
    if (next < plan_.key_tiles) ahead_.want_keys(keys(head_, K, next), keys(head_, V, next));
    k_.read(head_, key_tile, ahead_), v_.read(head_, key_tile, ahead_);
  }

  // One tile's rows of an array like K.
  Stream keys(const Head& head, Name name, Index key_tile) const {
    constexpr Index kRun = 512;  // of bytes, where rows follow each other without a gap
    const Index stride = call_[name].key, rows = plan_.keys_in(key_tile);
    const char* start = head.get(name) + key_tile * kTileKeys * stride;
    if (stride == row_bytes(name)) return {start, ceil_div(rows * stride, kRun), kRun, kRun};
    return {start, rows, stride, row_bytes(name)};
  }

  // Asks for some tiles' rows of an array like q; of their first head, if several share a tile.
  void want_queries(const Head& head, Name name, Index begin, Index end) {
    const Operand& x = call_[name];
    for (Index index = begin; index < std::min(end, plan_.query_tiles); ++index) {
      const auto [member, position] = plan_.corner(index);
      const char* start = head.get(name) + member * x.group + position * x.query;
      const Index rows = std::min<Index>(kTileRows, call_.q_len - position);
      ahead_.want_later({start, rows, x.query, row_bytes(name)});
    }
  }

  Index row_bytes(Name name) const {
    return (name == V || name == Out || name == DV ? call_.dv : call_.d) *
           size_of(call_[name].type);
  }

  // The scaled products, before any modifier or mask.
  void multiply_scores(const QueryTile& tile, const QueryRows& q, const Piece& piece) {
    const Matrix to = piece.of(scores_);
    const Stored k = k_.rows().from(piece.key);
    if (plan_.narrow)
      return multiply_narrow<Dots>(ahead_, {to, k, q.rows, piece.keys, call_.d}, tile.rows);
    multiply(ahead_,
             {to, plain(k), q.columns.from(0, piece.lane), piece.keys, piece.lanes, call_.d});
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

  // Adds to the counts of tiles that the table let in, and of those that the mask then left.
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
  Machine machine_;
  Pieces pieces_;
  Scratch scores_;
  KeyRows k_, v_;
  Index entered_ = 0, computed_ = 0;
};

inline void zero(const Operand& x) { std::fill_n(x.data, x.bytes, 0); }
