// A group of values as 8-bit integers and one scale, for weights and activations alike.
//
// A few channels of a model's activations are far larger than the rest, and would take the whole range. So blocks
// of values first pass through a Walsh-Hadamard transform, which spreads each over its block. It is orthogonal up to
// a factor of the block's size, so a product of two transformed rows is the product of the rows (as in QuaRot,
// Ashkboos et al., 2024).

constexpr i64 kMaxBlock = 64, kMaxGroup = 256;

// How one leaf of a sum falls into groups. That depends on its size alone, so it is the same at any TP.
struct Grouping {
  explicit Grouping(i64 leaf)
      : leaf(leaf), block(std::min(kMaxBlock, leaf & -leaf)), size(round_up(ceil_div(leaf, ceil_div(leaf, kMaxGroup)), kMaxBlock)),
        count(ceil_div(leaf, size)) {}
  i64 leaf, block, size, count;
  Range inputs_of(i64 group) const { return {group * size, std::min(leaf, (group + 1) * size)}; }
};

template <int stride, size_t... lane>
INLINE Vec butterfly(Vec x, std::index_sequence<lane...> lanes) {
  return fma(x, Vec{(lane & stride ? -1.f : 1.f)...}, swap_lanes<stride>(x, lanes));
}

template <int stride = 1>
INLINE void hadamard(Vec (&x)[kMaxBlock / kLanes], i64 block) {
  if constexpr (stride < kMaxBlock) {
    if (stride >= block) return;
    constexpr int far = stride / kLanes;
    UNROLL for (int v = 0; v < kMaxBlock / kLanes; ++v) {
      if constexpr (far == 0) {
        x[v] = butterfly<stride>(x[v], std::make_index_sequence<kLanes>());
      } else if (!(v & far)) {
        const Vec first = x[v], second = x[v | far];
        x[v] = first + second, x[v | far] = first - second;
      }
    }
    hadamard<2 * stride>(x, block);
  }
}

// Fills `out` up to a multiple of kMaxBlock, with zeros after `count`. Returns the largest size, or NaN.
INLINE float transform(const float* x, i64 count, i64 block, float* out) {
  Ints peaks = {};  // as integers, sizes keep their order, and NaN is the largest
  for (i64 i = 0; i < count; i += kMaxBlock) {
    Vec values[kMaxBlock / kLanes];
    UNROLL for (int v = 0; v < kMaxBlock / kLanes; ++v) {
      const i64 at = i + v * kLanes;
      values[v] = at < count ? load_some(x + at, count - at) : splat(0);
    }
    hadamard(values, block);
    UNROLL for (int v = 0; v < kMaxBlock / kLanes; ++v) {
      store(out + i + v * kLanes, values[v]);
      const Ints sizes = Ints(values[v]) & 0x7fffffff;
      peaks = sizes > peaks ? sizes : peaks;
    }
  }
  return Vec(across_lanes(peaks, [](auto a, auto b) __attribute__((always_inline)) { return a > b ? a : b; }))[0];
}

struct Quantized {
  float scale;  // NaN if a value is not finite, so that the request fails
  int32_t sum;
};

// After `transform`. Each kMaxBlock values fill one line of `out`, and lines are `line_stride` bytes apart.
INLINE Quantized quantize(const float* transformed, i64 count, float peak, char* out, i64 line_stride) {
  const Vec inverse = splat(peak > 0x1p-100f ? 127 / peak : 0), shift = splat(12582912.f);  // leaves whole numbers
  Bits sums = {};
  for (i64 i = 0; i < count; i += kMaxBlock, out += line_stride) {
    UNROLL for (int v = 0; v < kMaxBlock; v += kLanes) {
      const Bits whole = Bits(fma(load(transformed + i + v), inverse, shift)) - Bits(shift);
      store_bytes(out + v, whole);
      sums += whole;
    }
  }
  if (!(peak < kInfinity)) return {NAN, 0};
  return {peak / 127, int32_t(across_lanes(sums, [](auto a, auto b) __attribute__((always_inline)) { return a + b; })[0])};
}
