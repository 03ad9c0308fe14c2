#if defined(__x86_64__)
#define JATTN_AVX512
#include "linear.h"
#endif
