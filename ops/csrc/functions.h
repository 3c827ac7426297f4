// Elementary functions and reductions, written out so that no library or vector width decides a bit.

// e^x within 2 ulp. Gives 0 below `lowest`; under -87, results would be subnormal and slow.
template <int count>
INLINE void exp_each(Vec (&x)[count], float lowest = -87) {
  const Vec shift = splat(12582912.f + 127);  // leaves the biased exponent in the low bits
  Vec r[count], sum[count];
  UNROLL for (int i = 0; i < count; ++i) {
    const Vec bounded = smaller(splat(88), if_less(x[i], splat(lowest), splat(-88), x[i]));  // -88 has exponent bits of 0
    x[i] = fma(bounded, splat(1.44269504f), shift);
    const Vec n = x[i] - shift;
    r[i] = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
    sum[i] = splat(1.f / 5040);
  }
  UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    UNROLL for (int i = 0; i < count; ++i) sum[i] = fma(sum[i], r[i], splat(term));
  UNROLL for (int i = 0; i < count; ++i) x[i] = sum[i] * Vec(Bits(x[i]) << 23);
}

INLINE Vec exp(Vec x) {
  Vec one[1] = {x};
  exp_each(one);
  return one[0];
}

inline double log(double x) {
  int exponent;
  double fraction = std::frexp(x, &exponent);
  if (fraction < 0.7071) fraction *= 2, --exponent;
  const double z = (fraction - 1) / (fraction + 1);
  double series = 0;
  for (int odd = 17; odd > 0; odd -= 2) series = series * z * z + 1.0 / odd;
  return 2 * z * series + exponent * 0.6931471805599453;
}

// Near 0, where the quotient would cancel, by Cephes' polynomial.
INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec sum = splat(-5.70498872745e-3f);
  UNROLL for (float term : {2.06390887954e-2f, -5.37397155531e-2f, 1.33314422036e-1f, -3.33332819422e-1f})
    sum = fma(sum, square, splat(term));
  return if_less(square, splat(0.390625f), fma(sum * square, x, x), splat(1) - splat(2) / (exp(x + x) + splat(1)));
}

INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (splat(1) + exp(-of)); }

// The normal distribution's tail by Abramowitz and Stegun's 7.1.26, within 1e-7.
INLINE Vec gelu(Vec x) {
  const Vec z = larger(x, -x) * splat(0.70710678f), t = splat(1) / fma(z, splat(0.3275911f), splat(1));
  Vec sum = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) sum = fma(sum, t, splat(term));
  const Vec tail = splat(.5f) * sum * t * exp(-z * z);
  return x * if_less(x, splat(0), tail, splat(1) - tail);
}

INLINE Vec apply(i64 function, Vec x) {
  switch (function) {
    case kSilu: return times_sigmoid(x, x);
    case kGelu: return gelu(x);
    case kGeluTanh: return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case kQuickGelu: return times_sigmoid(x, x * splat(1.702f));
    case kRelu: return larger(splat(0), x);
    case kSquaredRelu: return larger(splat(0), x) * larger(splat(0), x);
    case kExp: return exp(x);
    case kSigmoid: return times_sigmoid(splat(1), x);
    case kTanh: return tanh(x);
    default: return x;
  }
}

INLINE Vec apply_gated(const Activation& activation, Vec gate, Vec up) {
  const Vec limit = splat(activation.clamp);
  return apply(activation.function, smaller(limit, gate)) *
         (larger(-limit, smaller(limit, up)) + splat(activation.linear_offset));
}

INLINE void scale_row(const float* x, Vec factor, i64 count, float* out) {
  i64 i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, load(x + i) * factor);
  for (; i < count; ++i) out[i] = x[i] * factor[0];
}

// Sums run in 16 lanes on every machine: element i goes to lane i % 16, and the lanes meet in a fixed tree.
constexpr int kSumLanes = 16, kSumVecs = kSumLanes / kLanes;

template <class Combine>
INLINE float fold(const float* lanes, int count, Combine combine) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[4];
  std::memcpy(quads, lanes, count * sizeof(float));
  UNROLL for (int half = count / 8; half > 0; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) quads[i] = combine(quads[i], quads[i + half]);
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

INLINE float total(const float* lanes) {
  return fold(lanes, kSumLanes, [](auto a, auto b) { return a + b; });
}

// The sum of term(i, valid lanes) over the vectors that cover [0, count). Invalid lanes must give 0.
template <class Term>
INLINE float sum_of(i64 count, Term term) {
  Vec sums[kSumVecs] = {};
  i64 i = 0;
  for (; i + kSumLanes <= count; i += kSumLanes)
    UNROLL for (int v = 0; v < kSumVecs; ++v) sums[v] += term(i + v * kLanes, kLanes);
  UNROLL for (int v = 0; v < kSumVecs; ++v)
    if (i + v * kLanes < count) sums[v] += term(i + v * kLanes, count - i - v * kLanes);
  float lanes[kSumLanes];
  UNROLL for (int v = 0; v < kSumVecs; ++v) store(lanes + v * kLanes, sums[v]);
  return total(lanes);
}

// Passes over NaNs.
INLINE float maximum(const float* x, i64 count) {
  Vec even = splat(-kInfinity), odd = even;
  i64 i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) even = larger(load(x + i), even), odd = larger(load(x + i + kLanes), odd);
  for (; i < count; i += kLanes) even = larger(load_some(x + i, count - i, -kInfinity), even);
  float lanes[kLanes];
  store(lanes, larger(even, odd));
  return fold(lanes, kLanes, [](auto a, auto b) { return a > b ? a : b; });
}
