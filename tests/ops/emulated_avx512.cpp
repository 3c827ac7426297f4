// Stands in for ops/csrc/avx512.cpp on a processor without AVX-512: the same source, with its tile sizes,
// over intrinsics that are written out lane by lane. See scripts/check-kernels.
#include "../../ops/csrc/instruction_set.h"

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
struct __m128i {
  uint8_t bytes[16];
};
struct __m256i {
  _Float16 halves[16];
};
enum { _CMP_LT_OQ, _CMP_GE_OQ };

#define EACH_LANE(value)                     \
  __m512 out;                                \
  for (int i = 0; i < 16; ++i) out[i] = value; \
  return out

static __m512 _mm512_set1_ps(float x) { EACH_LANE(x); }
static __m512 _mm512_loadu_ps(const float* p) { EACH_LANE(p[i]); }
static __m512 _mm512_mask_loadu_ps(__m512 fill, uint16_t mask, const float* p) { EACH_LANE(mask >> i & 1 ? p[i] : fill[i]); }
static void _mm512_storeu_ps(float* p, __m512 x) { std::memcpy(p, &x, sizeof x); }
static __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { EACH_LANE(std::fma(a[i], b[i], c[i])); }
static __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }
static __m512 _mm512_min_ps(__m512 a, __m512 b) { return a < b ? a : b; }
static __m512 _mm512_mask_blend_ps(uint16_t mask, __m512 a, __m512 b) { EACH_LANE(mask >> i & 1 ? b[i] : a[i]); }
static __m512 _mm512_cvtph_ps(__m256i x) { EACH_LANE(x.halves[i]); }
static __m256i _mm256_loadu_si256(const __m256i* p) { return *p; }

static __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  for (int i = 0; i < 16; ++i) a[i] = int16_t(a[i]) * int16_t(b[i]) + (a[i] >> 16) * (b[i] >> 16);
  return a;
}

static __m128i _mm512_cvtepi32_epi8(__m512i x) {
  __m128i out;
  for (int i = 0; i < 16; ++i) out.bytes[i] = x[i];
  return out;
}

static uint16_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int test) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (test == _CMP_LT_OQ ? a[i] < b[i] : a[i] >= b[i]) << i;
  return mask;
}

#define asm(...)  // no register holds such a vector
#define KERNELS_AVX512
namespace avx512 {
#include "../../ops/csrc/kernels.h"
}
