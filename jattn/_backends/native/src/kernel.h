// The whole softmax kernel, for one instruction set.
#include "target_begin.h"

namespace jattn::JATTN_NAMESPACE {

// Each builds on those above it.
#include "simd.h"
#include "functions.h"
#include "prefetch.h"
#include "matrix.h"
#include "narrow.h"
#include "finite_rows.h"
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
#include "selection.h"

const Kernel kernel = {forward, backward, statistics, select_keys};

}  // namespace jattn::JATTN_NAMESPACE

#include "target_end.h"
