// Small float32 matrices: scratch space, conversion, transposition and products.

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index whole_vectors(Index n) { return ceil_div(n, kLanes) * kLanes; }

struct Matrix {
  float* data;
  Index pitch;
  float* operator[](Index row) const { return data + row * pitch; }
  Matrix from(Index row, Index column = 0) const { return {data + row * pitch + column, pitch}; }
};

// Uninitialised. A row is an odd number of cache lines, so a column spreads over all cache sets.
class Scratch : public Matrix {
 public:
  Scratch(Index rows, Index columns) : Matrix{nullptr, (ceil_div(columns, 16) | 1) * 16} {
    if (rows == 0) return;
    memory_.reset(new float[rows * pitch + 15]);
    data = memory_.get() + (-reinterpret_cast<uintptr_t>(memory_.get()) % 64) / sizeof(float);
  }

 private:
  std::unique_ptr<float[]> memory_;
};

inline void clear(Matrix m, Index rows) { std::memset(m.data, 0, rows * m.pitch * sizeof(float)); }

constexpr Index size_of(Type type) {
  return type == Type::Float32 ? 4 : type == Type::Int8 || type == Type::Bool ? 1 : 2;
}

template <Type kType>
JATTN_INLINE Vec load_as_float(const char* from, Index first, Index count = kLanes) {
  from += first * size_of(kType);
  if constexpr (kType == Type::Float32) return load(from, 4 * count);
  if constexpr (kType == Type::Int8) return __builtin_convertvector(load_bytes(from, count), Vec);
  const Halves x = load<Halves>(from, 2 * count);
  return kType == Type::Float16 ? from_float16(x) : (Vec)(extend(x) << 16);
}

template <Type kType>
JATTN_INLINE void read_row(float* to, const char* from, Index n, float factor) {
  if (n < kLanes) return store(to, factor * load_as_float<kType>(from, 0, n));
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) store(to + i, factor * load_as_float<kType>(from, i));
  if (i == n) return;
  store(to + i, Vec{});
  store(to + n - kLanes, factor * load_as_float<kType>(from, n - kLanes));
}

// to = factor * from, in float32, and zeros up to a whole vector.
JATTN_INLINE void read_row(float* to, const char* from, Type type, Index n, float factor = 1) {
  if (type == Type::Float32) read_row<Type::Float32>(to, from, n, factor);
  else if (type == Type::Float16) read_row<Type::Float16>(to, from, n, factor);
  else if (type == Type::Int8) read_row<Type::Int8>(to, from, n, factor);
  else read_row<Type::BFloat16>(to, from, n, factor);
}

// to = factor * from, or to += factor * from. Touches exactly n values.
JATTN_INLINE void write_row(float* to, const float* from, Index n, float factor, bool add) {
  if (n < kLanes) {
    for (Index i = 0; i < n; ++i) to[i] = factor * from[i] + (add ? to[i] : 0);
    return;
  }
  // The last vector may overlap the one before it, so it is read before that is written.
  const Index end = n - kLanes;
  const Vec last = factor * load(from + end) + (add ? load(to + end) : Vec{});
  for (Index i = 0; i < end; i += kLanes) {
    store(to + i, factor * load(from + i) + (add ? load(to + i) : Vec{}));
  }
  store(to + end, last);
}

// The largest magnitude in some rows, or infinity if one is not finite.
class Largest {
 public:
  // The row goes on with zeros up to a whole vector.
  void add(const float* row, Index width) {
    for (Index i = 0; i < width; i += kLanes) {
      const Vec size = (Vec)(load<Bits>(row + i) & 0x7fffffff);
      sizes_ = max(sizes_, size), nan_ |= size != size;
    }
  }

  float value() const {
    float found = any(nan_) ? INFINITY : 0;
    for (int i = 0; i < kLanes; ++i) found = std::max(found, sizes_[i]);
    return found;
  }

 private:
  Vec sizes_{};
  Ints nan_{};
};

// Rounds both sizes up to whole vectors.
inline void transpose(Matrix to, Matrix from, Index rows, Index columns) {
  for (Index i = 0; i < rows; i += kLanes) {
    for (Index j = 0; j < columns; j += kLanes) {
      Vec x[kLanes];
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) x[n] = load(from[i + n] + j);
      transpose(x);
      JATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) store(to[j + n] + i, x[n]);
    }
  }
}

// The left factor of a product. It is read one number at a time, so any layout will do.
struct Left {
  const float* data;
  Index row, step;
};
inline Left plain(Matrix m) { return {m.data, m.pitch, 1}; }
inline Left transposed(Matrix m) { return {m.data, 1, m.pitch}; }

// c[rows, columns] = a[rows, depth] b[depth, columns], columns rounded up to whole vectors.
// With `add` the product is added to c, whose columns are first multiplied by `keep`, if given.
struct Product {
  Matrix c;
  Left a;
  Matrix b;
  Index rows, columns, depth;
  bool add = false;
  const float* keep = nullptr;
};

// The sums of one block stay in registers.
constexpr int kBlockVectors = kRegisters / 8;

template <int kRows, int kVectors>
JATTN_INLINE void multiply_block(const Product& p, Index row, Index column) {
  Vec sums[kRows][kVectors] = {};
  const float* a = p.a.data + row * p.a.row;
  const float* b = p.b.data + column;
  Index left = p.depth;
  do {
    Vec right[kVectors];
    JATTN_UNROLL
    for (int j = 0; j < kVectors; ++j) right[j] = load(b + j * kLanes);
    JATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec x = splat(a[i * p.a.row]);
      JATTN_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] += x * right[j];
    }
    a += p.a.step, b += p.b.pitch;
  } while (--left);

  float* c = p.c[row] + column;
  if (p.add) {
    JATTN_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Vec keep = p.keep ? load(p.keep + column + j * kLanes) : splat(1);
      JATTN_UNROLL
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] += keep * load(c + i * p.c.pitch + j * kLanes);
      }
    }
  }
  JATTN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JATTN_UNROLL
    for (int j = 0; j < kVectors; ++j) store(c + i * p.c.pitch + j * kLanes, sums[i][j]);
  }
}

template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_panel(const Product& product, Prefetcher& ahead, Index row,
                                              Index column) {
  const Product p = product;  // a copy, which no store can alias
  // A last block of one or two rows would mostly wait, so two middling blocks take its place.
  const Index over = (p.rows - row) % kRows;
  const Index end = kRows > 4 && (over == 1 || over == 2) ? p.rows - kRows : p.rows;
  for (; row + kRows <= end; row += kRows) {
    ahead.step();
    multiply_block<kRows, kVectors>(p, row, column);
  }
  if constexpr (kRows > 1) {
    if (row < p.rows) multiply_panel<kRows - 1, kVectors>(product, ahead, row, column);
  }
}

template <int kVectors = kBlockVectors>
void multiply(Prefetcher& ahead, const Product& p, Index column = 0) {
  for (; column + (kVectors - 1) * kLanes < p.columns; column += kVectors * kLanes) {
    multiply_panel<kVectors == 1 ? 8 : 6, kVectors>(p, ahead, 0, column);
  }
  if constexpr (kVectors > 1) multiply<kVectors - 1>(ahead, p, column);
}
