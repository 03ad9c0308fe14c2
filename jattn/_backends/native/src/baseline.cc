// What every processor of the architecture has: SSE2 on x86-64, NEON on 64-bit Arm.
#define JATTN_NAMESPACE baseline
#define JATTN_LANES 4
#include "kernel.h"
