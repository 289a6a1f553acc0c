#if defined(__x86_64__)
#define SEQJAX_KERNEL kAvx512Kernel
#define SEQJAX_LANES 16
#define SEQJAX_TILE_VECTORS 4
// The tests can build this version from narrower instructions, to run it on a processor without AVX-512.
#if !defined(SEQJAX_EMULATE_AVX512)
#define SEQJAX_TARGET "avx512f,avx2,fma"
#endif
#include "kernel.h"
#endif
