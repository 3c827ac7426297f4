// Matrix products in bfloat16 and int8. Rows are rounded or quantized as they are packed. As in linear.h, an output
// is one chain for each leaf, and the leaves meet in a balanced tree. In int8 the chain's terms are the exact sums of
// its groups, each times its row's and its output's scale.

constexpr int kLineWords = kLine / 4;
// Before each int8 group of a tile: for each row, its scale and what cancels the 128 that the weights carry.
constexpr int kGroupHeader = (2 * kRows + kLineWords - 1) / kLineWords * kLineWords;

struct WordTile {
  const float* x;  // [leaf][group][header, [line][row][kLineWords]]
  const char* weights;
  i64 panel_bytes, leaves, leaf_words, group_words;
  float* sums;  // [level][panel][row][kPanel]
  const float* zeros;  // one level of them
  i64 panel_stride, level_stride;
  const char* ahead;  // the next panel, fetched a little by each tile
  i64 ahead_step;
};

template <class Operands, bool alone, int rows, int panels>
void multiply_words(const WordTile& tile) {
  constexpr bool is_int8 = Operands::kPerWord == 4;
  const float* x = tile.x;
  const char *weights = tile.weights, *ahead = tile.ahead;
  const i64 panel_bytes = tile.panel_bytes, ahead_step = tile.ahead_step;
  Vec sums[rows][2 * panels];
  const auto each_sum = [&](auto visit) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < 2 * panels; ++v) visit(sums[r][v], v / 2 * tile.panel_stride + r * kPanel + v % 2 * kLanes, r, v);
  };
  const auto column = [&](int v) __attribute__((always_inline)) {
    return load(reinterpret_cast<const float*>(weights + v / 2 * panel_bytes) + v % 2 * kLanes);
  };
  const auto add_word = [&](const float* word) __attribute__((always_inline)) {
    if (!alone) prefetch_to_l2(ahead), ahead += ahead_step;
    UNROLL for (int p = 0; p < panels; ++p) {
      if (alone)
        UNROLL for (int line = 0; line < kWordRow; line += kLine)
          prefetch(weights + p * panel_bytes + line + kStreamAhead * kMaxPanels / panels);
      UNROLL for (int step = 0; step < Operands::kSteps; ++step) {
        if (step) forget_loads();
        Vec first = Operands::of_column(column(2 * p), step), second = Operands::of_column(column(2 * p + 1), step);
        keep_in_register(first), keep_in_register(second);
        UNROLL for (int r = 0; r < rows; ++r) {
          const Vec value = Operands::of_row(splat(word[r * kLineWords]), step);
          sums[r][2 * p] = Operands::add(value, first, sums[r][2 * p]);
          sums[r][2 * p + 1] = Operands::add(value, second, sums[r][2 * p + 1]);
        }
      }
    }
    weights += kWordRow;
  };

  for (i64 leaf = 0; leaf < tile.leaves; ++leaf) {
    float* level = tile.sums + __builtin_popcount(leaf) * tile.level_stride;
    for (i64 done = 0; done < tile.leaf_words; done += tile.group_words) {
      const float* header = x;
      if (is_int8) x += kGroupHeader;
      each_sum([&](Vec& sum, i64, int r, int) __attribute__((always_inline)) { sum = splat(is_int8 ? header[2 * r + 1] : 0); });
      const i64 words = std::min(tile.group_words, tile.leaf_words - done);
      for (i64 left = words; left > 0; left -= kLineWords, x += rows * kLineWords)
        for (const float *word = x, *end = x + std::min<i64>(left, kLineWords); word < end; ++word) add_word(word);

      const float* earlier = done ? level : tile.zeros;
      each_sum([&](Vec& sum, i64 at, int r, int v) __attribute__((always_inline)) {
        if (!is_int8) return store(level + at, sum);
        store(level + at, fma(__builtin_convertvector(Ints(sum), Vec) * column(v), splat(header[2 * r]), load(earlier + at)));
      });
      if (is_int8) weights += kWordRow;
    }
    if (const int merges = __builtin_ctz(~leaf)) {
      forget_loads();
      each_sum([&](Vec& sum, i64 at, int, int) __attribute__((always_inline)) { sum = load(level + at); });
      for (int merge = 0; merge < merges; ++merge) {
        level -= tile.level_stride;
        each_sum([&](Vec& sum, i64 at, int, int) __attribute__((always_inline)) { sum = load(level + at) + sum; });
      }
      each_sum([&](Vec& sum, i64 at, int, int) __attribute__((always_inline)) { store(level + at, sum); });
    }
  }
}

template <class Operands, bool alone, int rows = kRows, int panels = 1>
INLINE void multiply_words(const WordTile& tile, i64 tile_rows, i64 tile_panels) {
  if constexpr (rows > (alone ? 1 : (kRows + 1) / 2))
    if (tile_rows < rows) return multiply_words<Operands, alone, rows - 1>(tile, tile_rows, tile_panels);
  if constexpr (alone && panels < kMaxPanels && rows * (panels + 1) <= kRows)
    if (tile_panels > panels) return multiply_words<Operands, alone, rows, panels + 1>(tile, tile_rows, tile_panels);
  multiply_words<Operands, alone, rows, panels>(tile);
}

template <class Operands>
class WordProduct : public ProductSchedule<WordProduct<Operands>> {
  using Schedule = ProductSchedule<WordProduct>;
  using Schedule::op_, Schedule::matrix_, Schedule::rows_, Schedule::tiles_, Schedule::tile_starts_, Schedule::group_;
  friend Schedule;
  static constexpr bool kIsInt8 = Operands::kPerWord == 4;

 public:
  WordProduct(const Linear& op, i64 threads, const int32_t* select)
      : Schedule(op, threads, select), groups_(op.matrix.inputs / op.leaves) {
    tile_.leaves = op.leaves, tile_.leaf_words = ceil_div(groups_.leaf, Operands::kPerWord);
    tile_.group_words = kIsInt8 ? groups_.size / 4 : tile_.leaf_words;
    tile_.panel_stride = std::min<i64>(*op.rows, kRows) * kPanel, tile_.level_stride = group_ * tile_.panel_stride;
    row_words_ = op.leaves * round_up(tile_.leaf_words, kLineWords);
    header_words_ = kIsInt8 ? op.leaves * groups_.count * kGroupHeader : 0;
    const i64 rows = this->block_rows(), packed_words = rows * row_words_ + ceil_div(rows, kRows) * header_words_;
    packed_ = Worker::scratch(packed_words + (1 + kTreeLevels) * tile_.level_stride);
    tile_.zeros = packed_ + packed_words;
    tile_.sums = std::fill_n(packed_ + packed_words, tile_.level_stride, 0.f);
  }

 private:
  float* packed_at(i64 tile) const { return packed_ + tile_starts_[tile] * row_words_ + tile * header_words_; }

  void pack_tile(i64 tile, const float* const* rows, i64 height) {
    float* to = packed_at(tile);
    for (i64 first = 0, leaf = groups_.leaf; first < matrix_.inputs; first += leaf) {
      if constexpr (kIsInt8) {
        for (i64 group = 0; group < groups_.count; ++group) {
          const Range inputs = groups_.inputs_of(group);
          quantize_group(rows, height, {first + inputs.begin, first + inputs.end}, to);
          to += kGroupHeader + ceil_div(inputs.size(), kLine) * height * kLineWords;
        }
      } else {
        for (i64 k = 0; k < leaf; k += 2 * kLineWords)
          for (i64 r = 0; r < height; ++r, to += kLineWords)
            Operands::store_row(to, rows[r] + first + k, std::min<i64>(2 * kLineWords, leaf - k));
      }
    }
  }

  // All rows pass through one stage before the next, so that none waits for its own peak.
  INLINE void quantize_group(const float* const* rows, i64 height, Range inputs, float* to) const {
    alignas(kLine) float transformed[kRows][kMaxGroup], peaks[kRows];
    for (i64 r = 0; r < height; ++r) peaks[r] = transform(rows[r] + inputs.begin, inputs.size(), groups_.block, transformed[r]);
    for (i64 r = 0; r < height; ++r) {
      char* lines = reinterpret_cast<char*>(to + kGroupHeader + r * kLineWords);
      Quantized quantized = quantize(transformed[r], inputs.size(), peaks[r], lines, height * kLine);
      quantized.sum *= -128;
      std::memcpy(to + 2 * r, &quantized, sizeof quantized);
    }
  }

  void stream_panels(i64 first, i64 count, i64 stride) {
    tile_.x = packed_, tile_.weights = panel_data(matrix_, first), tile_.panel_bytes = stride * panel_bytes(matrix_);
    multiply_words<Operands, true>(tile_, rows_.size(), count);
    for (i64 p = 0; p < count; ++p) write_outputs(op_, first + p * stride, rows_, tile_.sums + p * tile_.panel_stride);
  }

  void multiply_group(Range panels) {
    const i64 bytes = panel_bytes(matrix_), ahead_bytes = ceil_div(bytes, tiles_);
    tile_.ahead_step = ceil_div(ahead_bytes, tile_.leaves * tile_.leaf_words);
    for (i64 panel = panels.begin; panel < panels.end; ++panel) {
      tile_.weights = panel_data(matrix_, panel);
      for (i64 t = 0; t < tiles_; ++t) {
        const Range rows{rows_.begin + tile_starts_[t], rows_.begin + tile_starts_[t + 1]};
        tile_.x = packed_at(t), tile_.ahead = tile_.weights + bytes + t * ahead_bytes;
        prefetch_outputs(op_, panel, rows);
        multiply_words<Operands, false>(tile_, rows.size(), 1);
        write_outputs(op_, panel, rows, tile_.sums);
      }
    }
  }

  const Grouping groups_;
  WordTile tile_{};
  i64 row_words_, header_words_;
  float* packed_;
};

template <class Use>
void with_product(const Linear& op, i64 threads, const int32_t* select, Use use) {
  const auto with_words = [&](auto operands) { use(WordProduct<decltype(operands)>(op, threads, select)); };
  switch (op.matrix.precision) {
    case kFloat32: return use(Product<kFloat32>(op, threads, select));
    case kBFloat16: return use(Product<kBFloat16>(op, threads, select));
    case kFloat16: return use(Product<kFloat16>(op, threads, select));
    case kBFloat16Pairs: return with_operands<BFloat16Pairs>(op.matrix.dot, with_words);
    default: return with_operands<Int8Quads>(op.matrix.dot, with_words);
  }
}

inline void run(const Linear& op, Worker& worker) {
  with_product(op, worker.count, nullptr, [&](auto&& product) { product.run(worker); });
}

// Threads take whole heads, unless those do not go round.
inline void run(const HeadLinear& op, Worker& worker) {
  const i64 inputs = op.matrices->inputs, outputs = op.matrices->outputs, passed = op.head_size - inputs;
  const i64 x_stride = op.heads * op.head_size, stride = op.heads * (outputs + passed), panels = panel_count(*op.matrices);
  const i64 parts = std::min<i64>(ceil_div(panels, kMaxPanels), worker.count / std::gcd<i64>(op.heads, worker.count));
  for (Range taken; !(taken = worker.take(op.heads * parts, 1)).empty();) {
    const i64 head = taken.begin / parts, part = taken.begin % parts;
    const float* x = op.x + head * op.head_size;
    float* out = op.out + head * (outputs + passed);
    const Linear linear{op.rows, op.matrices[head], x, nullptr, nullptr, 1, {kIdentity}, out, x_stride, stride};
    with_product(linear, 1, nullptr, [&](auto&& product) { product.run_alone(part_of(panels, parts, part)); });
    for (i64 row = 0; row < *op.rows && part == 0; ++row)
      std::copy_n(x + row * x_stride + inputs, passed, out + row * stride + outputs);
  }
}
