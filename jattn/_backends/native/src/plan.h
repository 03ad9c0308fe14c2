// How a call is cut into tiles and shared between threads, and what the tile table says of each.

constexpr int kTileRows = 64, kTileKeys = 64;  // as in kernel.py's tile

enum Cover : int8_t { Empty, Partial, Full };  // as in the engine's table.py

// Up to kTileRows queries of one key/value head, one a lane. Spare lanes repeat the last query,
// so they read no key that it does not.
struct QueryTile {
  Index table_row;  // the offset of its row of the tile table
  int rows, lanes;
  int32_t position[kTileRows], member[kTileRows];
};

// Where an operand keeps the row of each query of a tile.
template <class T>
struct TileRows {
  char* start;
  Index group, query;
  const QueryTile& tile;

  T* operator[](int i) const {
    return reinterpret_cast<T*>(start + tile.member[i] * group + tile.position[i] * query);
  }

  void gather(T* to) const {
    for (int i = 0, lanes = tile.lanes; i < lanes; ++i) to[i] = *(*this)[i];
  }
};

class Plan {
 public:
  explicit Plan(const Call& call)
      : call(call),
        member_tiles(ceil_div(call.group, call.members)),
        query_tiles(member_tiles * ceil_div(call.q_len, kTileRows)),
        key_tiles(ceil_div(call.k_len, kTileKeys)),
        rows(call.members * std::min<Index>(call.q_len, kTileRows)),
        lanes(whole_vectors(rows)),
        narrow(rows <= kNarrow),
        in_cache(call[Q].bytes + call[K].bytes + call[V].bytes < 2 << 20),
        threads(useful_threads()),
        table_(call[Table].data, call[Table].data + call[Table].bytes) {}

  const Call& call;
  const Index member_tiles, query_tiles, key_tiles;
  const Index rows, lanes;  // of the largest tile
  const bool narrow;        // few rows, as in decoding
  const bool in_cache;      // so small that prefetching for the next task costs more than it saves
  const Index threads;

  // How many query tiles to take through the keys together: as many as stay in the second-level
  // cache, while every thread still gets several tasks.
  Index block_tiles(Index floats_per_row) const {
    Index tiles = std::clamp<Index>(1024 / floats_per_row, 1, 8);
    while (tiles > 1 && call.kv_heads * ceil_div(query_tiles, tiles) < 8 * threads) tiles /= 2;
    return std::min(tiles, query_tiles);
  }

  // Into how many parts to cut each of `tasks` tasks so that the threads get equal shares.
  Index parts(Index tasks, Index limit) const {
    if (tasks >= 4 * threads) return 1;
    return std::max<Index>(1, std::min(threads / std::gcd(tasks, threads), limit));
  }

  int keys_in(Index key_tile) const {
    return std::min<Index>(kTileKeys, call.k_len - key_tile * kTileKeys);
  }

  template <class T = char>
  TileRows<T> rows_of(const Head& head, Index name, const QueryTile& tile) const {
    return {head.get(name), call[name].group, call[name].query, tile};
  }

  // Whether an operand may differ between the queries of one tile.
  bool varies_by_lane(const Operand& x) const { return x.query || (x.group && call.members > 1); }

  // The first member of the group, and the first query, of a tile.
  std::pair<Index, Index> corner(Index index) const {
    return {index % member_tiles * call.members, index / member_tiles * kTileRows};
  }

  void describe(QueryTile& tile, const Head& head, Index index) const {
    const auto [member, position] = corner(index);
    const int members = std::min(call.members, call.group - member);
    const int positions = std::min<Index>(kTileRows, call.q_len - position);
    int i = 0;
    for (int m = 0; m < members; ++m) {
      for (int p = 0; p < positions; ++p, ++i) {
        tile.member[i] = member + m, tile.position[i] = position + p;
      }
    }
    tile.rows = i, tile.lanes = whole_vectors(i);
    std::fill(tile.member + i, tile.member + tile.lanes, tile.member[i - 1]);
    std::fill(tile.position + i, tile.position + tile.lanes, tile.position[i - 1]);
    const Operand& table = call[Table];
    tile.table_row = (head.get(Table) - table.data) + member / call.members * table.group +
                     position / kTileRows * table.query;
  }

  JATTN_INLINE Cover cover(const QueryTile& tile, Index key_tile) const {
    if (table_.empty()) return Full;
    return Cover(__atomic_load_n(&table_[tile.table_row + key_tile], __ATOMIC_RELAXED));
  }

  // Heads usually share a mask, so the first to find a partial tile empty or full tells the others.
  void note(const QueryTile& tile, Index key_tile, Cover found) const {
    __atomic_store_n(&table_[tile.table_row + key_tile], found, __ATOMIC_RELAXED);
  }

 private:
  Index useful_threads() const {
    // In multiply-adds: with less than this each, waking a thread costs more than it saves.
    constexpr double kShare = 1 << 20;
    const double queries = double(call.kv_heads) * query_tiles * lanes;
    const double work = queries * (call.k_len + 32) * (call.d + call.dv + 16);
    return std::clamp<double>(work / kShare, 1, call.pool.threads);
  }

  mutable std::vector<int8_t> table_;
};
