// The whole kernel for one instruction set. The including file defines JATTN_NAMESPACE,
// JATTN_LANES and, unless the compiler's default will do, JATTN_TARGET.
//
// Everything shared is included before the target changes, so that the linker can never pick
// a copy of a library function that this machine cannot run.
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

namespace jattn::JATTN_NAMESPACE {

// Each builds on those above it.
#include "simd.h"
#include "functions.h"
#include "prefetch.h"
#include "matrix.h"
#include "narrow.h"
#include "plan.h"
#include "key_tiles.h"
#include "machine.h"
#include "pieces.h"
#include "key_rows.h"
#include "worker.h"
#include "forward.h"
#include "shared.h"
#include "backward.h"
#include "statistics.h"

const Kernel kernel = {forward, backward, statistics};

}  // namespace jattn::JATTN_NAMESPACE

#if defined(JATTN_TARGET) && defined(__clang__)
JATTN_PRAGMA(clang attribute pop)
#elif defined(JATTN_TARGET)
JATTN_PRAGMA(GCC pop_options)
#endif
