// The functions that programs need and processors lack, each within a few units of the last place.

typedef double Doubles __attribute__((vector_size(8 * kLanes)));

JATTN_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }
JATTN_INLINE Vec with_sign(Vec size, Vec of) {
  return (Vec)((Bits)size | ((Bits)of & 0x80000000u));
}

// For the rare ones, the C library will do.
inline Vec by_lane(float (*function)(float), Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = function(x[i]);
  return x;
}
inline Vec by_lane(float (*function)(float, float), Vec x, Vec y) {
  for (int i = 0; i < kLanes; ++i) x[i] = function(x[i], y[i]);
  return x;
}

// Ties go to the even number.
JATTN_INLINE Vec nearest(Vec x) {
  return abs(x) < 0x1p23f ? with_sign((abs(x) + 0x1p23f) - 0x1p23f, x) : x;
}

JATTN_INLINE Vec floor(Vec x) {
  const Vec near = nearest(x);
  return near > x ? near - 1 : near;
}

// Toward zero. Too large a number gives the nearest integer there is, and NaN gives 0.
JATTN_INLINE Ints truncate(Vec x) {
  const Ints inside = __builtin_convertvector(abs(x) < 0x1p31f ? x : Vec{}, Ints);
  return x >= 0x1p31f ? Ints{} + INT32_MAX : x <= -0x1p31f ? Ints{} + INT32_MIN : inside;
}

// Doubles divide integers of 32 bits exactly. Dividing by 0 gives all ones, and overflow gives a.
template <class T>
JATTN_INLINE T quotient(T a, T b) {
  const Ints overflows =
      std::is_same_v<T, Ints> ? ((Ints)a == INT32_MIN) & ((Ints)b == -1) : Ints{};
  const T divisor = ((b == 0) | overflows) ? T{} + 1 : b;
  const Doubles exact =
      __builtin_convertvector(a, Doubles) / __builtin_convertvector(divisor, Doubles);
  return __builtin_convertvector(exact, T) | (T)(b == 0);
}

JATTN_INLINE Bits murmur(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

JATTN_INLINE Vec tanh(Vec x) {
  const Vec e = exp(-2 * abs(x)), s = x * x;
  // Near 0, where 1 - e cancels, Taylor's series takes over.
  const Vec series =
      x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return abs(x) < 0.3f ? series : with_sign((1 - e) / (1 + e), x);
}

// With x = 2^e m and m near 1, log m = 2 artanh((m - 1) / (m + 1)).
JATTN_INLINE Vec log(Vec x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const Ints exponent = (Ints)((Bits)x - kRootOfHalf) >> 23;
  const Vec e = __builtin_convertvector(exponent, Vec);
  const Vec f = (Vec)((Bits)x - ((Bits)exponent << 23)) - 1, r = f / (f + 2), s = r * r;
  const Vec tail = s * (2.f / 3 + s * (2.f / 5 + s * (2.f / 7 + s * (2.f / 9))));
  // log 2 comes in two parts, of which the first times e is exact.
  const Vec y = e * 0.693359375f + (f - (r * (f - tail) + e * 2.12194440e-4f));
  const Vec special = x == 0 ? splat(-INFINITY) : x > 0 ? x : splat(NAN);
  return ((x > 0) & (x < INFINITY)) ? y : special;
}

// sin x, or cos x as the sine a quarter turn on. Half turns are taken off in double precision.
JATTN_INLINE Vec sine(Vec x, bool cosine) {
  if (any(~(abs(x) < 1e6f))) return by_lane(cosine ? ::cosf : ::sinf, x);
  const float shift = cosine ? 0.5f : 0;
  const Vec halves = nearest(x * 0.318309886f + shift);
  const Doubles rest = __builtin_convertvector(x, Doubles) -
                       __builtin_convertvector(halves - shift, Doubles) * 3.14159265358979324;
  const Vec r = __builtin_convertvector(rest, Vec), s = r * r;
  const Vec high = 1.f / 362880 + s * (-1.f / 39916800 + s * (1.f / 6227020800.f));
  const Vec y = r + r * s * (-1.f / 6 + s * (1.f / 120 + s * (-1.f / 5040 + s * high)));
  return (Vec)((Bits)y ^ (Bits) __builtin_convertvector(halves, Ints) << 31);
}
