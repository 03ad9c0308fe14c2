// The scores of one tile. Both passes use this code, so they see the very same numbers.
//
// A tile is [keys, queries], with the queries along the lanes: softmax then needs no sum across
// a vector, and K and V are read where they lie.

// One tile of K or V in float32.
class KeyRows {
 public:
  KeyRows(const Plan& plan, Name name, Index width)
      : plan_(plan),
        name_(name),
        width_(width),
        in_place_(plan.call[name].type == Type::Float32 && !(plan.narrow && width % kLanes)),
        copy_(in_place_ ? 0 : kTileKeys, width),
        cleaned_(kTileKeys, width) {}

  void read(const Head& head, Index key_tile) {
    const Operand& x = plan_.call[name_];
    begin_ = key_tile * kTileKeys;
    char* from = head.get(name_) + begin_ * x.row;
    rows_ = in_place_ ? Matrix{reinterpret_cast<float*>(from), width_} : copy_;
    if (in_place_) return;
    const Index count = std::min<Index>(kTileKeys, plan_.call.k_len - begin_);
    for (Index j = 0; j < count; ++j) read_row(copy_[j], from + j * x.row, x.type, width_);
  }

  void prefetch(Prefetcher& ahead, int stream, const Head& head, Index key_tile) const {
    const Index begin = key_tile * kTileKeys, row = plan_.call[name_].row;
    const Index count = std::min<Index>(kTileKeys, plan_.call.k_len - begin);
    if (count > 0) ahead.want(stream, head.get(name_) + begin * row, count * row);
  }

  Matrix operator[](Keys keys) const { return rows_.from(keys.begin - begin_); }

  // With zeros for the `unread` keys, since a weight of 0 would not cancel a NaN there.
  Matrix without(Keys keys, const bool* unread) {
    if (!unread) return (*this)[keys];
    for (Index j = 0; j < keys.count(); ++j) {
      const char* from = reinterpret_cast<const char*>((*this)[keys][j]);
      if (unread[j]) clear(cleaned_.from(j), 1);
      else read_row<Type::Float32>(cleaned_[j], from, width_, 1);
    }
    return cleaned_;
  }

 private:
  const Plan& plan_;
  const Name name_;
  const Index width_;
  const bool in_place_;
  Scratch copy_, cleaned_;
  Matrix rows_{};
  Index begin_ = 0;
};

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

class Scores : public Scratch {
 public:
  explicit Scores(const Plan& plan)
      : Scratch(kTileKeys, lanes(plan)),
        slope(plan.call.has(Cap) ? kTileKeys : 0, lanes(plan)),
        plan_(plan),
        call_(plan.call),
        arrays_(call_.has(Allowed) || call_.has(Bias)),
        bias_rows_(arrays_ ? lanes(plan) : 0, kTileKeys),
        bias_(arrays_ ? kTileKeys : 0, lanes(plan)) {
    if (plan.narrow) clear(*this, kTileKeys);  // the spare lanes, which no product writes
  }

  static Index lanes(const Plan& plan) {
    return std::min<Index>(kTileRows, whole_vectors(plan.rows));
  }

  // Fills this matrix, with kMasked where a key may not be read. False if none may.
  __attribute__((noinline)) bool compute(const Head& head, const QueryTile& tile,
                                         const QueryRows& q, Matrix k, Keys keys,
                                         Prefetcher& ahead) {
    if (plan_.narrow) multiply_narrow(ahead, *this, k, q.rows, keys.count(), tile.rows, call_.d);
    else multiply(ahead, {*this, plain(k), q.columns, keys.count(), tile.lanes, call_.d});
    if (call_.has(Cap)) cap(tile, keys.count());
    unread_count_ = 0;
    if (!keys.partial) return true;
    if (arrays_) gather_bias(head, tile, keys);
    mask(head, tile, keys);
    return unread_count_ < keys.count();
  }

  // Which keys no query of the tile reads; null if there are none.
  const bool* unread() const { return unread_count_ ? unread_ : nullptr; }

  Scratch slope;  // the soft cap's derivative

 private:
  void cap(const QueryTile& tile, Index count) {
    const Matrix scores = *this, slopes = slope;
    for (int i = 0; i < tile.lanes; i += kLanes) {
      const Vec limit = load(tile.cap + i), inverse = 1 / limit;
      for (Index j = 0; j < count; ++j) {
        const Vec t = tanh(load(scores[j] + i) * inverse);
        store(scores[j] + i, limit * t);
        store(slopes[j] + i, 1 - t * t);
      }
    }
  }

  // Joins `bias` and `allowed` into one bias, laid out like the scores.
  void gather_bias(const Head& head, const QueryTile& tile, Keys keys) {
    const Operand &bias = call_[Bias], &allowed = call_[Allowed];
    const auto biases = plan_.rows_of(head, Bias, tile),
               alloweds = plan_.rows_of(head, Allowed, tile);
    const Index count = keys.count(), padded = whole_vectors(count);
    for (int i = 0; i < tile.rows; ++i) {
      float* __restrict to = bias_rows_[i];
      if (bias.column) {
        const char* from = biases[i] + keys.begin * sizeof(float);
        read_row<Type::Float32>(to, from, count, 1);
        // The processor cannot follow this many rows at once.
        for (int at = 0; at < 4 * kTileKeys; at += 64) prefetch(from + 4 * count, at);
      } else {
        std::fill_n(to, padded, bias.data ? load<float>(biases[i]) : 0);
      }
      if (allowed.column) {
        const char* may = alloweds[i] + keys.begin;
        for (Index j = 0; j < count; ++j) to[j] = may[j] ? to[j] : kMasked;
      } else if (allowed.data && !*alloweds[i]) {
        std::fill_n(to, padded, kMasked);
      }
    }
    for (int i = tile.rows; i < tile.lanes; ++i) std::fill_n(bias_rows_[i], padded, kMasked);
    transpose(bias_, bias_rows_, tile.lanes, count);
  }

  void mask(const Head& head, const QueryTile& tile, Keys keys) {
    const int32_t *positions = head.get<int32_t>(KeyPosition), *ids = head.get<int32_t>(KSegment);
    const Matrix scores = *this, bias = bias_;
    const Vec masked = splat(kMasked);
    const int lanes = tile.lanes;
    for (Index j = 0; j < keys.count(); ++j) {
      const int32_t position = positions ? positions[keys.begin + j] : 0;
      const int32_t id = ids ? ids[keys.begin + j] : 0;
      Vec best = masked;
      for (int i = 0; i < lanes; i += kLanes) {
        Vec add = bias.data ? load(bias[j] + i) : Vec{};
        if (positions) add = load<Ints>(tile.first + i) > position ? masked : add;
        if (positions) add = load<Ints>(tile.last + i) < position ? masked : add;
        if (ids) add = load<Ints>(tile.segment + i) == id ? add : masked;
        store(scores[j] + i, add == masked ? masked : load(scores[j] + i) + add);
        best = add == masked ? best : Vec{};
      }
      unread_count_ += unread_[j] = !any(best != masked);
    }
  }

  const Plan& plan_;
  const Call& call_;
  const bool arrays_;
  Scratch bias_rows_, bias_;
  bool unread_[kTileKeys];
  Index unread_count_ = 0;
};

// What one thread keeps from task to task, in either pass.
class Worker {
 protected:
  Worker(const Plan& plan, Index parts)
      : plan_(plan),
        call_(plan.call),
        parts_(parts),
        scores_(plan),
        k_(plan, K, call_.d),
        v_(plan, V, call_.dv) {}

  void read_keys(Index key_tile, Index next) {
    k_.read(head_, key_tile), v_.read(head_, key_tile);
    k_.prefetch(ahead_, 0, head_, next), v_.prefetch(ahead_, 1, head_, next);
  }

  const Plan& plan_;
  const Call& call_;
  const Index parts_;
  Head head_;
  Prefetcher ahead_;
  Scores scores_;
  KeyRows k_, v_;
};
