// For any processor: NEON on Arm, which has 32 vector registers, and SSE2 on x86-64, which has 16.
#define SEQJAX_KERNEL kGenericKernel
#define SEQJAX_LANES 4
#if defined(__aarch64__)
#define SEQJAX_TILE_VECTORS 4
#else
#define SEQJAX_TILE_VECTORS 2
#endif
#include "kernel.h"
