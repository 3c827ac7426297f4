// The packed form of a weight matrix: panels of two vectors of outputs, each stored input by input.
//
// A gated matrix puts gate outputs in a panel's first vector and their up outputs in the second,
// so that the activation can follow the product in registers. bfloat16 interleaves the two vectors:
// a shift and a mask then widen them.

constexpr int kPanel = 2 * kLanes;

#include "word_packing.h"

inline i64 element_bytes(const Matrix& m) { return m.precision == kFloat32 ? 4 : 2; }
inline i64 panel_bytes(const Matrix& m) {
  return has_words(m) ? m.leaves * word_rows_in_leaf(m) * kWordRow : m.inputs * kPanel * element_bytes(m);
}
inline i64 panel_count(const Matrix& m) { return ceil_div(m.outputs, kPanel); }
inline char* panel_data(const Matrix& m, i64 panel) { return static_cast<char*>(m.data) + panel * panel_bytes(m); }

// The outputs that vector 0 or 1 of a panel holds, and any after them: lanes past the range's end are padding.
INLINE Range outputs_of(const Matrix& m, i64 panel, int vector) {
  if (!m.gated) return {panel * kPanel + vector * kLanes, m.outputs};
  return {vector * (m.outputs / 2) + panel * kLanes, (vector + 1) * (m.outputs / 2)};
}

template <Precision precision>
INLINE void widen(const char* weights, Vec& first, Vec& second) {
  if constexpr (precision == kFloat32) {
    first = load((const float*)weights), second = load((const float*)weights + kLanes);
  } else if constexpr (precision == kBFloat16) {
    Bits pairs;
    std::memcpy(&pairs, weights, sizeof pairs);
    first = Vec(pairs << 16), second = Vec(pairs & 0xffff0000u);
  } else {
    first = load_float16((const uint16_t*)weights), second = load_float16((const uint16_t*)weights + kLanes);
  }
}

inline int place_in_panel(const Matrix& m, int vector, int lane) {
  return m.precision == kBFloat16 ? 2 * lane + vector : vector * kLanes + lane;
}

template <class Element>
void pack_panel(const Pack& op, i64 panel) {
  const Matrix& m = op.matrix;
  Element* packed = reinterpret_cast<Element*>(panel_data(m, panel));
  constexpr i64 kStretch = 64;  // inputs at a time: their part of the panel stays in L1
  for (i64 first = 0; first < m.inputs; first += kStretch) {
    const i64 count = std::min(kStretch, m.inputs - first);
    for (int vector = 0; vector < 2; ++vector) {
      const Range outputs = outputs_of(m, panel, vector);
      const i64 end = std::min({outputs.begin + kLanes, outputs.end, op.first_row + *op.rows});
      for (i64 row = std::max(outputs.begin, op.first_row); row < end; ++row) {
        const Element* from = static_cast<const Element*>(op.source) + (row - op.first_row) * m.inputs + first;
        Element* to = packed + first * kPanel + place_in_panel(m, vector, row - outputs.begin);
        _Pragma("GCC unroll 8") for (i64 k = 0; k < count; ++k) to[k * kPanel] = from[k];
      }
    }
  }
}

inline void pack_panel_of_words(const Pack& op, i64 panel) {
  const Matrix& m = op.matrix;
  for (int vector = 0; vector < 2; ++vector) {
    const Range outputs = outputs_of(m, panel, vector);
    const i64 end = std::min({outputs.begin + kLanes, outputs.end, op.first_row + *op.rows});
    for (i64 row = std::max(outputs.begin, op.first_row); row < end; ++row) {
      char* to = panel_data(m, panel) + 4 * place_in_panel(m, vector, row - outputs.begin);
      const i64 at = (row - op.first_row) * m.inputs;
      if (m.precision == kInt8Quads) pack_quads(m, static_cast<const float*>(op.source) + at, to);
      else pack_pairs(m, static_cast<const uint16_t*>(op.source) + at, to);
    }
  }
}

inline void run(const Pack& op, Worker& worker) {
  const auto pack = has_words(op.matrix) ? pack_panel_of_words : op.matrix.precision == kFloat32 ? pack_panel<uint32_t> : pack_panel<uint16_t>;
  for (Range panels; !(panels = worker.take(panel_count(op.matrix), 4)).empty();)
    for (i64 panel = panels.begin; panel < panels.end; ++panel) pack(op, panel);
}

inline float widen_one(const char* element, i64 precision) {
  uint32_t bits = 0;
  if (precision == kFloat32) {
    std::memcpy(&bits, element, 4);
  } else {
    uint16_t halves[kLanes] = {*reinterpret_cast<const uint16_t*>(element)};
    if (precision == kFloat16) return load_float16(halves)[0];
    bits = uint32_t(halves[0]) << 16;
  }
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

// Reads rows straight from the packed form, so a tied output layer needs no second copy.
inline void run(const Embed& op, Worker& worker) {
  const Matrix& m = op.table;
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row) {
    const i64 id = op.ids[row] - op.first_id;
    float* out = op.out + row * m.inputs;
    if (id < 0 || id >= m.outputs) {
      std::fill_n(out, m.inputs, 0.f);
      continue;
    }
    const i64 within = m.gated ? id % (m.outputs / 2) : id;
    const int vector = m.gated ? id / (m.outputs / 2) : id / kLanes % 2;
    const char* element = panel_data(m, within / (m.gated ? kLanes : kPanel)) +
                          place_in_panel(m, vector, within % kLanes) * (has_words(m) ? 4 : element_bytes(m));
    if (has_words(m)) {
      m.precision == kInt8Quads ? unpack_quads(m, element, out) : unpack_pairs(m, element, out);
      continue;
    }
    for (i64 k = 0; k < m.inputs; ++k, element += kPanel * element_bytes(m))
      out[k] = widen_one(element, m.precision);
  }
}
