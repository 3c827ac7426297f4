// LoRA's two products, for groups of rows that share an adapter. As in linear.h, every output is one chain of
// fused multiply-adds for each leaf, so a row's bits do not depend on its group.

constexpr int kAdapterVecs = kAdapterTile / kLanes;
constexpr int kAdapterRows = kLanes == 16 ? 8 : 6;
constexpr i64 kExpandStretch = 32;  // tiles that a thread takes at a time
constexpr int kFactorsAhead = 512;  // floats

template <int rows>
struct AdapterSums {
  Vec of[rows][kAdapterVecs];

  template <class Visit>
  INLINE void each(Visit visit) {
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < kAdapterVecs; ++v) visit(of[r][v], r, v * kLanes);
  }

  // The products of x[r][first, first + count) with `weights` [count][kAdapterTile].
  INLINE void multiply(const float* const* x, i64 first, i64 count, const float* weights) {
    each([](Vec& sum, int, int) __attribute__((always_inline)) { sum = splat(0); });
    _Pragma("GCC unroll 2") for (i64 k = first; k < first + count; ++k, weights += kAdapterTile) {
      prefetch(weights + kFactorsAhead);
      Vec column[kAdapterVecs];
      UNROLL for (int v = 0; v < kAdapterVecs; ++v) column[v] = load(weights + v * kLanes), keep_in_register(column[v]);
      UNROLL for (int r = 0; r < rows; ++r) {
        const Vec value = splat(x[r][k]);
        UNROLL for (int v = 0; v < kAdapterVecs; ++v) of[r][v] = fma(value, column[v], of[r][v]);
      }
    }
  }
};

template <int rows>
void multiply_rows(const Shrink& op, const Factors& factors, const int32_t* ids, Range tiles) {
  const i64 leaf_size = op.inputs / op.leaves;
  const float* x[rows];
  UNROLL for (int r = 0; r < rows; ++r) x[r] = op.x + ids[r] * op.inputs;
  for (i64 tile = tiles.begin; tile < tiles.end; ++tile) {
    float tree[kTreeLevels][rows][kAdapterTile];
    for (i64 leaf = 0; leaf < op.leaves; ++leaf) {
      AdapterSums<rows> sums;
      sums.multiply(x, leaf * leaf_size, leaf_size, factors.a + (tile * op.inputs + leaf * leaf_size) * kAdapterTile);
      int level = __builtin_popcount(leaf);
      for (int merges = __builtin_ctz(~leaf); merges > 0; --merges) {
        --level;
        sums.each([&](Vec& sum, int r, int at) __attribute__((always_inline)) { sum = load(tree[level][r] + at) + sum; });
      }
      sums.each([&](Vec& sum, int r, int at) __attribute__((always_inline)) { store(tree[level][r] + at, sum); });
    }
    for (int r = 0; r < rows; ++r) std::copy_n(tree[0][r], kAdapterTile, op.out + ids[r] * op.width + tile * kAdapterTile);
  }
}

template <int rows>
void multiply_rows(const Expand& op, const Factors& factors, const int32_t* ids, Range tiles) {
  const float* x[rows];
  float* out[rows];
  UNROLL for (int r = 0; r < rows; ++r) x[r] = op.x + ids[r] * op.width, out[r] = op.out + ids[r] * op.outputs;
  for (i64 index = tiles.begin; index < tiles.end; ++index) {
    const OutputTile tile = op.tiles[index];
    if (factors.ranks[tile.part] == 0) continue;
    UNROLL for (int r = 0; r < rows; ++r) prefetch(out[r] + tile.first + 3 * kAdapterTile);
    AdapterSums<rows> sums;
    sums.multiply(x, factors.first_ranks[tile.part], factors.ranks[tile.part], factors.b + index * factors.depth * kAdapterTile);
    float partial[rows][kAdapterTile];
    if (tile.count == kAdapterTile) {
      sums.each([&](Vec& sum, int r, int at) __attribute__((always_inline)) {
        store(out[r] + tile.first + at, load(out[r] + tile.first + at) + sum);
      });
      continue;
    }
    sums.each([&](Vec& sum, int r, int at) __attribute__((always_inline)) { store(partial[r] + at, sum); });
    for (int r = 0; r < rows; ++r)
      for (int i = 0; i < tile.count; ++i) out[r][tile.first + i] += partial[r][i];
  }
}

template <int rows = kAdapterRows, class Arguments>
INLINE void multiply_some_rows(const Arguments& op, const Factors& factors, const int32_t* ids, i64 count, Range tiles) {
  if constexpr (rows > 1)
    if (count < rows) return multiply_some_rows<rows - 1>(op, factors, ids, count, tiles);
  multiply_rows<rows>(op, factors, ids, tiles);
}

template <class Arguments>
void multiply_group(const Arguments& op, const RowGroup& group, Range tiles) {
  const i64 parts = ceil_div(group.count, kAdapterRows);
  for (i64 part = 0; part < parts; ++part) {
    const Range rows = part_of(group.count, parts, part);
    multiply_some_rows(op, op.slots[group.slot], group.rows + rows.begin, rows.size(), tiles);
  }
}

inline void run(const Shrink& op, Worker& worker) {
  i64 tiles = 0;
  for (i64 group = 0; group < *op.rows; ++group) tiles = std::max(tiles, op.slots[op.groups[group].slot].rank_tiles);
  for (Range item; !(item = worker.take(*op.rows * tiles, 1)).empty();) {
    const RowGroup& group = op.groups[item.begin / tiles];
    const i64 tile = item.begin % tiles;
    if (tile < op.slots[group.slot].rank_tiles) multiply_group(op, group, {tile, tile + 1});
  }
}

inline void run(const Expand& op, Worker& worker) {
  const i64 stretches = ceil_div(op.num_tiles, kExpandStretch);
  for (Range item; !(item = worker.take(*op.rows * stretches, 1)).empty();)
    multiply_group(op, op.groups[item.begin / stretches], part_of(op.num_tiles, stretches, item.begin % stretches));
}

// What a product's last stage does, for a product that an adapter has added to.
inline void run(const Add& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row) {
    for (i64 i = 0; i < op.width; i += kLanes) {
      const i64 at = row * op.width + i, n = op.width - i;
      Vec y = load_some(op.x + at, n);
      if (op.bias) y += load_some(op.bias + i, n);
      store_some(op.out + at, op.residual ? load_some(op.residual + at, n) + y : y, n);
    }
  }
}
