// Matrix products. Every output is one chain of fused multiply-adds in input order for each leaf,
// and the leaves are added in a balanced tree. Tiles, chunks and threads only decide who runs which chain.

constexpr int kQuad = 4;  // the packed activations keep this many inputs of a row together
constexpr int kMaxPanels = 4;
constexpr i64 kMaxChunk = kLanes == 16 ? 256 : 320;  // inputs: a widened chunk of one panel stays in L1
constexpr i64 kMaxBlockRows = 264;
// Finished subtrees wait on a stack, like the bits of a counter: leaf n is summed at level popcount(n),
// and then joins as many of them as n has trailing ones, which is ctz(~n).
constexpr int kTreeLevels = 4;  // partial sums that 8 leaves need at once
constexpr int kStreamAhead = kLanes == 16 ? 1536 : 512;  // bytes. On Zen 5, less leaves a few rows waiting for memory

struct Tile {
  const float* x;  // [inputs / kQuad][rows][kQuad]
  const char* weights;
  i64 inputs, panel_bytes;
  float* widened;  // where the first tile of a block leaves the weights for the others
  float* sums;  // [level][panel][row][kPanel], at the level of this leaf
  i64 panel_stride, level_stride;
  bool resume;  // continue the chains in `sums`
  int merges;  // finished subtrees to add, when the leaf ends here
  const char* ahead;  // the next chunk's weights, fetched a little by each tile
  i64 ahead_step;
};

enum Role {
  kAlone,  // the only tile: bound by memory, so it reads several panels at once
  kFirst,  // of several: it also widens the weights to float32 for the others
  kLater,
};

template <Precision precision, Role role, int rows, int panels>
void multiply_tile(const Tile& tile) {
  constexpr i64 step = kPanel * (precision == kFloat32 ? 4 : 2);
  Vec sums[rows][2 * panels];
  const auto each_sum = [&](auto visit) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < 2 * panels; ++v) visit(sums[r][v], v / 2 * tile.panel_stride + r * kPanel + v % 2 * kLanes);
  };
  float* level = tile.sums;
  if (tile.resume) each_sum([&](Vec& sum, i64 at) __attribute__((always_inline)) { sum = load(level + at); });
  else each_sum([](Vec& sum, i64) __attribute__((always_inline)) { sum = splat(0); });

  const float* x = tile.x;
  const char *weights = tile.weights, *ahead = tile.ahead;
  float* widened = tile.widened;
  const i64 panel_bytes = tile.panel_bytes, ahead_step = tile.ahead_step;
  const auto add_input = [&](int k) __attribute__((always_inline)) {
    UNROLL for (int p = 0; p < panels; ++p) {
      const char* at = weights + p * panel_bytes + k * step;
      if (role == kAlone)
        UNROLL for (int line = 0; line < step; line += kLine)
          if (k * step % kLine == 0) prefetch(at + line + kStreamAhead * kMaxPanels / panels);
      Vec first, second;
      widen<precision>(at, first, second);
      if (role == kFirst) store(widened + k * kPanel, first), store(widened + k * kPanel + kLanes, second);
      UNROLL for (int r = 0; r < rows; ++r) {
        const Vec value = splat(x[r * kQuad + k]);
        sums[r][2 * p] = fma(value, first, sums[r][2 * p]);
        sums[r][2 * p + 1] = fma(value, second, sums[r][2 * p + 1]);
      }
    }
  };
  for (i64 quads = tile.inputs / kQuad; quads > 0; --quads) {
    UNROLL for (int k = 0; k < kQuad; ++k) {
      if (role != kAlone && k % 2 == 0) prefetch_to_l2(ahead), ahead += ahead_step;
      add_input(k);
    }
    x += rows * kQuad, weights += kQuad * step, widened += kQuad * kPanel;
  }
  for (i64 left = tile.inputs % kQuad; left > 0; --left) add_input(0), ++x, weights += step, widened += kPanel;

  for (int merge = 0; merge < tile.merges; ++merge) {
    level -= tile.level_stride;
    each_sum([&](Vec& sum, i64 at) __attribute__((always_inline)) { sum = load(level + at) + sum; });
  }
  each_sum([&](Vec& sum, i64 at) __attribute__((always_inline)) { store(level + at, sum); });
}

template <Precision precision, Role role, int rows = kRows, int panels = 1>
INLINE void multiply(const Tile& tile, i64 tile_rows, i64 tile_panels) {
  if constexpr (rows > (role == kAlone ? 1 : (kRows + 1) / 2))
    if (tile_rows < rows) return multiply<precision, role, rows - 1>(tile, tile_rows, tile_panels);
  if constexpr (role == kAlone && panels < kMaxPanels && rows * (panels + 1) <= kRows)
    if (tile_panels > panels) return multiply<precision, role, rows, panels + 1>(tile, tile_rows, tile_panels);
  multiply_tile<precision, role, rows, panels>(tile);
}

INLINE i64 out_stride(const Linear& op) {
  return op.out_stride ? op.out_stride : op.matrix.outputs / (op.activation.gated ? 2 : 1);
}

// Add the bias, apply the activation, add the residual and write `rows` of one panel.
template <bool whole, bool gated, class Apply>
INLINE void write_outputs(const Linear& op, i64 panel, Range rows, const float* sums, Apply apply) {
  const Range outputs[2] = {outputs_of(op.matrix, panel, 0), outputs_of(op.matrix, panel, 1)};
  const i64 width = out_stride(op);
  const i64 lanes[2] = {whole ? kLanes : outputs[0].size(), whole ? kLanes : outputs[1].size()};
  const float* residual = op.residual;
  float* out = op.out;
  Vec biases[2] = {splat(-0.f), splat(-0.f)};  // adding -0 changes no bit
  UNROLL for (int v = 0; v < 2; ++v)
    if (op.bias) biases[v] = load_some(op.bias + outputs[v].begin, lanes[v]);
  for (i64 row = rows.begin; row < rows.end; ++row, sums += kPanel) {
    Vec y[2] = {load(sums) + biases[0], load(sums + kLanes) + biases[1]};
    apply(y);
    UNROLL for (int v = 0; v < (gated ? 1 : 2); ++v) {
      const i64 at = row * width + outputs[v].begin;
      store_some(out + at, residual ? load_some(residual + at, lanes[v]) + y[v] : y[v], lanes[v]);
    }
  }
}

inline void write_outputs(const Linear& op, i64 panel, Range rows, const float* sums) {
  const Activation activation = op.activation;
  const auto each = [&](Vec* y) __attribute__((always_inline)) {
    y[0] = apply(activation.function, y[0]), y[1] = apply(activation.function, y[1]);
  };
  const auto gate = [&](Vec* y) __attribute__((always_inline)) { y[0] = apply_gated(activation, y[0], y[1]); };
  if (outputs_of(op.matrix, panel, 1).size() < kLanes) {
    activation.gated ? write_outputs<false, true>(op, panel, rows, sums, gate)
                     : write_outputs<false, false>(op, panel, rows, sums, each);
  } else if (activation.gated) {
    write_outputs<true, true>(op, panel, rows, sums, gate);
  } else if (activation.function == kIdentity) {
    write_outputs<true, false>(op, panel, rows, sums, [](Vec*) {});
  } else {
    write_outputs<true, false>(op, panel, rows, sums, each);
  }
}

// Each row's outputs lie far from the next row's, so the hardware would fetch none of them in time.
INLINE void prefetch_outputs(const Linear& op, i64 panel, Range rows) {
  const i64 width = out_stride(op), first = outputs_of(op.matrix, panel, 0).begin;
  for (i64 row = rows.begin; row < rows.end; ++row)
    UNROLL for (int line = 0; line < kPanel; line += kLine / 4) prefetch(op.out + row * width + first + line);
}

// One thread's part of a product: it packs a block of rows, and multiplies it by groups of panels.
// `Arithmetic` supplies `pack_tile`, `multiply_group` and `stream_panels`.
template <class Arithmetic>
class ProductSchedule {
 public:
  // With `select`, row i of the product reads row `select[i]` of `op.x`.
  ProductSchedule(const Linear& op, i64 threads, const int32_t* select) : op_(op), matrix_(op.matrix), select_(select) {
    const i64 rows = *op.rows;
    blocks_ = ceil_div(rows, kMaxBlockRows);
    // Threads that have rows of their own share no activations, and round or quantize only those. But each then reads
    // all the weights, for which only a few threads have the bandwidth.
    const i64 own_rows = has_words(matrix_) && threads <= 4 ? 32 : kMaxBlockRows / 3;
    if (rows >= threads * own_rows) blocks_ = round_up(blocks_, threads);
    group_ = std::clamp<i64>(kRows / rows, 1, kMaxPanels);
  }

  void run(Worker& worker) {
    const i64 panels = panel_count(matrix_);
    if (*op_.rows <= kRows) return stream(worker, panels);
    for (Range items; !(items = worker.take(blocks_ * panels, group_)).empty();) {
      while (!items.empty()) {
        const i64 block = items.begin / panels, end = std::min(items.end, (block + 1) * panels);
        if (block != packed_block_) pack_block(block);
        arithmetic().multiply_group({items.begin - block * panels, end - block * panels});
        items.begin = end;
      }
    }
  }

  // All rows times some panels, which no other thread shares.
  void run_alone(Range panels) {
    const i64 groups = ceil_div(panels.size(), group_);
    for (i64 block = 0; block < blocks_; ++block) {
      pack_block(block);
      for (i64 group = 0; group < groups; ++group) {
        const i64 first = panels.begin + group * group_;
        if (*op_.rows <= kRows) stream_group(panels, groups, group);
        else arithmetic().multiply_group({first, std::min(panels.end, first + group_)});
      }
    }
  }

 protected:
  i64 block_rows() const { return ceil_div(*op_.rows, blocks_); }

  const Linear& op_;
  const Matrix& matrix_;
  i64 group_;  // panels
  Range rows_{};  // of the packed block
  i64 tiles_ = 0, tile_starts_[kMaxBlockRows / kRows + 2];

 private:
  Arithmetic& arithmetic() { return static_cast<Arithmetic&>(*this); }

  // One tile of rows, bound by memory. The panels of a group lie far apart, and the next group goes on from
  // each, so that a thread reads a few long streams.
  void stream(Worker& worker, i64 panels) {
    const i64 groups = ceil_div(ceil_div(panels, worker.count), group_);  // of each thread
    pack_block(0);
    for (Range taken; !(taken = worker.take(groups * worker.count, 1)).empty();)
      stream_group(part_of(panels, worker.count, taken.begin / groups), groups, taken.begin % groups);
  }

  // Every `groups`-th panel of `share`, from its panel `group` on.
  void stream_group(Range share, i64 groups, i64 group) {
    const i64 first = share.begin + group;
    if (first < share.end) arithmetic().stream_panels(first, ceil_div(share.end - first, groups), groups);
  }

  void pack_block(i64 block) {
    packed_block_ = block;
    rows_ = part_of(*op_.rows, blocks_, block);
    tiles_ = ceil_div(rows_.size(), kRows);
    for (i64 t = 0; t <= tiles_; ++t) tile_starts_[t] = part_of(rows_.size(), tiles_, t).begin;
    for (i64 t = 0; t < tiles_; ++t) {
      const i64 height = tile_starts_[t + 1] - tile_starts_[t];
      const float* from[kRows];
      for (i64 r = 0, row = rows_.begin + tile_starts_[t]; r < height; ++r, ++row)
        from[r] = op_.x + (select_ ? select_[row] : row) * (op_.x_stride ? op_.x_stride : matrix_.inputs);
      arithmetic().pack_tile(t, from, height);
    }
  }

  const int32_t* select_;
  i64 blocks_, packed_block_ = -1;
};

// In float32, from weights of any floating-point precision.
template <Precision precision>
class Product : public ProductSchedule<Product<precision>> {
  using Schedule = ProductSchedule<Product>;
  using Schedule::op_, Schedule::matrix_, Schedule::rows_, Schedule::tiles_, Schedule::tile_starts_, Schedule::group_;
  friend Schedule;

 public:
  Product(const Linear& op, i64 threads, const int32_t* select)
      : Schedule(op, threads, select), leaf_(op.matrix.inputs / op.leaves) {
    const i64 rows = *op.rows, block_rows = this->block_rows();
    chunk_ = round_up(rows <= kRows ? leaf_ : ceil_div(leaf_, ceil_div(leaf_, kMaxChunk)), kQuad);
    chunks_per_leaf_ = ceil_div(leaf_, chunk_);
    const i64 packed_floats = round_up(block_rows * chunk_ * chunks_per_leaf_ * op.leaves, kLine);
    // A block that outgrows L2 is used for several panels, a chunk at a time.
    if (rows > kRows && packed_floats * 4 > l2_cache_bytes() / 2) group_ = kMaxPanels;
    panel_stride_ = block_rows * kPanel;
    packed_ = Worker::scratch(packed_floats + (kMaxChunk + kQuad) * kPanel + kTreeLevels * group_ * panel_stride_);
    widened_ = packed_ + packed_floats;
    sums_ = widened_ + (kMaxChunk + kQuad) * kPanel;
  }

 private:
  void stream_panels(i64 first, i64 count, i64 stride) {
    constexpr i64 step = kPanel * (precision == kFloat32 ? 4 : 2);
    Tile tile{};
    tile.inputs = leaf_, tile.panel_bytes = stride * panel_bytes(matrix_);
    tile.panel_stride = panel_stride_, tile.level_stride = group_ * panel_stride_;
    for (i64 leaf = 0; leaf < op_.leaves; ++leaf) {
      tile.x = packed_at(leaf, 0, 0), tile.weights = panel_data(matrix_, first) + leaf * leaf_ * step;
      tile.sums = sums_ + __builtin_popcount(leaf) * tile.level_stride, tile.merges = __builtin_ctz(~leaf);
      multiply<precision, kAlone>(tile, rows_.size(), count);
    }
    for (i64 p = 0; p < count; ++p) write_outputs(op_, first + p * stride, rows_, sums_ + p * panel_stride_);
  }

  Range inputs_of(i64 leaf, i64 chunk) const {
    return {leaf * leaf_ + chunk * chunk_, leaf * leaf_ + std::min(leaf_, (chunk + 1) * chunk_)};
  }
  float* packed_at(i64 leaf, i64 chunk, i64 row) const {
    return packed_ + ((leaf * chunks_per_leaf_ + chunk) * rows_.size() + row) * chunk_;
  }

  void pack_tile(i64 tile, const float* const* from, i64 height) {
    for (i64 leaf = 0; leaf < op_.leaves; ++leaf) {
      for (i64 chunk = 0; chunk < chunks_per_leaf_; ++chunk) {
        const Range inputs = inputs_of(leaf, chunk);
        float* to = packed_at(leaf, chunk, tile_starts_[tile]);
        i64 k = inputs.begin;
        for (; k + kQuad <= inputs.end; k += kQuad)
          for (i64 r = 0; r < height; ++r, to += kQuad) std::memcpy(to, from[r] + k, kQuad * 4);
        if (k < inputs.end)
          for (i64 r = 0; r < height; ++r, to += kQuad) std::copy_n(from[r] + k, inputs.end - k, to);
      }
    }
  }

  void multiply_group(Range panels) {
    constexpr i64 step = kPanel * (precision == kFloat32 ? 4 : 2);
    Tile tile{};
    tile.panel_bytes = panel_bytes(matrix_), tile.widened = widened_;
    tile.panel_stride = panel_stride_, tile.level_stride = group_ * panel_stride_;
    for (i64 leaf = 0; leaf < op_.leaves; ++leaf) {
      for (i64 chunk = 0; chunk < chunks_per_leaf_; ++chunk) {
        const Range inputs = inputs_of(leaf, chunk);
        const bool last = inputs.end == matrix_.inputs;
        float* level = sums_ + __builtin_popcount(leaf) * tile.level_stride;
        tile.inputs = inputs.size(), tile.resume = chunk > 0;
        tile.merges = chunk + 1 == chunks_per_leaf_ ? __builtin_ctz(~leaf) : 0;
        const i64 ahead_bytes = ceil_div(inputs.size() * step, tiles_);
        tile.ahead_step = std::min<i64>(kLine, ceil_div(2 * ahead_bytes, inputs.size()));
        for (i64 panel = panels.begin; panel < panels.end; ++panel) {
          const char* weights = panel_data(matrix_, panel) + inputs.begin * step;
          const char* next = panel + 1 < panels.end ? weights + tile.panel_bytes
                             : last                 ? panel_data(matrix_, panels.end)
                                                    : panel_data(matrix_, panels.begin) + inputs.end * step;
          for (i64 t = 0; t < tiles_; ++t) {
            const Range rows{tile_starts_[t], tile_starts_[t + 1]};
            const i64 at = (panel - panels.begin) * panel_stride_ + rows.begin * kPanel;
            tile.x = packed_at(leaf, chunk, rows.begin), tile.sums = level + at, tile.ahead = next + t * ahead_bytes;
            tile.weights = t == 0 || precision == kFloat32 ? weights : reinterpret_cast<const char*>(widened_);
            if (last) prefetch_outputs(op_, panel, {rows_.begin + rows.begin, rows_.begin + rows.end});
            if constexpr (precision == kFloat32) multiply<kFloat32, kLater>(tile, rows.size(), 1);
            else t == 0 ? multiply<precision, kFirst>(tile, rows.size(), 1) : multiply<kFloat32, kLater>(tile, rows.size(), 1);
            if (last) write_outputs(op_, panel, {rows_.begin + rows.begin, rows_.begin + rows.end}, sums_ + at);
          }
        }
      }
    }
  }

  const i64 leaf_;
  i64 chunk_, chunks_per_leaf_, panel_stride_;
  float *packed_, *widened_, *sums_;
};
