// The gated delta net and Mamba-2: a causal convolution, a linear recurrence and a gated norm.
//
// Both go token by token, so a chunk may end anywhere and prefill has decode's bits. A head's matrix [key][value] is
// cut into tiles of columns. They are independent, fit the first-level cache, and each is one run of memory.

constexpr int kStateVecs = kRows >= 12 ? 4 : 2;  // of a tile's row; it never changes a result

inline i64 padded_values(const RecurrentShape& shape) { return round_up(shape.value_size, kPage); }

inline i64 num_tiles(const RecurrentShape& shape) {
  const i64 vecs = padded_values(shape) / kLanes;
  return vecs / kStateVecs + vecs % kStateVecs;
}

// Calls `visit(vectors in a row, first column)`. Columns that fill no whole tile have narrow ones.
template <class Visit>
INLINE void with_tile(const RecurrentShape& shape, i64 tile, Visit visit) {
  const i64 whole = padded_values(shape) / kLanes / kStateVecs;
  if (tile < whole) visit(std::integral_constant<int, kStateVecs>(), tile * kStateVecs * kLanes);
  else visit(std::integral_constant<int, 1>(), (whole * kStateVecs + tile - whole) * kLanes);
}

// The first row of each chunk, and the end.
inline std::vector<i64> chunk_starts(const StateSlots& slots, i64 rows) {
  std::vector<i64> starts;
  for (i64 row = 0; row < rows; ++row)
    if (slots.reads[row] != kNoState) starts.push_back(row);
  starts.push_back(rows);
  return starts;
}

inline float softplus(float x) { return std::max(x, 0.f) + float(log(1.0 + exp(splat(-std::abs(x)))[0])); }

inline void set_coefficients(const Convolve& op, i64 token, i64 head) {
  const float* row = op.x + token * op.width;
  const float step = softplus(row[op.first_step + head] + op.step_bias[head]);
  op.decays[token * op.shape.heads + head] = exp(-exp(splat(op.log_rates[head])) * splat(step))[0];
  op.strengths[token * op.shape.heads + head] =
      op.shape.delta ? apply(kSigmoid, splat(row[op.first_strength + head]))[0] : step;
}

inline void scale_to_length(float* x, i64 size, float length) {
  const float squares = sum_of(size, [&](i64 i, i64 n) { return load_some(x + i, n) * load_some(x + i, n); });
  scale_row(x, splat(length / std::sqrt(squares + 1e-6f)), size, x);
}

// An item is one head of queries, keys or values in one chunk.
inline void run(const Convolve& op, Worker& worker) {
  const RecurrentShape& shape = op.shape;
  const i64 kept = shape.taps - 1, blocks = 2 * shape.groups + shape.heads, channels = shape.channels;
  const i64 history_start = shape.heads * shape.key_size * padded_values(shape);
  const std::vector<i64> starts = chunk_starts(op.slots, *op.rows);
  std::vector<const float*> inputs(shape.taps);
  float* history = Worker::scratch(kept * std::max(shape.key_size, shape.value_size));
  const i64 items = (starts.size() - 1) * blocks;
  for (Range some; !(some = worker.take(items, 4)).empty();)
    for (i64 item = some.begin; item < some.end; ++item) {
      const i64 begin = starts[item / blocks], end = starts[item / blocks + 1];
      const i64 block = item % blocks, head = block - 2 * shape.groups;
      const bool is_query = block < shape.groups;
      const i64 size = head < 0 ? shape.key_size : shape.value_size;
      const i64 first = is_query   ? shape.first_query + block * size
                        : head < 0 ? shape.first_key + (block - shape.groups) * size
                                   : shape.first_value + head * size;
      const auto stored = [&](i64 slot, i64 index) {
        return op.slots.data + slot * op.slots.stride + history_start + index * channels + first;
      };
      // A copy, since the chunk may overwrite the slot that it started from.
      for (i64 index = 0; index < kept; ++index)
        if (op.slots.reads[begin] < 0) std::fill_n(history + index * size, size, 0.f);
        else std::copy_n(stored(op.slots.reads[begin], index), size, history + index * size);

      const float* x = op.x + op.first_channel + first;
      for (i64 token = begin; token < end; ++token) {
        for (i64 tap = 0, row = token - kept; tap <= kept; ++tap, ++row)
          inputs[tap] = row < begin ? history + (row - begin + kept) * size : x + row * op.width;
        float* out = op.out + token * channels + first;
        for (i64 i = 0; i < size; i += kLanes) {
          const i64 n = size - i;
          if (token + 4 < end) prefetch(x + (token + 4) * op.width + i), prefetch(out + 4 * channels + i);
          Vec sum = op.bias ? load_some(op.bias + first + i, n) : splat(0);
          for (i64 tap = 0; tap <= kept; ++tap)
            sum = fma(load_some(op.weights + tap * channels + first + i, n), load_some(inputs[tap] + i, n), sum);
          store_some(out + i, times_sigmoid(sum, sum), n);
        }
        if (head >= 0) set_coefficients(op, token, head);
        else if (shape.delta) scale_to_length(out, size, is_query ? 1.f / std::sqrt(float(size)) : 1.f);
        for (i64 index = 0; op.slots.writes[token] >= 0 && index < kept; ++index)
          std::copy_n(inputs[index + 1], size, stored(op.slots.writes[token], index));
      }
    }
}

// One head's inputs for one token, and the columns of them that a tile has.
template <int vecs>
struct TileStep {
  static constexpr i64 kWidth = vecs * kLanes;
  const float *query, *key;
  Vec decay, strength, value[vecs];

  INLINE TileStep(const RecurrentShape& shape, const ScanInputs& in, i64 token, i64 head, i64 column) {
    const float* row = in.convolved + token * shape.channels;
    const i64 group_start = head / (shape.heads / shape.groups) * shape.key_size;
    query = row + shape.first_query + group_start;
    key = row + shape.first_key + group_start;
    decay = splat(in.decays[token * shape.heads + head]);
    strength = splat(in.strengths[token * shape.heads + head]);
    const float* values = row + shape.first_value + head * shape.value_size;
    UNROLL for (int v = 0; v < vecs; ++v)
      value[v] = load_some(values + column + v * kLanes, shape.value_size - column - v * kLanes);
  }

  // The value that the state holds for this token's key.
  INLINE void recall(const float* state, i64 key_size, Vec (&recalled)[vecs]) const {
    UNROLL for (int v = 0; v < vecs; ++v) recalled[v] = splat(0);
    for (i64 n = 0; n < key_size; ++n)
      UNROLL for (int v = 0; v < vecs; ++v) recalled[v] = fma(load(state + n * kWidth + v * kLanes), splat(key[n]), recalled[v]);
  }

  template <bool delta>
  INLINE Vec error(int v, const Vec (&recalled)[vecs]) const {
    return delta ? fma(-decay, recalled[v], value[v]) : value[v];
  }

  // The next state and the output. In the same pass `recalled` becomes what `recall` would give for `next_key`.
  template <bool delta, bool prefetches = false>
  INLINE void advance(const float* from, float* to, i64 key_size, const float* next_key, Vec (&recalled)[vecs],
                      Vec (&out)[vecs]) const {
    Vec update[vecs];
    UNROLL for (int v = 0; v < vecs; ++v) {
      update[v] = strength * error<delta>(v, recalled);
      recalled[v] = out[v] = splat(0);
    }
    for (i64 n = 0; n < key_size; ++n) {
      const Vec k = splat(key[n]), q = splat(query[n]), next = splat(next_key[n]);
      UNROLL for (int v = 0; v < vecs; ++v) {
        const i64 place = n * kWidth + v * kLanes;
        if (prefetches && v * kLanes % kPage == 0) prefetch_to_l2(from + key_size * kWidth + place);
        const Vec state = fma(k, update[v], load(from + place) * decay);
        store(to + place, state);
        out[v] = fma(state, q, out[v]);
        if (delta) recalled[v] = fma(state, next, recalled[v]);
      }
    }
  }
};

template <int vecs, bool delta>
inline void scan_tile(const Scan& op, Range chunk, i64 head, i64 column, float* unsaved) {
  const RecurrentShape& shape = op.shape;
  const i64 size = shape.key_size, start = (head * padded_values(shape) + column) * size;
  const auto stored = [&](i64 slot) { return slot < 0 ? unsaved : op.slots.data + slot * op.slots.stride + start; };
  const float* from = stored(op.slots.reads[chunk.begin]);
  if (from == unsaved) std::fill_n(unsaved, size * vecs * kLanes, 0.f);
  Vec recalled[vecs] = {}, out[vecs];
  for (i64 token = chunk.begin; token < chunk.end; ++token) {
    const TileStep<vecs> step(shape, op.inputs, token, head, column);
    const float* next_key = token + 1 < chunk.end ? step.key + shape.channels : step.key;
    for (i64 i = 0; token + 2 < chunk.end && i < size; i += kPage)
      prefetch(step.query + shape.channels + i), prefetch(next_key + shape.channels + i);
    float* to = stored(op.slots.writes[token]);
    if (token > chunk.begin) {
      step.template advance<delta>(from, to, size, next_key, recalled, out);
    } else {  // decoding waits for memory, so the next tile is fetched meanwhile
      if (delta) step.recall(from, size, recalled);
      step.template advance<delta, true>(from, to, size, next_key, recalled, out);
    }
    from = to;
    float* row = op.out + (token * shape.heads + head) * shape.value_size;
    UNROLL for (int v = 0; v < vecs; ++v) {
      const i64 at = column + v * kLanes;
      store_some(row + at, op.skips ? fma(splat(op.skips[head]), step.value[v], out[v]) : out[v], shape.value_size - at);
    }
  }
}

inline void run(const Scan& op, Worker& worker) {
  const std::vector<i64> starts = chunk_starts(op.slots, *op.rows);
  const i64 tiles = num_tiles(op.shape), per_chunk = op.shape.heads * tiles, items = (starts.size() - 1) * per_chunk;
  float* unsaved = Worker::scratch(op.shape.key_size * kStateVecs * kLanes);
  for (Range some; !(some = worker.take(items, 2)).empty();)
    for (i64 item = some.begin; item < some.end; ++item) {
      const Range chunk{starts[item / per_chunk], starts[item / per_chunk + 1]};
      const i64 head = item % per_chunk / tiles;
      with_tile(op.shape, item % tiles, [&](auto vecs, i64 column) {
        if (op.shape.delta) scan_tile<decltype(vecs)::value, true>(op, chunk, head, column, unsaved);
        else scan_tile<decltype(vecs)::value, false>(op, chunk, head, column, unsaved);
      });
    }
}

inline void run(const GatedNorm& op, Worker& worker) {
  const Range items = worker.share(*op.rows * op.groups);
  for (i64 item = items.begin; item < items.end; ++item) {
    const i64 first = item % op.groups * op.size;
    const float* gate = op.gates + item / op.groups * op.gate_stride + first;
    float* x = op.x + item * op.size;
    Norm norm = op.norm;
    if (op.gates_first) norm.weight += first;
    else normalize_row(norm, x, op.size, x);
    for (i64 i = 0; i < op.size; i += kLanes)
      store_some(x + i, load_some(x + i, op.size - i) * apply(kSilu, load_some(gate + i, op.size - i)), op.size - i);
    if (op.gates_first) normalize_row(norm, x, op.size, x);
  }
}

INLINE float sum_of_lanes(Vec x) { return across_lanes(x, [&](Vec a, Vec b) { return a + b; })[0]; }

// Back through one token. `grad` is that of the state after it, and becomes that of the state before.
template <int vecs, bool delta>
INLINE void step_back(const ScanGradient& op, i64 token, i64 head, i64 column, const float* before, const float* after,
                      float* grad) {
  const RecurrentShape& shape = op.shape;
  const TileStep<vecs> step(shape, op.inputs, token, head, column);
  const i64 size = shape.key_size, entry = token * shape.heads + head, width = vecs * kLanes;
  const i64 first_value = entry * shape.value_size + column, num_values = shape.value_size - column;
  Vec of_out[vecs], of_update[vecs] = {}, of_decay[vecs] = {}, recalled[vecs] = {};
  UNROLL for (int v = 0; v < vecs; ++v) of_out[v] = load_some(op.out_grads + first_value + v * kLanes, num_values - v * kLanes);
  for (i64 n = 0; n < size; ++n) {
    const Vec q = splat(step.query[n]), k = splat(step.key[n]);
    Vec of_query = splat(0);
    UNROLL for (int v = 0; v < vecs; ++v) {
      const i64 place = n * width + v * kLanes;
      const Vec total = fma(q, of_out[v], load(grad + place)), old = load(before + place);
      store(grad + place, total);
      of_update[v] = fma(total, k, of_update[v]);
      of_decay[v] = fma(total, old, of_decay[v]);
      of_query = fma(load(after + place), of_out[v], of_query);
      if (delta) recalled[v] = fma(old, k, recalled[v]);
    }
    op.query_grads[entry * size + n] += sum_of_lanes(of_query);
  }
  Vec update[vecs], of_recalled[vecs], of_decays = splat(0), of_strength = splat(0);
  UNROLL for (int v = 0; v < vecs; ++v) {
    const Vec error = step.template error<delta>(v, recalled), of_value = step.strength * of_update[v];
    update[v] = step.strength * error;
    of_recalled[v] = -step.decay * of_value;
    of_strength += of_update[v] * error;
    of_decays += of_decay[v] - of_value * recalled[v];
    store_some(op.value_grads + first_value + v * kLanes, of_value, num_values - v * kLanes);
  }
  op.decay_grads[entry] += sum_of_lanes(of_decays);
  op.strength_grads[entry] += sum_of_lanes(of_strength);
  for (i64 n = 0; n < size; ++n) {
    const Vec k = splat(step.key[n]);
    Vec of_key = splat(0);
    UNROLL for (int v = 0; v < vecs; ++v) {
      const i64 place = n * width + v * kLanes;
      const Vec total = load(grad + place);
      of_key = fma(total, update[v], of_key);
      if (delta) of_key = fma(load(before + place), of_recalled[v], of_key);
      store(grad + place, delta ? fma(k, of_recalled[v], total * step.decay) : total * step.decay);
    }
    op.key_grads[entry * size + n] += sum_of_lanes(of_key);
  }
}

// It keeps the state at the start of each span of about sqrt(length) tokens, and all states of one span at a time.
template <int vecs, bool delta>
inline void scan_tile_back(const ScanGradient& op, i64 chunk, i64 head, i64 column) {
  const RecurrentShape& shape = op.shape;
  const i64 begin = op.starts[chunk], end = op.starts[chunk + 1], size = shape.key_size, floats = size * vecs * kLanes;
  const i64 span = std::ceil(std::sqrt(double(end - begin))), spans = ceil_div(end - begin, span);
  const i64 start = (head * padded_values(shape) + column) * size, slot = op.slots.reads[begin];
  float* edges = Worker::scratch((spans + span) * floats);
  float* inside = edges + spans * floats;
  const auto replay = [&](i64 index, float* to, i64 stride) {
    const i64 first = begin + index * span, last = std::min(end, first + span);
    const float* from = edges + index * floats;
    Vec recalled[vecs] = {}, out[vecs];
    for (i64 token = first; token < last; ++token, from = to, to += stride) {
      const TileStep<vecs> step(shape, op.inputs, token, head, column);
      if (delta && token == first) step.recall(from, size, recalled);
      step.template advance<delta>(from, to, size, token + 1 < last ? step.key + shape.channels : step.key, recalled, out);
    }
    return last - first;
  };
  if (slot < 0) std::fill_n(edges, floats, 0.f);
  else std::copy_n(op.slots.data + slot * op.slots.stride + start, floats, edges);
  for (i64 index = 0; index + 1 < spans; ++index) replay(index, edges + (index + 1) * floats, 0);

  float* grad = op.state_grads + chunk * shape.heads * padded_values(shape) * size + start;
  for (i64 index = spans - 1; index >= 0; --index)
    for (i64 i = replay(index, inside, floats) - 1; i >= 0; --i) {
      const float* before = i ? inside + (i - 1) * floats : edges + index * floats;
      step_back<vecs, delta>(op, begin + index * span + i, head, column, before, inside + i * floats, grad);
    }
}

inline void run(const ScanGradient& op, Worker& worker) {
  for (Range some; !(some = worker.take(*op.rows * op.shape.heads, 1)).empty();)
    for (i64 tile = 0; tile < num_tiles(op.shape); ++tile)
      with_tile(op.shape, tile, [&](auto vecs, i64 column) {
        const i64 chunk = some.begin / op.shape.heads, head = some.begin % op.shape.heads;
        if (op.shape.delta) scan_tile_back<decltype(vecs)::value, true>(op, chunk, head, column);
        else scan_tile_back<decltype(vecs)::value, false>(op, chunk, head, column);
      });
}
