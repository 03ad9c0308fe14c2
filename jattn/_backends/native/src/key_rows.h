// Reads a tile's rows of K or V: in float32, unless only narrow products will use them.

class KeyRows {
 public:
  KeyRows(const Plan& plan, Name name, Name scale_name, Index width, bool only_narrow)
      : finite(width),
        plan_(plan),
        x_(plan.call[name]),
        name_(name),
        scale_name_(scale_name),
        width_(width),
        // Rows that lie far apart would crowd a few sets of the cache.
        as_stored_(plan.narrow ? width >= kLanes && (only_narrow || x_.type == Type::Float32)
                               : x_.type == Type::Float32 && x_.key <= 4 * width),
        copy_(as_stored_ && !plan.call.has(List) && !plan.call.has(Pages) ? 0 : kTileKeys, width),
        spare_row_(plan.call.program.has(Modify), width) {}

  __attribute__((noinline)) void read(const Head& head, const KeyTile& tile, Prefetcher& ahead) {
    const Stored from{head.get(name_), x_.key, x_.type};
    const Index count = tile.count, width = width_, bytes = width * size_of(from.type);
    const bool scaled = plan_.call.has(scale_name_);
    if (scaled) read_scales(head, tile);
    unapplied_scales = scaled && as_stored_ ? scales_ : nullptr;
    if (as_stored_ && tile.rows.consecutive) return finite.reset(from.from(tile.rows.first));
    const Matrix to = copy_;
    finite.reset(stored(to, as_stored_ ? from.type : Type::Float32));
    for (Index j = 0; j < count; ++j) {
      if (plan_.narrow) ahead.keep_up(bytes);
      const char* row = from.from(tile.rows[j]).data;
      if (as_stored_ && from.type != Type::Float32) std::memcpy(to[j], row, bytes);
      else read_row(to[j], row, from.type, width, scaled ? scales_[j] : 1);
    }
  }

  // It leaves the rows that were read last as they are.
  float largest(const Head& head, const KeyTile& tile) {
    const Stored from{head.get(name_), x_.key, x_.type};
    Largest found;
    for (Index j = 0; j < tile.count; ++j) {
      read_row(spare_row_[0], from.from(tile.rows[j]).data, from.type, width_);
      found.add(spare_row_[0], width_);
    }
    return found.value();
  }

  Stored rows() const { return finite.as_they_are(); }

  FiniteRows finite;
  // If the rows are still in int8: what each is to be multiplied by.
  const float* unapplied_scales = nullptr;

 private:
  void read_scales(const Head& head, const KeyTile& tile) {
    const char* from = head.get(scale_name_);
    const Index step = plan_.call[scale_name_].key;
    if (tile.rows.consecutive && step == sizeof(float)) {
      std::memcpy(scales_, from + tile.rows.first * step, tile.count * step);
    } else {
      for (int j = 0; j < tile.count; ++j) scales_[j] = load<float>(from + tile.rows[j] * step);
    }
    for (Index at = 0; at < kTileKeys * step; at += 64) {
      prefetch(from, (tile.rows[tile.count - 1] + 1) * step + at);
    }
  }

  const Plan& plan_;
  const Operand& x_;
  const Name name_, scale_name_;
  const Index width_;
  const bool as_stored_;  // whether products can read the rows in their own type, where they lie
  Scratch copy_, spare_row_;
  float scales_[kTileKeys];
};
