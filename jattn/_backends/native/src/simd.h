// Vectors, by the compiler's vector types. Only this file knows about instruction sets.

constexpr int kLanes = JATTN_LANES;
#if JATTN_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

#define JATTN_INLINED __attribute__((always_inline))  // for a lambda
#define JATTN_INLINE inline JATTN_INLINED

constexpr float kMasked = -INFINITY;

template <class T = Vec>
JATTN_INLINE T load(const void* from, size_t bytes = sizeof(T)) {
  T x{};
  std::memcpy(&x, from, bytes);
  return x;
}
JATTN_INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }
JATTN_INLINE Vec splat(float x) { return x - Vec{}; }
JATTN_INLINE Vec splat_bits(int32_t x) { return (Vec)(x + Ints{}); }

// Or GCC would load it again for each use.
JATTN_INLINE Vec in_register(Vec x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

// A NaN in `b` is kept, one in `a` is not.
JATTN_INLINE Vec max(Vec a, Vec b) {
#if JATTN_LANES == 16
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif JATTN_LANES == 8
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

JATTN_INLINE bool any(Ints x) {
#if JATTN_LANES == 16
  return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#elif JATTN_LANES == 8
  return !_mm256_testz_si256((__m256i)x, (__m256i)x);
#else
  return x[0] | x[1] | x[2] | x[3];
#endif
}

#define JATTN_EACH(n) \
  JATTN_UNROLL        \
  for (int n = 0; n < kCount; ++n)

// e^x for x <= 89, within 2e-7 of 2^(x log2 e). Exactly 1 at 0, exactly 0 at -inf, NaN at NaN.
// Each step waits for the last, so several vectors take the steps together.
template <int kCount>
JATTN_INLINE void exp_each(Vec (&x)[kCount]) {
  Vec f[kCount], power[kCount];
  JATTN_EACH (n) x[n] *= 1.44269504f;
#if JATTN_LANES == 16
  JATTN_EACH (n) f[n] = _mm512_reduce_ps(x[n], _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  constexpr float kRound = 0x1.8p23f + 127;  // leaves the biased exponent in the lowest bits
  JATTN_EACH (n) f[n] = max(splat(-127), x[n]);
  JATTN_EACH (n) x[n] = f[n] + kRound;
  JATTN_EACH (n) f[n] -= x[n] - kRound;
#endif
  JATTN_EACH (n) power[n] = 0.00967151297f + f[n] * 0.00132647274f;
  JATTN_EACH (n) power[n] = 0.0555073375f + f[n] * power[n];
  JATTN_EACH (n) power[n] = 0.240222421f + f[n] * power[n];
  JATTN_EACH (n) power[n] = 0.693146978f + f[n] * power[n];
  JATTN_EACH (n) power[n] = 1 + f[n] * power[n];
#if JATTN_LANES == 16
  JATTN_EACH (n) x[n] = _mm512_maskz_scalef_ps(0xffff, power[n], x[n] - f[n]);
#else
  JATTN_EACH (n) x[n] = power[n] * (Vec)((Bits)x[n] << 23);
#endif
}

JATTN_INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp_each(one);
  return one[0];
}

JATTN_INLINE Vec sqrt(Vec x) {
#if JATTN_LANES == 16
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif JATTN_LANES == 8
  return _mm256_sqrt_ps(x);
#else
  return Vec{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

// Reads `count` signed bytes.
JATTN_INLINE Ints load_bytes(const char* from, Index count) {
#if JATTN_LANES == 16
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from, count));
#elif JATTN_LANES == 8
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from, count)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from, count), Ints);
#endif
}

JATTN_INLINE Bits extend(Halves x) {
#if JATTN_LANES == 16
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#elif JATTN_LANES == 8
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

JATTN_INLINE Vec from_float16(Halves x) {
#if JATTN_LANES == 16
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x);
#elif JATTN_LANES == 8
  return _mm256_cvtph_ps((__m128i)x);
#else
  const Bits bits = extend(x), size = bits & 0x7fff;
  const Bits tiny = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
  const Bits normal = (size << 13) + (112 << 23), special = normal + (112 << 23);
  return (Vec)((size < 0x400 ? tiny : size < 0x7c00 ? normal : special) | (bits ^ size) << 16);
#endif
}

// Lanes of `a`, then of `b`, in alternating runs of kRun: the even runs of both, or the odd ones.
template <int kRun, int kOdd, int... kLane>
JATTN_INLINE Vec runs(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b,
                                 (kLane + kOdd * kRun + (kLane & kRun ? kLanes - kRun : 0))...);
#else
  return __builtin_shuffle(a, b,
                           Ints{(kLane + kOdd * kRun + (kLane & kRun ? kLanes - kRun : 0))...});
#endif
}

template <int kRun>
JATTN_INLINE void exchange(Vec& a, Vec& b) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  const Vec even = runs<kRun, 0>(a, b, lanes);
  b = runs<kRun, 1>(a, b, lanes);
  a = even;
}

template <int kRun = kLanes / 2>
JATTN_INLINE void transpose(Vec (&x)[kLanes]) {
  JATTN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kRun)) exchange<kRun>(x[i], x[i | kRun]);
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(x);
}

// Lane i of the result is the sum of x[i]'s lanes.
template <int kRun = kLanes / 2>
JATTN_INLINE Vec sum_each(Vec (&x)[kLanes]) {
  JATTN_UNROLL
  for (int i = 0; i < kRun; ++i) {
    exchange<kRun>(x[i], x[i + kRun]);
    x[i] += x[i + kRun];
  }
  if constexpr (kRun > 1) return sum_each<kRun / 2>(x);
  return x[0];
}
