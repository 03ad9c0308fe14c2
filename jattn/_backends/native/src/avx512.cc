#if defined(__x86_64__)
#define JATTN_NAMESPACE avx512
#define JATTN_LANES 16
#define JATTN_TARGET "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c"
#include "kernel.h"
#endif
