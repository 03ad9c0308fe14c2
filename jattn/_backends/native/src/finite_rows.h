// Keeps a NaN or an infinity from crossing the mask. A product multiplies every row by every
// weight, and a weight of 0 cancels only a finite row. So the other rows are replaced by zeros for
// the product, and then added one by one where the mask allows.

// A bit for each of the rows from `first` to `end - 1`, of which there are 1 to 64.
constexpr uint64_t row_bits(int first, int end) {
  return ~uint64_t{0} >> (64 - end + first) << first;
}

struct CleanRows {
  Stored rows;
  uint64_t zeroed = 0;  // a bit for each row that was replaced
};

// A tile's rows of K, V, q or the output's gradient. Each is checked only once, and only if asked.
class FiniteRows {
 public:
  explicit FiniteRows(Index width) : width_(width) {}

  void reset(Stored rows) { rows_ = rows, checked_ = not_finite_ = 0; }
  Stored as_they_are() const { return rows_; }

  // Only the rows from `first` to `end - 1` may be used.
  JATTN_INLINE CleanRows cleaned(int first, int end) {
    const uint64_t wanted = row_bits(first, end);
    if (wanted & ~checked_) check(first, end);
    return not_finite_ & wanted ? copy(first, end) : CleanRows{rows_};
  }

  // One that `cleaned` has replaced, in float32. It is valid until the next is asked for.
  const float* original(int row) {
    read_row((*copy_)[kSpare], rows_.from(row).data, rows_.type, width_);
    return (*copy_)[kSpare];
  }

 private:
  static constexpr int kSpare = 64;

  __attribute__((noinline)) void check(int first, int end) {
    checked_ |= row_bits(first, end);
    if (all_finite(first, end)) return;
    for (int i = first; i < end; ++i) not_finite_ |= uint64_t{!all_finite(i, i + 1)} << i;
  }

  __attribute__((noinline)) bool all_finite(int first, int end) const {
    if (rows_.type == Type::Float32) return finite_as<Type::Float32>(first, end);
    if (rows_.type == Type::Float16) return finite_as<Type::Float16>(first, end);
    return rows_.type == Type::Int8 || finite_as<Type::BFloat16>(first, end);
  }

  // A sum is finite only if its terms are. If it overflows, finite rows go the slow way, no more.
  template <Type kType>
  JATTN_INLINE bool finite_as(int first, int end) const {
    constexpr int kCount = 8;
    const Index last = width_ - kLanes;
    Vec sums[kCount] = {};
    for (int i = first; i < end; i += kCount) {
      const char* rows[kCount];
      JATTN_EACH (n) rows[n] = rows_.from(std::min(i + n, end - 1)).data;
      if (last < 0) {
        JATTN_EACH (n) sums[n] += load_as_float<kType>(rows[n], 0, width_);
        continue;
      }
      for (Index at = 0; at < last; at += kLanes) {
        JATTN_EACH (n) sums[n] += load_as_float<kType>(rows[n], at);
      }
      JATTN_EACH (n) sums[n] += load_as_float<kType>(rows[n], last);
    }
    Ints found{};
    JATTN_EACH (n) found |= sums[n] - sums[n] != 0;
    return !any(found);
  }

  // In the rows' own type, so that the product rounds as it does without a NaN.
  __attribute__((noinline)) CleanRows copy(int first, int end) {
    if (!copy_) copy_.emplace(kSpare + 1, width_);
    for (int i = first; i < end; ++i) {
      clear(copy_->from(i), 1);
      if (not_finite_ >> i & 1) continue;
      std::memcpy((*copy_)[i], rows_.from(i).data, width_ * size_of(rows_.type));
    }
    return {stored(*copy_, rows_.type), not_finite_ & row_bits(first, end)};
  }

  Index width_;
  Stored rows_{};
  uint64_t checked_ = 0, not_finite_ = 0;
  std::optional<Scratch> copy_;
};
