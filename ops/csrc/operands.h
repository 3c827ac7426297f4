// The precisions that products and attention multiply in. Each packs one or more values into a 32-bit word, and
// adds the products of two words to a sum: with the processor's dot-product instruction if `dot`, and else in
// two steps that give the same bits. Words travel as floats, whatever they hold.

struct Floats {
  using Element = float;
  static constexpr int kPerWord = 1, kSteps = 1;
  static INLINE Vec of_row(Vec word, int) { return word; }
  static INLINE Vec of_column(Vec word, int) { return word; }
  static INLINE Vec add(Vec row, Vec column, Vec sum) { return fma(row, column, sum); }
};

// vdpbf16ps is two fused multiply-adds, the odd element first. It also flushes subnormals, which other processors
// cannot imitate cheaply. So operands under 2^-56 become zero: every product, and with that every sum, is then a
// multiple of 2^-126, and none is subnormal.
constexpr float kSmallestBFloat16 = 0x1p-56f;

template <bool dot>
struct BFloat16Pairs {
  using Element = uint16_t;
  static constexpr int kPerWord = 2, kSteps = dot ? 1 : 2;
  static INLINE Vec of_row(Vec word, int step) { return dot ? word : Vec(step ? Bits(word) << 16 : Bits(word) & 0xffff0000u); }
  static INLINE Vec of_column(Vec word, int step) { return of_row(word, step); }
  static INLINE Vec add(Vec row, Vec column, Vec sum) {
    if constexpr (dot) return dot_bfloat16(row, column, sum);
    else return fma(row, column, sum);
  }

  // Rounds to nearest even. The caller knows that no value is too small.
  static INLINE void store_large(void* to, Vec x) {
    if constexpr (dot) return store_bfloat16(to, x);
    const Bits bits = Bits(x), nan = Bits(x != x);
    const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) | nan;
    typedef uint16_t Narrow __attribute__((vector_size(2 * kLanes)));
    const Narrow narrow = __builtin_convertvector(rounded >> 16, Narrow);
    std::memcpy(to, &narrow, sizeof narrow);
  }
  static INLINE void store(void* to, Vec x) { store_large(to, zero_under(kSmallestBFloat16, x)); }

  // Writes whole vectors, with zeros after `count`.
  static INLINE void store_row(void* to, const float* x, i64 count) {
    for (i64 i = 0; i < count; i += kLanes) store(static_cast<char*>(to) + 2 * i, load_some(x + i, count - i));
  }
};

// Rows are signed bytes, and columns are bytes plus 128, as vpdpbusd wants them. Sums are integers, and exact.
template <bool dot>
struct Int8Quads {
  static constexpr int kPerWord = 4, kSteps = dot ? 1 : 2;
  static INLINE Vec of_row(Vec word, int step) {
    return dot ? word : Vec(Shorts(step ? UnsignedShorts(word) << 8 : UnsignedShorts(word)) >> 8);
  }
  static INLINE Vec of_column(Vec word, int step) {
    return dot ? word : Vec(step ? UnsignedShorts(word) & 0xff : UnsignedShorts(word) >> 8);
  }
  static INLINE Vec add(Vec row, Vec column, Vec sum) {
    if constexpr (dot) return dot_int8(row, column, sum);
    sum = Vec(add_products_of_pairs(Shorts(row), Shorts(column), Ints(sum)));
    keep_in_register(sum);  // or the compiler would hold the first step's products, to add them to the second's
    return sum;
  }
};

// Calls `use` with the `Operands` that suit the processor.
template <template <bool> class Operands, class Use>
INLINE void with_operands(bool dot, Use use) {
  if constexpr (kMayHaveDot)
    if (dot) return use(Operands<true>());
  use(Operands<false>());
}
