// How a call is cut into tiles, and which keys a tile of queries can skip.

constexpr int kTileRows = 64, kTileKeys = 64;  // kernel.py's TILE

struct Span {
  int32_t low = INT32_MAX, high = INT32_MIN;
  void include(int32_t from, int32_t to) { low = std::min(low, from), high = std::max(high, to); }
  bool meets(Span other) const { return low <= other.high && other.low <= high; }
  bool holds(Span other) const { return low <= other.low && other.high <= high; }
};

// Up to kTileRows queries that read the same keys.
struct QueryTile {
  Index index;
  int rows, lanes;
  int32_t position[kTileRows], member[kTileRows];
  int32_t first[kTileRows], last[kTileRows], segment[kTileRows];
  float cap[kTileRows];
  Span some_read, all_read;  // key positions
  Span segments;
};

// Where an operand keeps the row of each query of a tile.
template <class T>
struct TileRows {
  char* start;
  Index group, row;
  const QueryTile& tile;

  T* operator[](int i) const {
    return reinterpret_cast<T*>(start + tile.member[i] * group + tile.position[i] * row);
  }

  // One value a lane. Spare lanes repeat the last query, so they read no key that it does not.
  void gather(T* to) const {
    const int rows = tile.rows;
    for (int i = 0; i < rows; ++i) to[i] = *(*this)[i];
    std::fill(to + rows, to + tile.lanes, to[rows - 1]);
  }
};

// The keys [begin, end) of one tile that queries may read; `partial` if a mask must say which.
struct Keys {
  Index begin = 0, end = 0;
  bool partial = false;
  Index count() const { return end - begin; }
};

class Plan {
 public:
  explicit Plan(const Call& call)
      : call(call),
        fold(call[KeyPosition].group || call[KSegment].group ? 1 : call.group),
        rows(fold * call.q_len),
        query_tiles(ceil_div(rows, kTileRows)),
        key_tiles(ceil_div(call.k_len, kTileKeys)),
        narrow(rows <= kLanes / 2),
        threads(useful_threads()),
        positions_(spans(KeyPosition)),
        segments_(spans(KSegment)),
        known_allowed_(memo_size(Allowed)),
        known_bias_(memo_size(Bias)) {}

  const Call& call;
  // The heads of a group share tiles, so each key is read once for all: row r is position
  // r / fold of member r % fold. Only key masks that differ within the group prevent it.
  const Index fold, rows, query_tiles, key_tiles;
  const bool narrow;  // too few rows to fill a vector, as in decoding
  const Index threads;

  // How many query tiles to take through the keys together: as many as stay in the second-level
  // cache, while `heads` heads still give every thread several tasks.
  Index block_tiles(Index heads, Index floats_per_row) const {
    Index tiles = std::clamp<Index>(1024 / floats_per_row, 1, 8);
    while (tiles > 1 && heads * ceil_div(query_tiles, tiles) < 8 * threads) tiles /= 2;
    return std::min(tiles, query_tiles);
  }

  // Into how many parts to cut each of `tasks` tasks so that the threads get equal shares.
  Index parts(Index tasks, Index limit) const {
    if (tasks >= 4 * threads) return 1;
    return std::max<Index>(1, std::min(threads / std::gcd(tasks, threads), limit));
  }

  template <class T = char>
  TileRows<T> rows_of(const Head& head, Name name, const QueryTile& tile) const {
    return {head.get(name), call[name].group, call[name].row, tile};
  }

  void describe(QueryTile& tile, const Head& head, Index index) const {
    const int count = tile.rows = std::min<Index>(kTileRows, rows - index * kTileRows);
    tile.index = index, tile.lanes = whole_vectors(count);
    Index position = index * kTileRows / fold, member = index * kTileRows % fold;
    for (int i = 0; i < count; ++i) {
      tile.position[i] = position, tile.member[i] = member;
      if (++member == fold) member = 0, ++position;
    }
    Span some, all{INT32_MIN, INT32_MAX}, segments;
    if (call.has(First)) {
      rows_of<int32_t>(head, First, tile).gather(tile.first);
      rows_of<int32_t>(head, Last, tile).gather(tile.last);
      for (int i = 0; i < count; ++i) {
        if (tile.first[i] <= tile.last[i]) some.include(tile.first[i], tile.last[i]);
        all = {std::max(all.low, tile.first[i]), std::min(all.high, tile.last[i])};
      }
    }
    if (call.has(QSegment)) {
      rows_of<int32_t>(head, QSegment, tile).gather(tile.segment);
      for (int i = 0; i < count; ++i) segments.include(tile.segment[i], tile.segment[i]);
    }
    if (call.has(Cap)) rows_of<float>(head, Cap, tile).gather(tile.cap);
    tile.some_read = some, tile.all_read = all, tile.segments = segments;
  }

  // One head's spans of key positions and of segment ids, one for each key tile, or null.
  struct KeySpans {
    const Span *positions, *segments;
  };
  KeySpans key_spans(const Head& head) const {
    return {spans_of(head, KeyPosition, positions_), spans_of(head, KSegment, segments_)};
  }

  JATTN_INLINE Keys readable(const Head& head, KeySpans spans, const QueryTile& tile,
                             Index j) const {
    if (spans.positions && !tile.some_read.meets(spans.positions[j])) return {};
    if (spans.segments && !tile.segments.meets(spans.segments[j])) return {};
    return look_closer(head, spans, tile, j);
  }

 private:
  enum Cover : uint8_t { Unknown, Empty, Partial, Full };
  using Memo = std::vector<std::atomic<Cover>>;

  Index useful_threads() const {
    // In multiply-adds: with less than this each, waking a thread costs more than it saves.
    constexpr double kShare = 1 << 20;
    const double heads = call.kv_heads * (call.group / fold);
    const double work = heads * whole_vectors(rows) * (call.k_len + 32) * (call.d + call.dv + 16);
    return std::clamp<double>(work / kShare, 1, call.pool.threads);
  }

  std::vector<Span> spans(Name name) const {
    std::vector<Span> all(call[name].bytes / sizeof(int32_t) / call.k_len * key_tiles);
    const int32_t* values = reinterpret_cast<const int32_t*>(call[name].data);
    for (Span* next = all.data(); next != all.data() + all.size(); values += call.k_len) {
      for (Index begin = 0; begin < call.k_len; begin += kTileKeys) {
        const Index end = std::min(begin + kTileKeys, call.k_len);
        Span span;
        for (Index key = begin; key < end; ++key) span.include(values[key], values[key]);
        *next++ = span;
      }
    }
    return all;
  }

  const Span* spans_of(const Head& head, Name name, const std::vector<Span>& all) const {
    if (all.empty()) return nullptr;
    return &all[(head.get(name) - call[name].data) / (sizeof(int32_t) * call.k_len) * key_tiles];
  }

  Keys look_closer(const Head& head, KeySpans spans, const QueryTile& tile, Index j) const {
    Keys keys{j * kTileKeys, std::min((j + 1) * kTileKeys, call.k_len)};
    if (call.has(Allowed)) {
      const Cover allowed = cover(Allowed, known_allowed_, head, tile, keys);
      if (allowed == Empty) return {};
      keys.partial = allowed == Partial;
    }
    if (call.has(Bias)) {
      if (cover(Bias, known_bias_, head, tile, keys) == Empty) return {};
      keys.partial = true;
    }
    if (spans.positions && !tile.all_read.holds(spans.positions[j])) {
      trim(keys, head.get<int32_t>(KeyPosition), tile.some_read);
    }
    if (spans.segments &&
        !(tile.segments.low == tile.segments.high && tile.segments.holds(spans.segments[j]))) {
      trim(keys, head.get<int32_t>(KSegment), tile.segments);
    }
    return keys;
  }

  static void trim(Keys& keys, const int32_t* values, Span wanted) {
    keys.partial = true;
    while (keys.count() && !wanted.holds({values[keys.begin], values[keys.begin]})) ++keys.begin;
    while (keys.count() && !wanted.holds({values[keys.end - 1], values[keys.end - 1]})) --keys.end;
  }

  // Heads usually share a [T, S] array, so the first to scan a tile notes what it found.
  Index matrix_bytes(Name name) const { return call[name].row * call.q_len; }
  Index memo_size(Name name) const {
    if (!call[name].row || !call[name].column) return 0;
    return call[name].bytes / matrix_bytes(name) * query_tiles * key_tiles;
  }

  Cover cover(Name name, Memo& memo, const Head& head, const QueryTile& tile, Keys keys) const {
    if (memo.empty()) return scan(name, head, tile, keys);
    const Index matrix = (head.get(name) - call[name].data) / matrix_bytes(name);
    auto& known = memo[(matrix * query_tiles + tile.index) * key_tiles + keys.begin / kTileKeys];
    Cover found = known.load(std::memory_order_relaxed);
    if (found == Unknown)
      known.store(found = scan(name, head, tile, keys), std::memory_order_relaxed);
    return found;
  }

  Cover scan(Name name, const Head& head, const QueryTile& tile, Keys keys) const {
    const Operand& x = call[name];
    const Index count = x.column ? keys.count() : 1;
    const int distinct_rows = x.row || x.group ? tile.rows : 1;
    uint8_t some = 0, all = 1;
    for (int i = 0; i < distinct_rows; ++i) {
      const char* values = rows_of(head, name, tile)[i] + keys.begin * x.column;
      if (name == Bias) {
        const float* bias = reinterpret_cast<const float*>(values);
        for (Index n = 0; n < count; ++n) some |= bias[n] != kMasked;
        all = 0;
      } else {
        for (Index n = 0; n < count; ++n) some |= values[n], all &= values[n];
      }
      if (some && !all) return Partial;
    }
    return some ? Full : Empty;
  }

  const std::vector<Span> positions_, segments_;
  mutable Memo known_allowed_, known_bias_;
};
