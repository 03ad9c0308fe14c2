// Runs the call's program on a tile. Each instruction acts on a whole strip, one vector of queries
// by up to kTileKeys keys, so deciding what to do next costs little beside doing it.

// One vector for each key. The step is 0 where all keys have the same.
struct Strip {
  const float* data = nullptr;
  Index step = 0;
  template <class T = Vec>
  JATTN_INLINE T at(Index key) const {
    return load<T>(data + key * step);
  }
};
inline Strip strip_of(Matrix m) { return {m.data, m.pitch}; }

// Where a strip lies in its tile.
struct Place {
  int lane, key, keys;
};

class Machine {
 public:
  Machine(const Plan& plan, const Head& head)
      : plan_(plan),
        call_(plan.call),
        head_(head),
        registers_(call_.program.registers, kTileKeys * kLanes),
        constants_(call_.program.length, kLanes),
        values_(call_.program.length),
        arrays_(call_.first_gradient - kNames) {
    for (Index i = 0; i < call_.program.length; ++i) {
      store(constants_[i], splat_bits(call_.program.code[i].c));
    }
  }

  void enter(const QueryTile& tile, const KeyTile& keys) {
    tile_ = &tile, keys_ = &keys;
    for (Loaded& each : arrays_) each.fresh = false;
    indices_.fresh = false;
  }

  // The result stays valid until the stage runs again, but Mask's only until any stage does.
  __attribute__((noinline)) Strip run(Stage stage, Place place, Strip score = {},
                                      Strip d_score = {}) {
    const Routine routine = call_.program.stages[stage];
    for (int i = routine.begin; i < routine.end; ++i) {
      const Instruction& next = call_.program.code[i];
      Strip& value = values_[i];
      switch (next.operation) {
        case Operation::score: value = score; break;
        case Operation::d_score: value = d_score; break;
        case Operation::key: value = indices(place); break;
        case Operation::constant: value = {constants_[i], 0}; break;
        case Operation::load: value = entries(next.c, place); break;
        case Operation::load_by_distance: value = load_by_distance(next, place); break;
        case Operation::gather: value = gather(next, place.keys); break;
        case Operation::accumulate: accumulate(next, place); break;
        case Operation::accumulate_by_distance: accumulate_by_distance(next, place); break;
        case Operation::scatter: scatter(next, place.keys); break;
        default: value = compute(next, place.keys);
      }
    }
    return values_[routine.result];
  }

 private:
  JATTN_INLINE Strip compute(const Instruction& next, Index keys) {
    const Strip x = values_[next.a], y = values_[next.b], z = values_[next.c];
    float* const to = registers_[next.to];
#define JATTN_CASE(name, T, result)                                            \
  case Operation::name:                                                        \
    JATTN_PRAGMA(GCC unroll 2)                                                 \
    for (Index j = 0; j < keys; ++j) {                                         \
      [[maybe_unused]] const T a = x.at<T>(j), b = y.at<T>(j), c = z.at<T>(j); \
      store(to + j * kLanes, (Vec)(result));                                   \
    }                                                                          \
    break;
    switch (next.operation) {
      JATTN_ARITHMETIC(JATTN_CASE)
      default: break;
    }
    return {to, kLanes};
  }

  // One of the program's arrays on this tile, laid out like the scores along the axes that it has.
  struct Loaded {
    std::optional<Scratch> entries;
    bool fresh = false;
  };

  Strip indices(Place place) {
    auto& [entries, fresh] = indices_;
    if (!entries) entries.emplace(kTileKeys, kLanes);
    if (!std::exchange(fresh, true)) {
      for (int j = 0; j < keys_->count; ++j) store((*entries)[j], splat_bits(keys_->slots[j]));
    }
    return {(*entries)[place.key], entries->pitch};
  }

  Strip entries(Index number, Place place) {
    const Operand& x = call_[kNames + number];
    const bool by_lane = plan_.varies_by_lane(x);
    auto& [entries, fresh] = arrays_[number];
    if (!entries) entries.emplace(x.key ? kTileKeys : 1, by_lane ? plan_.lanes : kLanes);
    if (!std::exchange(fresh, true)) read(*entries, kNames + number);
    const Index step = x.key ? entries->pitch : 0;
    return {entries->data + place.key * step + (by_lane ? place.lane : 0), step};
  }

  __attribute__((noinline)) void read(Matrix to, Index name) {
    const Operand& x = call_[name];
    const auto rows = plan_.rows_of(head_, name, *tile_);
    const Index start = keys_->slots.first * x.key, keys = x.key ? keys_->count : 1;
    const bool boolean = x.type == Type::Bool;
    const auto entry = [=](const char* at) { return boolean ? -(*at != 0) : load<int32_t>(at); };
    if (x.key && !keys_->slots.consecutive) {
      const bool by_lane = plan_.varies_by_lane(x);
      for (Index j = 0; j < keys; ++j) {
        const Index at = keys_->slots.each[j] * x.key;
        store(to[j], splat_bits(entry(rows[0] + at)));
        for (int i = 1; by_lane && i < tile_->lanes; ++i) {
          const int32_t bits = entry(rows[i] + at);
          std::memcpy(to[j] + i, &bits, sizeof bits);
        }
      }
    } else if (!plan_.varies_by_lane(x)) {
      const char* row = rows[0] + start;
      const Index step = x.key;
      for (Index at = 0; at < keys * step; at += 64) prefetch(row, keys * step + at);
      for (Index j = 0; j < keys; ++j) store(to[j], splat_bits(entry(row + j * step)));
    } else if (!x.key) {
      for (int i = 0; i < tile_->lanes; ++i) {
        const int32_t bits = entry(rows[i]);
        std::memcpy(to.data + i, &bits, sizeof bits);
      }
    } else {
      for (int i = 0; i < tile_->lanes; i += kLanes) {
        const char* from[kLanes];
        for (int n = 0; n < kLanes; ++n) from[n] = rows[i + n] + start;
        if (boolean) read_across<true>(to.from(0, i), from, keys);
        else read_across<false>(to.from(0, i), from, keys);
      }
    }
  }

  template <bool kBoolean>
  JATTN_INLINE static void read_across(Matrix to, const char* (&from)[kLanes], Index keys) {
    constexpr Index kSize = kBoolean ? 1 : 4;
    Index j = 0;
    for (; j + kLanes <= keys; j += kLanes) {
      Vec x[kLanes];
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        const char* at = from[n] + j * kSize;
        x[n] = kBoolean ? (Vec)(load_bytes(at, kLanes) != 0) : load(at);
        prefetch(at, kTileKeys * kSize);  // the processor cannot follow this many rows at once
      }
      transpose(x);
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) store(to[j + n], x[n]);
    }
    for (; j < keys; ++j) {
      for (int n = 0; n < kLanes; ++n) {
        const int32_t bits = kBoolean ? -(from[n][j] != 0) : load<int32_t>(from[n] + j * kSize);
        std::memcpy(to[j] + n, &bits, sizeof bits);
      }
    }
  }

  // A row by distance has the entry for query i and key j at i - j + k_len - 1. This is the entry
  // of one lane for the strip's first key. Those of the later keys lie before it.
  float* in_row(Index name, Place place, int lane) const {
    const Index at = place.lane + lane, key = keys_->slots.first + place.key;
    const Index entry = tile_->position[at] - key + call_.k_len - 1;
    return plan_.rows_of<float>(head_, name, *tile_)[at] + entry;
  }

  // Whether the lanes hold consecutive queries of one head, whose entries then form a vector.
  bool consecutive(Place place) const {
    return call_.members == 1 && place.lane + kLanes <= tile_->rows;
  }

  Strip load_by_distance(const Instruction& next, Place place) {
    if (consecutive(place)) return {in_row(kNames + next.c, place, 0), -1};
    float* const to = registers_[next.to];
    for (int n = 0; n < kLanes; ++n) {
      const float* from = in_row(kNames + next.c, place, n);
      for (int j = 0; j < place.keys; ++j) std::memcpy(to + j * kLanes + n, from - j, 4);
    }
    return {to, kLanes};
  }

  __attribute__((noinline)) void accumulate_by_distance(const Instruction& next, Place place) {
    const Index name = call_.first_gradient + next.c;
    const Strip value = values_[next.a];
    if (consecutive(place)) {
      float* const to = in_row(name, place, 0);
      // Keys a vector apart follow each other, as a load that overlaps the last store would stall.
      for (int first = 0; first < kLanes; ++first) {
        for (int j = first; j < place.keys; j += kLanes) store(to - j, load(to - j) + value.at(j));
      }
      return;
    }
    for (int n = 0; n < std::min(kLanes, tile_->rows - place.lane); ++n) {
      float* const to = in_row(name, place, n);
      for (int j = 0; j < place.keys; ++j) to[-j] += value.data[j * value.step + n];
    }
  }

  // Neighbouring queries often want the same entry, as all far distances share T5's last bucket.
  // The program keeps indices in range; the `min` is a second guard for memory.
  __attribute__((noinline)) Strip gather(const Instruction& next, Index keys) {
    const Operand& table = call_[kNames + next.c];
    const char* const from = table.data;
    const uint32_t last = table.bytes / 4 - 1;
    const Strip index = values_[next.a];
    float* const to = registers_[next.to];
    for (Index j = 0; j < keys; ++j) {
      const float* at = index.data + j * index.step;
      const uint32_t first = load<uint32_t>(at);
      if (!any(load<Bits>(at) != first)) {
        store(to + j * kLanes, splat_bits(load<int32_t>(from + Index{4} * std::min(first, last))));
        continue;
      }
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        std::memcpy(to + j * kLanes + n, from + Index{4} * std::min(load<uint32_t>(at + n), last),
                    4);
      }
    }
    return {to, kLanes};
  }

  // Sums stay in a vector for as long as the indices stay the same.
  __attribute__((noinline)) void scatter(const Instruction& next, Index keys) {
    const Operand& table = call_[call_.first_gradient + next.c];
    float* const to = head_.get<float>(call_.first_gradient + next.c);
    const uint32_t last = table.bytes / 4 - 1;
    const Strip value = values_[next.a], index = values_[next.b];
    for (Index j = 0; j < keys;) {
      const Bits at = index.at<Bits>(j);
      Vec sum = value.at(j);
      while (++j < keys && !any(index.at<Bits>(j) != at)) sum += value.at(j);
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) to[std::min<uint32_t>(at[n], last)] += sum[n];
    }
  }

  __attribute__((noinline)) void accumulate(const Instruction& next, Place place) {
    const Index name = call_.first_gradient + next.c;
    const auto rows = plan_.rows_of<float>(head_, name, *tile_);
    const Strip value = values_[next.a];
    const int lanes = std::min(kLanes, tile_->rows - place.lane);
    if (!call_[name].key) {
      Vec sum{};
      for (int j = 0; j < place.keys; ++j) sum += value.at(j);
      for (int n = 0; n < lanes; ++n) *rows[place.lane + n] += sum[n];
      return;
    }
    float* to[kLanes];  // a spare lane adds 0 to the last query's row
    for (int n = 0; n < kLanes; ++n) to[n] = rows[place.lane + n];
    int j = 0;
    for (; keys_->slots.consecutive && j + kLanes <= place.keys; j += kLanes) {
      const Index at = keys_->slots.first + place.key + j;
      Vec x[kLanes];
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) x[n] = value.at(j + n);
      transpose(x);
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) store(to[n] + at, load(to[n] + at) + x[n]);
    }
    for (; j < place.keys; ++j) {
      const Index at = keys_->slots[place.key + j];
      for (int n = 0; n < lanes; ++n) to[n][at] += value.data[j * value.step + n];
    }
  }

  const Plan& plan_;
  const Call& call_;
  const Head& head_;
  const QueryTile* tile_ = nullptr;
  const KeyTile* keys_ = nullptr;
  Scratch registers_, constants_;
  std::vector<Strip> values_;  // each instruction's result
  std::vector<Loaded> arrays_;
  Loaded indices_;
};
