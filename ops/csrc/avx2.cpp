#if defined(__x86_64__)
#include <immintrin.h>

#include "instruction_set.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define KERNELS_AVX2
namespace avx2 {
#include "kernels.h"
}

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
