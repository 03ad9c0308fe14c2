// Linear attention, for one instruction set.
//
// This is the recurrence itself, not its chunked form. The columns of a state never mix, so a strip
// of them stays in the first-level cache while a block of tokens goes by, at about four operations
// for each of its numbers and token. Matrix products would need as many, and only the recurrence
// keeps a NaN from earlier tokens at no cost.
#include "linear_call.h"
#include "target_begin.h"

namespace jattn::JATTN_NAMESPACE {

// Each builds on those above it.
#include "simd.h"
#include "prefetch.h"
#include "matrix.h"

namespace {
#include "linear_block.h"
#include "linear_sweeps.h"
#include "linear_token.h"
#include "linear_forward.h"
#include "linear_backward.h"
#include "linear_backward_parts.h"
}  // namespace

const LinearKernel linear_kernel = {linear_forward, linear_backward};

}  // namespace jattn::JATTN_NAMESPACE

#include "target_end.h"
