#if defined(__x86_64__)
#define SEQJAX_KERNEL kAvx2Kernel
#define SEQJAX_LANES 8
#define SEQJAX_TILE_VECTORS 2
#define SEQJAX_TARGET "avx2,fma"
#include "kernel.h"
#endif
