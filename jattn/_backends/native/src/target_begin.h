// Switches the compiler to one instruction set, until target_end.h. The including file defines
// JATTN_AVX512 or JATTN_AVX2, or neither for what every processor of the architecture has: SSE2 on
// x86-64, NEON on 64-bit Arm.
//
// Include everything shared before this, so that the linker can never pick a copy of a library
// function that this machine cannot run.
#if defined(JATTN_AVX512)
#define JATTN_NAMESPACE avx512
#define JATTN_LANES 16
#define JATTN_TARGET "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c"
#elif defined(JATTN_AVX2)
#define JATTN_NAMESPACE avx2
#define JATTN_LANES 8
#define JATTN_TARGET "avx2,fma,f16c"
#else
#define JATTN_NAMESPACE baseline
#define JATTN_LANES 4
#endif

#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "call.h"
#include "threads.h"

#define JATTN_QUOTE(text) _Pragma(#text)
#define JATTN_PRAGMA(text) JATTN_QUOTE(text)
#define JATTN_UNROLL JATTN_PRAGMA(GCC unroll 32)  // as many as there are registers

#if defined(JATTN_TARGET) && defined(__clang__)
JATTN_PRAGMA(clang attribute push(__attribute__((target(JATTN_TARGET))), apply_to = function))
#elif defined(JATTN_TARGET)
JATTN_PRAGMA(GCC push_options)
JATTN_PRAGMA(GCC target(JATTN_TARGET))
#endif
