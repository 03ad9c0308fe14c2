// What a program can do. Every value has 32 bits, and true is all ones.
#pragma once

#include <cstdint>

// The name, the type that a, b and c are read as, and the result, which is as XLA defines it.
// clang-format off
#define JATTN_ARITHMETIC(X)                                 \
  X(add_f, Vec, a + b)                                      \
  X(sub_f, Vec, a - b)                                      \
  X(mul_f, Vec, a * b)                                      \
  X(div_f, Vec, a / b)                                      \
  X(max_f, Vec, a != a ? a : max(a, b))                     \
  X(min_f, Vec, ((a != a) | (a < b)) ? a : b)               \
  X(eq_f, Vec, a == b)                                      \
  X(ne_f, Vec, a != b)                                      \
  X(lt_f, Vec, a < b)                                       \
  X(le_f, Vec, a <= b)                                      \
  X(floor_f, Vec, floor(a))                                 \
  X(nearest_f, Vec, nearest(a))                             \
  X(sqrt_f, Vec, sqrt(a))                                   \
  X(exp_f, Vec, exp(a > 89 ? splat(89) : a))                \
  X(log_f, Vec, log(a))                                     \
  X(tanh_f, Vec, tanh(a))                                   \
  X(sin_f, Vec, sine(a, false))                             \
  X(cos_f, Vec, sine(a, true))                              \
  X(pow_f, Vec, by_lane(::powf, a, b))                      \
  X(rem_f, Vec, by_lane(::fmodf, a, b))                     \
  X(atan2_f, Vec, by_lane(::atan2f, a, b))                  \
  X(integer_f, Vec, truncate(a))                            \
  X(add_i, Bits, a + b)                                     \
  X(sub_i, Bits, a - b)                                     \
  X(mul_i, Bits, a * b)                                     \
  X(div_i, Ints, quotient(a, b))                            \
  X(abs_i, Bits, (Ints)a < 0 ? -a : a)                      \
  X(max_i, Ints, a > b ? a : b)                             \
  X(min_i, Ints, a < b ? a : b)                             \
  X(eq_i, Ints, a == b)                                     \
  X(ne_i, Ints, a != b)                                     \
  X(lt_i, Ints, a < b)                                      \
  X(le_i, Ints, a <= b)                                     \
  X(float_i, Ints, __builtin_convertvector(a, Vec))         \
  X(div_u, Bits, quotient(a, b))                            \
  X(max_u, Bits, a > b ? a : b)                             \
  X(min_u, Bits, a < b ? a : b)                             \
  X(lt_u, Bits, a < b)                                      \
  X(le_u, Bits, a <= b)                                     \
  X(float_u, Bits, __builtin_convertvector(a, Vec))         \
  X(and_i, Bits, a & b)                                     \
  X(or_i, Bits, a | b)                                      \
  X(xor_i, Bits, a ^ b)                                     \
  X(left_i, Bits, b < 32 ? a << (b & 31) : Bits{})          \
  X(right_u, Bits, b < 32 ? a >> (b & 31) : Bits{})         \
  X(right_i, Bits, (Ints)a >> (Ints)(b < 31 ? b : Bits{} + 31)) \
  X(murmur_u, Bits, murmur(a))                              \
  X(select, Ints, a < 0 ? b : c)

// Here c is a plain number, not an instruction's.
#define JATTN_ACCESS(X)                                                           \
  X(score)                  /* the scaled product of the query and the key */     \
  X(d_score)                /* the gradient of Modify's result */                 \
  X(key)                    /* the index of the key */                            \
  X(constant)               /* the bits of c */                                   \
  X(load)                   /* the score's own entry of the program's array c */  \
  X(load_by_distance)       /* its distance's entry of the row c */               \
  X(gather)                 /* entry a of the flat array c */                     \
  X(accumulate)             /* adds a to the score's own entry of gradient c */   \
  X(accumulate_by_distance) /* adds a to its distance's entry of gradient c */    \
  X(scatter)                /* adds a to entry b of the flat gradient c */
// clang-format on

namespace jattn {

#define JATTN_ARITHMETIC_NAME(name, type, result) name,
#define JATTN_ACCESS_NAME(name) name,
enum class Operation : int32_t {
  JATTN_ARITHMETIC(JATTN_ARITHMETIC_NAME) JATTN_ACCESS(JATTN_ACCESS_NAME)
};

}  // namespace jattn
