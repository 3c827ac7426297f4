// The backward pass of training: products of plain row-major matrices, attention, norms, SwiGLU and the softmax.
// No instruction set changes a bit. The number of threads does only where the caller cuts attention into `parts`.

namespace gradients {

constexpr int kHeight = 6, kVecs = kLanes == 16 ? 4 : 2, kWidth = kVecs * kLanes;  // of a tile, in registers
constexpr i64 kMaxDepth = 256;  // terms of a sum that are added before the result goes back to memory
constexpr i64 kBand = 8 * kHeight;  // rows that are worked on together
constexpr int kLineFloats = kLine / sizeof(float);

// `op` has at most a tile of rows and columns. Each row of `b` is read to the end of its last vector.
template <int rows, int vecs>
__attribute__((noinline)) void multiply_tile(const MatrixProduct& op) {
  Vec sums[rows][vecs];
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int v = 0; v < vecs; ++v) sums[r][v] = splat(0), prefetch(op.c + r * op.c_row + v * kLanes);
  const float *a = op.a, *b = op.b;
  const i64 a_row = op.a_row, a_step = op.a_step, b_step = op.b_step;
  for (i64 left = op.depth; left > 0; --left, a += a_step, b += b_step) {
    Vec columns[vecs];
    UNROLL for (int v = 0; v < vecs; ++v) columns[v] = load(b + v * kLanes), keep_in_register(columns[v]);
    UNROLL for (int r = 0; r < rows; ++r) {
      const Vec value = splat(a[r * a_row]);
      UNROLL for (int v = 0; v < vecs; ++v) sums[r][v] = fma(value, columns[v], sums[r][v]);
    }
  }
  float* c = op.c;
  const i64 c_row = op.c_row;
  if (op.accumulate)
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < vecs; ++v) sums[r][v] += load(c + r * c_row + v * kLanes);
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int v = 0; v < vecs; ++v) store(c + r * c_row + v * kLanes, sums[r][v]);
}

template <int rows = kHeight, int vecs = kVecs>
inline void multiply_vectors(const MatrixProduct& op) {
  if constexpr (rows > 1 && vecs == kVecs)
    if (op.rows < rows) return multiply_vectors<rows - 1, vecs>(op);
  if constexpr (vecs > 1)
    if (op.columns <= (vecs - 1) * kLanes) return multiply_vectors<rows, vecs - 1>(op);
  multiply_tile<rows, vecs>(op);
}

// A tile whose rows of `c` may end inside a vector.
inline void multiply_any_tile(const MatrixProduct& op) {
  if (op.columns % kLanes == 0) return multiply_vectors(op);
  float whole[kHeight * kWidth] = {};
  MatrixProduct padded = op;
  padded.c = whole, padded.c_row = kWidth;
  for (i64 r = 0; r < op.rows && op.accumulate; ++r) std::copy_n(op.c + r * op.c_row, op.columns, whole + r * kWidth);
  multiply_vectors(padded);
  for (i64 r = 0; r < op.rows; ++r) std::copy_n(whole + r * kWidth, op.columns, op.c + r * op.c_row);
}

// For operands that are in the cache already, with whole vectors of columns.
inline void multiply_small(const MatrixProduct& op) {
  MatrixProduct tile = op;
  for (i64 column = 0; column < op.columns; column += kWidth) {
    for (i64 row = 0; row < op.rows; row += kHeight) {
      tile.a = op.a + row * op.a_row, tile.b = op.b + column, tile.c = op.c + row * op.c_row + column;
      tile.rows = op.rows - row, tile.columns = op.columns - column;
      multiply_vectors(tile);
    }
  }
}

// Fetches a rectangle of a matrix, a few cache lines at a time.
class Fetcher {
 public:
  Fetcher(const float* start, i64 runs, i64 run_floats, i64 stride, i64 turns)
      : start_(start), runs_(runs), run_floats_(run_floats), stride_(stride),
        per_turn_(ceil_div(runs * ceil_div(run_floats, kLineFloats), turns)) {}

  INLINE void turn() {
    for (i64 i = 0; i < per_turn_ && run_ < runs_; ++i) {
      prefetch_to_l2(start_ + run_ * stride_ + at_);
      if ((at_ += kLineFloats) >= run_floats_) at_ = 0, ++run_;
    }
  }

 private:
  const float* start_;
  i64 runs_, run_floats_, stride_, per_turn_, run_ = 0, at_ = 0;
};

// One thread's rectangle of a product. A block of `b` is packed to stay in L2, and bands of `a` pass by it.
inline void multiply_block(const MatrixProduct& op, Range rows, Range columns) {
  const i64 tiles = ceil_div(columns.size(), kWidth), chunks = std::max<i64>(1, ceil_div(op.depth, kMaxDepth));
  float* packed_b = Worker::scratch(kMaxDepth * (tiles * kWidth + kBand));
  float* packed_a = packed_b + kMaxDepth * tiles * kWidth;
  const bool transposed = op.a_step != 1;  // then `a_row` is 1
  for (i64 chunk = 0; chunk < chunks; ++chunk) {
    const Range terms = part_of(op.depth, chunks, chunk);
    const i64 depth = terms.size();
    for (i64 k = 0; k < depth; ++k) {
      const float* from = op.b + (terms.begin + k) * op.b_step + columns.begin;
      for (i64 at = 0; at < columns.size(); at += kLanes) {
        if (k + 4 < depth) prefetch(from + 4 * op.b_step + at);
        store(packed_b + (at / kWidth * depth + k) * kWidth + at % kWidth, load_some(from + at, columns.size() - at));
      }
    }
    for (i64 first = rows.begin; first < rows.end; first += kBand) {
      const i64 height = std::min(kBand, rows.end - first), next = std::min(kBand, rows.end - first - height);
      const float* a = op.a + first * op.a_row + terms.begin * op.a_step;
      for (i64 k = 0; k < depth && transposed; ++k) {
        i64 r = 0;
        for (; r + kHeight <= height; r += kHeight)
          std::memcpy(packed_a + r * depth + k * kHeight, a + k * op.a_step + r, kHeight * sizeof(float));
        if (r < height) std::copy_n(a + k * op.a_step + r, height - r, packed_a + r * depth + k * kHeight);
      }
      const i64 turns = tiles * ceil_div(height, kHeight);
      Fetcher ahead = transposed ? Fetcher(a + height, next ? depth : 0, next, op.a_step, turns)
                                 : Fetcher(a + height * op.a_row, next, depth, op.a_row, turns);
      MatrixProduct tile = op;
      tile.depth = depth, tile.b_step = kWidth, tile.accumulate = op.accumulate || chunk > 0;
      if (transposed) tile.a_step = kHeight;
      for (i64 r = 0; r < height; r += kHeight) {
        tile.a = transposed ? packed_a + r * depth : a + r * op.a_row;
        tile.rows = std::min<i64>(kHeight, height - r);
        for (i64 at = 0; at < columns.size(); at += kWidth) {
          tile.b = packed_b + at * depth, tile.c = op.c + (first + r) * op.c_row + columns.begin + at;
          tile.columns = std::min<i64>(kWidth, columns.size() - at);
          ahead.turn();
          multiply_any_tile(tile);
        }
      }
    }
  }
}

inline void run(const MatrixProducts& op, Worker& worker) {
  struct Block {
    i64 product;
    Range rows, columns;
  };
  const auto cost = [](const MatrixProduct& p) { return double(p.rows) * p.columns * (p.depth + kHeight); };
  double total = 0;
  for (i64 i = 0; i < *op.rows; ++i) total += cost(op.products[i]);
  const i64 most_tiles = std::max<i64>(1, l2_cache_bytes() * 5 / 8 / (kMaxDepth * kWidth * sizeof(float)));
  std::vector<Block> blocks;
  for (i64 i = 0; i < *op.rows; ++i) {
    const MatrixProduct& p = op.products[i];
    if (!p.rows || !p.columns || (!p.depth && p.accumulate)) continue;
    const i64 threads = std::ceil(cost(p) / total * worker.count), tiles = ceil_div(p.columns, kWidth);
    // Each block packs its own columns of `b`, so tall blocks are the cheapest.
    const i64 bands = ceil_div(p.rows, kBand), fewest = ceil_div(tiles, most_tiles);
    const i64 across = std::min(tiles, std::max(fewest, ceil_div(threads, ceil_div(bands, 4))));
    const bool balanced = across % threads == 0 || across > 8 * threads;
    const i64 down = balanced ? 1 : std::min(bands, threads / std::gcd(threads, across));
    for (i64 y = 0; y < down; ++y) {
      for (i64 x = 0; x < across; ++x) {
        const Range rows = part_of(ceil_div(p.rows, kHeight), down, y), columns = part_of(tiles, across, x);
        blocks.push_back({i, {rows.begin * kHeight, std::min(p.rows, rows.end * kHeight)},
                          {columns.begin * kWidth, std::min(p.columns, columns.end * kWidth)}});
      }
    }
  }
  for (Range taken; !(taken = worker.take(blocks.size(), 1)).empty();) {
    const Block& block = blocks[taken.begin];
    multiply_block(op.products[block.product], block.rows, block.columns);
  }
}

// One key-value group's gradients, from every `parts`-th band of queries. Scores exist for one band at a time.
class AttentionBackward {
 public:
  AttentionBackward(const AttentionGradient& op, i64 group, i64 part)
      : op_(op), group_(group), part_(part), size_(op.head_size), padded_(round_up(size_, kSumLanes)),
        band_tokens_(std::max<i64>(1, kBand / op.heads)), band_rows_(band_tokens_ * op.heads),
        planes_(op.softcap ? 3 : 2) {
    i64 longest = 0;
    for (i64 s = 0; s < *op.rows; ++s) longest = std::max<i64>(longest, op.starts[s + 1] - op.starts[s]);
    const i64 length = round_up(longest, kKeys), seen = op.window ? std::min(length, op.window + band_tokens_ + 2 * kKeys) : length;
    float* next = Worker::scratch(5 * length * padded_ + band_rows_ * (planes_ * seen + 3 * padded_ + 3 * kSumLanes));
    const auto carve = [&](i64 floats) { return std::exchange(next, next + floats); };
    for (float** each : {&keys_, &key_columns_, &value_columns_, &key_grads_, &value_grads_}) *each = carve(length * padded_);
    for (float** each : {&queries_, &out_grads_, &query_grads_}) *each = carve(band_rows_ * padded_);
    for (float** each : {&peaks_, &totals_, &dots_}) *each = carve(band_rows_ * kSumLanes);
    scores_ = carve(planes_ * band_rows_ * seen);
  }

  void run() {
    for (i64 s = 0, band = 0; s < *op_.rows; ++s) {
      const i64 length = op_.starts[s + 1] - op_.starts[s];
      for (i64 first = op_.shared[s]; first < length; first += band_tokens_) {
        if (band++ % op_.parts != part_) continue;
        hold(op_.tokens + op_.starts[s], length);
        differentiate({first, std::min(length, first + band_tokens_)});
      }
    }
    hold(nullptr, 0);
  }

 private:
  static constexpr i64 kKeys = 64;  // in a panel

  // Make these the keys at hand. A prefix in common with the last ones stays, and the others' gradients go out.
  void hold(const int32_t* tokens, i64 length) {
    if (tokens == tokens_) return;
    i64 common = 0;
    while (common < std::min(length, length_) && tokens[common] == tokens_[common]) ++common;
    for (i64 at = common; at < length_; ++at) {
      const i64 to = ((tokens_[at] * op_.groups + group_) * op_.parts + part_) * size_;
      rotate(key_grads_ + at * padded_, tokens_[at], -1);
      add(key_grads_ + at * padded_, op_.key_grads + to), add(value_grads_ + at * padded_, op_.value_grads + to);
    }
    tokens_ = tokens, length_ = length;
    for (i64 at = common; at < length; ++at) {
      const i64 from = (tokens[at] * op_.groups + group_) * size_, column = at / kKeys * kKeys * padded_ + at % kKeys;
      float* key = keys_ + at * padded_;
      copy_padded(op_.keys + from, key);
      rotate(key, tokens[at], 1);
      for (i64 c = 0; c < size_; ++c)
        key_columns_[column + c * kKeys] = key[c], value_columns_[column + c * kKeys] = op_.values[from + c];
      std::fill_n(key_grads_ + at * padded_, padded_, 0.f), std::fill_n(value_grads_ + at * padded_, padded_, 0.f);
    }
  }

  Range visible_to(i64 position) const {
    if (!op_.causal) return {0, length_};
    return {op_.window ? std::max<i64>(0, position + 1 - op_.window) : 0, position + 1};
  }
  i64 head_of(Range band, i64 row) const {
    return (tokens_[band.begin + row / op_.heads] * op_.groups + group_) * op_.heads + row % op_.heads;
  }
  float sink_of(i64 row) const { return op_.sinks ? op_.sinks[group_ * op_.heads + row % op_.heads] : -kInfinity; }

  void differentiate(Range band) {
    const i64 rows = band.size() * op_.heads;
    const Range seen{visible_to(band.begin).begin / kKeys * kKeys, visible_to(band.end - 1).end};
    // A panel has the band's scores for some keys, then the gradients of their weights, and then any cap's slopes.
    const auto each_panel = [&](auto visit) __attribute__((always_inline)) {
      float* panel = scores_;
      for (i64 first = seen.begin; first < seen.end; first += kKeys, panel += planes_ * rows * kKeys)
        visit(first, panel, panel + rows * kKeys);
    };
    for (i64 row = 0; row < rows; ++row) {
      float* query = queries_ + row * padded_;
      copy_padded(op_.queries + head_of(band, row) * size_, query);
      rotate(query, tokens_[band.begin + row / op_.heads], 1);
      scale_row(query, splat(op_.scale), padded_, query);
      copy_padded(op_.out_grads + head_of(band, row) * size_, out_grads_ + row * padded_);
      std::fill_n(peaks_ + row * kSumLanes, kSumLanes, sink_of(row));
    }
    std::fill_n(totals_, rows * kSumLanes, 0.f), std::fill_n(dots_, rows * kSumLanes, 0.f);

    each_panel([&](i64 first, float* scores, float* grads) {
      multiply_small({queries_, key_columns_ + first * padded_, scores, rows, kKeys, size_, padded_, 1, kKeys, kKeys, 0});
      multiply_small({out_grads_, value_columns_ + first * padded_, grads, rows, kKeys, size_, padded_, 1, kKeys, kKeys, 0});
      const bool all_visible = first >= visible_to(band.end - 1).begin && first + kKeys <= visible_to(band.begin).end;
      for (i64 row = 0; row < rows; ++row, scores += kKeys, grads += kKeys) {
        if (op_.softcap) cap(scores, grads + rows * kKeys);
        if (!all_visible) {
          const Range visible = visible_to(band.begin + row / op_.heads);
          const i64 begin = std::clamp<i64>(visible.begin - first, 0, kKeys), end = std::clamp<i64>(visible.end - first, 0, kKeys);
          std::fill(scores, scores + begin, -kInfinity), std::fill(scores + end, scores + kKeys, -kInfinity);
          std::fill(grads, grads + begin, 0.f), std::fill(grads + end, grads + kKeys, 0.f);
        }
        Vec peak = load(peaks_ + row * kSumLanes);
        UNROLL for (int at = 0; at < kKeys; at += kLanes) peak = larger(load(scores + at), peak);
        store(peaks_ + row * kSumLanes, peak);
      }
    });
    for (i64 row = 0; row < rows; ++row) peaks_[row * kSumLanes] = maximum(peaks_ + row * kSumLanes, kLanes);

    each_panel([&](i64, float* scores, float* grads) {
      for (i64 row = 0; row < rows; ++row) {
        for (i64 first = row * kKeys; first < (row + 1) * kKeys; first += 4 * kLanes) {
          Vec weights[4];
          UNROLL for (int v = 0; v < 4; ++v) weights[v] = load(scores + first + v * kLanes) - splat(peaks_[row * kSumLanes]);
          exp_each(weights);
          UNROLL for (int v = 0; v < 4; ++v) {
            const i64 lane = row * kSumLanes + v % kSumVecs * kLanes;
            store(scores + first + v * kLanes, weights[v]);
            store(totals_ + lane, load(totals_ + lane) + weights[v]);
            store(dots_ + lane, fma(weights[v], load(grads + first + v * kLanes), load(dots_ + lane)));
          }
        }
      }
    });
    for (i64 row = 0; row < rows; ++row) {
      const i64 at = row * kSumLanes;
      const float sink = exp(splat(sink_of(row) - peaks_[at]))[0];
      totals_[at] = 1 / (total(totals_ + at) + sink);
      dots_[at] = total(dots_ + at) * totals_[at];
      if (op_.sink_grads) op_.sink_grads[head_of(band, row)] = -sink * totals_[at] * dots_[at];
    }

    each_panel([&](i64 first, float* weights, float* grads) {
      for (i64 row = 0; row < rows; ++row) {
        const Vec share = splat(totals_[row * kSumLanes]), mean = splat(dots_[row * kSumLanes]);
        for (i64 at = row * kKeys; at < (row + 1) * kKeys; at += kLanes) {
          // Weights too small to matter would make subnormal products, which are slow.
          const Vec weight = if_less(load(weights + at), splat(0x1p-50f), splat(0), load(weights + at) * share);
          const Vec grad = weight * (load(grads + at) - mean);
          store(weights + at, weight), store(grads + at, op_.softcap ? grad * load(grads + rows * kKeys + at) : grad);
        }
      }
      const i64 count = std::min(kKeys, seen.end - first), at = first * padded_;
      multiply_small({weights, out_grads_, value_grads_ + at, count, padded_, rows, 1, kKeys, padded_, padded_, 1});
      multiply_small({grads, queries_, key_grads_ + at, count, padded_, rows, 1, kKeys, padded_, padded_, 1});
      multiply_small({grads, keys_ + at, query_grads_, rows, padded_, count, kKeys, 1, padded_, padded_, first > seen.begin});
    });
    for (i64 row = 0; row < rows; ++row) {
      rotate(query_grads_ + row * padded_, tokens_[band.begin + row / op_.heads], -1);
      scale_row(query_grads_ + row * padded_, splat(op_.scale), size_, op_.query_grads + head_of(band, row) * size_);
    }
  }

  // One row of a panel. Keys past the sequence's end may give NaN, which a weight of 0 would not hide in a slope.
  void cap(float* scores, float* slopes) const {
    for (int at = 0; at < kKeys; at += kLanes) {
      const Vec bounded = tanh(load(scores + at) * splat(1 / op_.softcap));
      store(scores + at, bounded * splat(op_.softcap));
      store(slopes + at, larger(fma(-bounded, bounded, splat(1)), splat(0)));
    }
  }

  void copy_padded(const float* from, float* to) const { std::fill(std::copy_n(from, size_, to), to + padded_, 0.f); }

  void add(const float* from, float* to) const {
    for (i64 i = 0; i < size_; i += kLanes) store_some(to + i, load_some(to + i, size_ - i) + load(from + i), size_ - i);
  }

  // RoPE, or with a `sign` of -1 its transpose.
  void rotate(float* head, i64 token, float sign) const {
    if (!op_.cos_sin) return;
    const i64 pairs = op_.pairs;
    const float *cosines = op_.cos_sin + token * 2 * pairs, *sines = cosines + pairs;
    for (i64 i = 0; i < pairs && op_.interleaved; ++i) {
      volatile float a = head[2 * i], b = head[2 * i + 1];  // as in rowwise.h
      head[2 * i] = a * cosines[i] - b * (sign * sines[i]);
      head[2 * i + 1] = b * cosines[i] + a * (sign * sines[i]);
    }
    for (i64 i = 0; i < pairs && !op_.interleaved; i += kLanes) {
      const i64 n = pairs - i;
      const Vec a = load_some(head + i, n), b = load_some(head + pairs + i, n);
      const Vec cosine = load_some(cosines + i, n), sine = load_some(sines + i, n) * splat(sign);
      store_some(head + i, a * cosine - b * sine, n), store_some(head + pairs + i, b * cosine + a * sine, n);
    }
  }

  const AttentionGradient& op_;
  const i64 group_, part_, size_, padded_, band_tokens_, band_rows_, planes_;
  const int32_t* tokens_ = nullptr;
  i64 length_ = 0;
  float *keys_, *key_grads_, *value_grads_;  // [position][padded size]
  float *key_columns_, *value_columns_;  // [panel][padded size][kKeys]
  float *queries_, *out_grads_, *query_grads_, *peaks_, *totals_, *dots_, *scores_;
};

inline void run(const AttentionGradient& op, Worker& worker) {
  for (Range taken; !(taken = worker.take(op.groups * op.parts, 1)).empty();)
    AttentionBackward(op, taken.begin / op.parts, taken.begin % op.parts).run();
}

inline void run(const NormGradient& op, Worker& worker) {
  const i64 width = op.width;
  for (Range taken; !(taken = worker.take(op.parts, 1)).empty();) {
    const Range rows = part_of(*op.rows, op.parts, taken.begin);
    for (i64 row = rows.begin; row < rows.end; ++row) {
      const float *x = op.x + row * width, *grad = op.grad + row * width;
      const auto mean_of = [&](auto term) __attribute__((always_inline)) { return sum_of(width, term) / width; };
      const float mean = op.norm.centered ? mean_of([&](i64 i, i64 n) { return load_some(x + i, n); }) : 0.f;
      const auto deviation = [&](i64 i, i64 n) { return load_some(x + i, n, mean) - splat(mean); };
      const auto weighted = [&](i64 i, i64 n) {
        const Vec plain = load_some(grad + i, n);
        return op.norm.weight ? plain * (load_some(op.norm.weight + i, n) + splat(op.norm.weight_offset)) : plain;
      };
      const float variance = mean_of([&](i64 i, i64 n) { return deviation(i, n) * deviation(i, n); }) + float(op.norm.epsilon);
      const Vec along = splat(mean_of([&](i64 i, i64 n) { return weighted(i, n) * deviation(i, n); }) / variance);
      const Vec scale = splat(1 / std::sqrt(variance)), shift = splat(op.norm.centered ? mean_of(weighted) : 0.f);
      for (i64 i = 0; i < width; i += kLanes) {
        const i64 n = width - i;
        store_some(op.out + row * width + i, (weighted(i, n) - shift - deviation(i, n) * along) * scale, n);
        if (!op.weight_grads) continue;
        float* sums = op.weight_grads + taken.begin * width + i;
        store_some(sums, fma(load_some(grad + i, n), deviation(i, n) * scale, load_some(sums, n)), n);
      }
    }
  }
}

inline void run(const SwigluGradient& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row) {
    for (i64 i = 0; i < op.width; i += kLanes) {
      const i64 n = op.width - i, at = 2 * row * op.width + i;
      const Vec gate = load_some(op.x + at, n), up = load_some(op.x + at + op.width, n);
      const Vec sigmoid = splat(1) / (splat(1) + exp(-gate)), grad = load_some(op.grad + row * op.width + i, n) * sigmoid;
      store_some(op.out + at, grad * up * fma(gate, splat(1) - sigmoid, splat(1)), n);
      store_some(op.out + at + op.width, grad * gate, n);
    }
  }
}

// Scaled logits below the peak. The floor has a weight of 0, and keeps 0 times minus infinity out of the entropy.
INLINE Vec gaps(const float* logits, i64 count, float peak, float scale) {
  return larger(splat(-100), (load_some(logits, count, -kInfinity) - splat(peak)) * splat(scale));
}

inline void run(const SoftmaxStatistics& op, Worker& worker) {
  constexpr i64 kRun = 512;  // token ids that are summed in float32
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row) {
    const float* logits = op.logits + row * op.width;
    const float peak = maximum(logits, op.vocab_size);
    double mass = 0, moment = 0;
    for (i64 first = 0; first < op.vocab_size; first += kRun) {
      float products[kRun];
      const i64 count = std::min(kRun, op.vocab_size - first);
      mass += sum_of(count, [&](i64 i, i64 n) {
        const Vec gap = gaps(logits + first + i, n, peak, op.scale), weight = exp(gap);
        store(products + i, weight * gap);
        return weight;
      });
      moment += sum_of(count, [&](i64 i, i64) { return load(products + i); });
    }
    const double log_mass = log(mass);
    op.out[3 * row] = peak, op.out[3 * row + 1] = log_mass, op.out[3 * row + 2] = log_mass - moment / mass;
  }
}

inline void run(const SoftmaxGradient& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row) {
    const float *logits = op.logits + row * op.width, *terms = op.terms + 4 * row;
    float* out = op.out + row * op.width;
    for (i64 i = 0; i < op.vocab_size; i += kLanes) {
      const i64 n = op.vocab_size - i;
      const Vec log_prob = gaps(logits + i, n, terms[0], op.scale) - splat(terms[1]);
      const Vec prob = if_less(log_prob, splat(-50), splat(0), exp(log_prob));  // no subnormals for the next products
      store_some(out + i, prob * fma(log_prob, splat(terms[3]), splat(terms[2])), n);
    }
    std::fill(out + op.vocab_size, out + op.width, 0.f);
  }
}

}  // namespace gradients

using gradients::run;
