#if defined(__x86_64__)
#define JATTN_AVX2
#include "linear.h"
#endif
