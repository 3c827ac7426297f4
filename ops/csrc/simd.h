// The only file with intrinsics. Each operation gives the same bits in every instruction set.
//
// kRows and kAttentionRows are the tile heights that fill the register file; they never change a result.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

#if defined(KERNELS_AVX512)

using Vec = __m512;
constexpr int kLanes = 16, kRows = 12, kAttentionRows = 6;
INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
INLINE Vec load(const float* p) { return _mm512_loadu_ps(p); }
INLINE void store(float* p, Vec x) { _mm512_storeu_ps(p, x); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}
INLINE bool any_at_least(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE Vec load_float16(const uint16_t* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }

#elif defined(KERNELS_AVX2)

using Vec = __m256;
constexpr int kLanes = 8, kRows = 6, kAttentionRows = 3;
INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
INLINE Vec load(const float* p) { return _mm256_loadu_ps(p); }
INLINE void store(float* p, Vec x) { _mm256_storeu_ps(p, x); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) { return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ)); }
INLINE bool any_at_least(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }
INLINE Vec load_float16(const uint16_t* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }

#else

typedef float Vec __attribute__((vector_size(16)));
constexpr int kLanes = 4;
INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
INLINE Vec load(const float* p) {
  Vec x;
  std::memcpy(&x, p, sizeof x);
  return x;
}
INLINE void store(float* p, Vec x) { std::memcpy(p, &x, sizeof x); }
INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) { return a < b ? yes : no; }
// As on x86, a NaN on either side gives the second argument.
INLINE Vec larger(Vec a, Vec b) { return if_less(b, a, a, b); }
INLINE Vec smaller(Vec a, Vec b) { return if_less(a, b, a, b); }

#if defined(KERNELS_NEON)

constexpr int kRows = 12, kAttentionRows = 6;
INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE bool any_at_least(Vec a, Vec b) { return vmaxvq_u32(vcgeq_f32(a, b)); }
INLINE Vec load_float16(const uint16_t* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }

#else

constexpr int kRows = 2, kAttentionRows = 1;
inline Vec fma(Vec a, Vec b, Vec c) {
  for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}
INLINE bool any_at_least(Vec a, Vec b) { return a[0] >= b[0] || a[1] >= b[1] || a[2] >= b[2] || a[3] >= b[3]; }
inline Vec load_float16(const uint16_t* p) {
  Vec x;
  for (int i = 0; i < kLanes; ++i) {
    const int exponent = p[i] >> 10 & 31, fraction = p[i] & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : kInfinity)
                       : exponent == 0 ? std::ldexp(float(fraction), -24)
                                       : std::ldexp(float(fraction + 1024), exponent - 25);
    x[i] = p[i] >> 15 ? -size : size;
  }
  return x;
}

#endif
#endif

typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));
typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));
typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));
typedef uint16_t UnsignedShorts __attribute__((vector_size(sizeof(Vec))));

// Each lane of `sums` plus the products of its two shorts, which must each fit a short.
INLINE Ints add_products_of_pairs(Shorts a, Shorts b, Ints sums) {
#if defined(KERNELS_AVX512)
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(KERNELS_AVX2)
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(KERNELS_NEON)
  return Ints(vpadalq_s16(int32x4_t(sums), int16x8_t(a * b)));
#else
  const Bits products = Bits(a * b);
  return sums + (Ints(products) >> 16) + (Ints(products << 16) >> 16);
#endif
}

// Each lane's lowest byte.
INLINE void store_bytes(char* p, Bits x) {
#if defined(KERNELS_AVX512)
  const __m128i bytes = _mm512_cvtepi32_epi8(__m512i(x));
#elif defined(KERNELS_AVX2)
  const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
  const uint8_t bytes[] = {uint8_t(x[0]), uint8_t(x[1]), uint8_t(x[2]), uint8_t(x[3])};
#endif
  std::memcpy(p, &bytes, kLanes);
}

// Only some processors with AVX-512 have these, so they are assembly: the compiler then uses them nowhere else.
#if defined(KERNELS_AVX512)
constexpr bool kMayHaveDot = true;
INLINE Vec dot_bfloat16(Vec a, Vec b, Vec sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
INLINE Vec dot_int8(Vec signed_bytes, Vec unsigned_bytes, Vec sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}
INLINE void store_bfloat16(void* p, Vec x) {
  __m256i narrow;
  asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(x));
  std::memcpy(p, &narrow, sizeof narrow);
}
#else
constexpr bool kMayHaveDot = false;
Vec dot_bfloat16(Vec, Vec, Vec), dot_int8(Vec, Vec, Vec);
void store_bfloat16(void*, Vec);
#endif

template <int stride, class Lanes, size_t... lane>
INLINE Lanes swap_lanes(Lanes x, std::index_sequence<lane...>) { return Lanes{x[lane ^ stride]...}; }

// Of each run of 2 * stride lanes: the first or `second` half of `a`, and then the same half of `b`.
template <int stride, bool second, size_t... lane>
INLINE Vec halves_of(Vec a, Vec b, std::index_sequence<lane...>) {
  return Vec{(lane & stride ? b[second ? lane : lane ^ stride] : a[second ? lane ^ stride : lane])...};
}

// A square whose elements are `kLanes / count` lanes wide.
template <int count, int stride = kLanes / 2>
INLINE void transpose(Vec (&square)[count]) {
  constexpr int apart = stride * count / kLanes;
  UNROLL for (int i = 0; i < count; ++i) {
    if (i & apart) continue;
    const Vec a = square[i], b = square[i + apart];
    square[i] = halves_of<stride, false>(a, b, std::make_index_sequence<kLanes>());
    square[i + apart] = halves_of<stride, true>(a, b, std::make_index_sequence<kLanes>());
  }
  if constexpr (apart > 1) transpose<count, stride / 2>(square);
}

// Leaves the result in every lane. `combine` must give the same in any order.
template <int stride = kLanes / 2, class Lanes, class Combine>
INLINE Lanes across_lanes(Lanes x, Combine combine) {
  if constexpr (stride == 0) return x;
  else return across_lanes<stride / 2>(combine(x, swap_lanes<stride>(x, std::make_index_sequence<kLanes>())), combine);
}

// NaN stays.
INLINE Vec zero_under(float size, Vec x) { return if_less(Vec(Bits(x) & 0x7fffffff), splat(size), splat(0), x); }

// The first `count` lanes; the others hold `fill`.
INLINE Vec load_some(const float* p, i64 count, float fill = 0) {
  if (count >= kLanes) return load(p);
#if defined(KERNELS_AVX512)
  return _mm512_mask_loadu_ps(splat(fill), (1 << std::max<i64>(count, 0)) - 1, p);
#else
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? p[i] : fill;
  return load(lanes);
#endif
}

INLINE void store_some(float* p, Vec x, i64 count) {
  if (count >= kLanes) return store(p, x);
  float lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < count; ++i) p[i] = lanes[i];
}

INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 3); }
INLINE void prefetch_to_l2(const void* p) { __builtin_prefetch(p, 0, 2); }

// Makes the compiler load values again, where holding them would spill the sums.
INLINE void forget_loads() { asm("" ::: "memory"); }

// Stops the compiler from folding one load into each of several multiply-adds.
INLINE void keep_in_register([[maybe_unused]] Vec& x) {
#if defined(KERNELS_AVX512) || defined(KERNELS_AVX2)
  asm("" : "+v"(x));
#endif
}
