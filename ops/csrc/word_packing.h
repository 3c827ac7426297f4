// The packed form of a matrix for bfloat16 and int8 products. A panel has the outputs of packing.h, and holds,
// leaf by leaf, one row of words for every two or four inputs. In int8, a row of scales follows each group.

constexpr i64 kWordRow = 4 * kPanel;  // bytes

inline bool has_words(const Matrix& m) { return m.precision == kBFloat16Pairs || m.precision == kInt8Quads; }

inline i64 word_rows_in_leaf(const Matrix& m) {
  const i64 leaf = m.inputs / m.leaves;
  return m.precision == kBFloat16Pairs ? ceil_div(leaf, 2) : ceil_div(leaf, 4) + Grouping(leaf).count;
}

// One output's words, which are kWordRow bytes apart. `row` is bfloat16.
inline void pack_pairs(const Matrix& m, const uint16_t* row, char* to) {
  const i64 leaf = m.inputs / m.leaves;
  const auto kept = [](uint16_t value) -> uint32_t { return (value & 0x7fff) < (127 - 56) << 7 ? 0 : value; };  // kSmallestBFloat16
  for (const uint16_t* end = row + m.inputs; row < end; row += leaf) {
    for (i64 k = 0; k < leaf; k += 2, to += kWordRow) {
      const uint32_t word = kept(row[k]) | (k + 1 < leaf ? kept(row[k + 1]) << 16 : 0);
      std::memcpy(to, &word, 4);
    }
  }
}

inline void unpack_pairs(const Matrix& m, const char* from, float* row) {
  const i64 leaf = m.inputs / m.leaves;
  for (const float* end = row + m.inputs; row < end; row += leaf, from += ceil_div(leaf, 2) * kWordRow) {
    for (i64 k = 0; k < leaf; ++k) {
      uint16_t halves[2] = {};
      std::memcpy(halves + 1, from + k / 2 * kWordRow + k % 2 * 2, 2);
      std::memcpy(row + k, halves, 4);
    }
  }
}

inline void pack_quads(const Matrix& m, const float* row, char* to) {
  const Grouping groups(m.inputs / m.leaves);
  for (const float* end = row + m.inputs; row < end; row += groups.leaf) {
    for (i64 group = 0; group < groups.count; ++group, to += kWordRow) {
      const Range inputs = groups.inputs_of(group);
      uint32_t words[kMaxGroup / 4];
      float transformed[kMaxGroup];
      const float peak = transform(row + inputs.begin, inputs.size(), groups.block, transformed);
      const Quantized quantized = quantize(transformed, inputs.size(), peak, reinterpret_cast<char*>(words), kMaxBlock);
      for (i64 k = 0; 4 * k < inputs.size(); ++k, to += kWordRow) std::memcpy(to, &(words[k] ^= 0x80808080u), 4);
      const float scale = quantized.scale / groups.block;
      std::memcpy(to, &scale, 4);
    }
  }
}

inline void unpack_quads(const Matrix& m, const char* from, float* row) {
  const Grouping groups(m.inputs / m.leaves);
  for (const float* end = row + m.inputs; row < end; row += groups.leaf) {
    for (i64 group = 0; group < groups.count; ++group, from += kWordRow) {
      const Range inputs = groups.inputs_of(group);
      float whole[kMaxGroup], restored[kMaxGroup], scale;
      for (i64 k = 0; k < inputs.size(); ++k) whole[k] = uint8_t(from[k / 4 * kWordRow + k % 4]) - 128;
      from += ceil_div(inputs.size(), 4) * kWordRow;
      std::memcpy(&scale, from, 4);
      transform(whole, inputs.size(), groups.block, restored);  // it is its own inverse
      scale_row(restored, splat(scale), inputs.size(), row + inputs.begin);
    }
  }
}
