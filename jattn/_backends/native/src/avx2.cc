#if defined(__x86_64__)
#define JATTN_NAMESPACE avx2
#define JATTN_LANES 8
#define JATTN_TARGET "avx2,fma,f16c"
#include "kernel.h"
#endif
