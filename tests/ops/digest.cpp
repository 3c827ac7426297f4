// Runs every kernel on seeded inputs of odd shapes, and prints a digest of each one's output bits.
// It needs no Python, so it also runs under an emulator and under sanitizers: see scripts/check-kernels.
#include <cstdio>
#include <numeric>

#include "../../ops/csrc/instruction_set.h"

extern "C" const InstructionSet* megaroll_instruction_set(const char*);
extern "C" bool megaroll_run(const InstructionSet*, const Op*, i64, int);

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

const InstructionSet* kernels;
uint64_t state = 1, digest = 0;

uint32_t next() { return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32; }

Floats randoms(i64 count, float size = 1) {
  Floats values(count);
  for (float& value : values) value = int32_t(next()) * 0x1p-31f * size;
  return values;
}

template <class Arguments>
void run(Kind kind, Arguments arguments, i64 rows) {
  arguments.rows = &rows;
  const Op op{kind, &arguments};
  if (!megaroll_run(kernels, &op, 1, 2)) std::abort();
}

template <class Values>
void absorb(const Values& values) {
  for (const auto& value : values) {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    digest = (digest ^ bits) * 1099511628211u;
  }
}

void report(const char* name) { std::printf("%s %016lx\n", name, (unsigned long)digest); }

void product(i64 precision, i64 rows, i64 outputs, i64 inputs, i64 leaves, bool gated) {
  const i64 bytes = precision == kFloat32 ? 4 : 2, width = gated ? outputs / 2 : outputs;
  std::vector<uint16_t> source(outputs * inputs * bytes / 2);
  for (uint16_t& half : source) half = (next() & 0x83ff) | 0x3c00;
  std::vector<char> packed(round_up(outputs, kernels->panel_outputs) * inputs * bytes);
  const Matrix matrix{packed.data(), outputs, inputs, precision, gated};
  run(kPack, Pack{.matrix = matrix, .source = source.data()}, outputs);

  Floats x = randoms(rows * inputs), bias = randoms(outputs), out = randoms(rows * width), rows_read(3 * inputs);
  const Activation activation{gated ? kSilu : kIdentity, gated, INFINITY, 0};
  run(kLinear, Linear{.matrix = matrix, .x = x.data(), .bias = bias.data(), .residual = out.data(), .leaves = leaves,
                      .activation = activation, .out = out.data()}, rows);
  const Ints ids{0, int32_t(outputs - 1), int32_t(outputs)};
  run(kEmbed, Embed{.table = matrix, .ids = ids.data(), .out = rows_read.data()}, 3);
  absorb(out), absorb(rows_read);
}

void rowwise(i64 width) {
  Floats x = randoms(6 * width, 9), weight = randoms(width), out(3 * width);
  for (i64 centered : {0, 1}) {
    const Norm norm{weight.data(), centered ? weight.data() : nullptr, 1, centered, 1e-5, 1};
    run(kNormalize, Normalize{.norm = norm, .x = x.data(), .width = width, .out = out.data()}, 3), absorb(out);
  }
  for (i64 function = kIdentity; function <= kSigmoid; ++function)
    for (i64 gated : {0, 1})
      run(kActivate, Activate{.activation = {function, gated, 5, 1}, .x = x.data(), .width = width, .out = out.data()}, 3), absorb(out);
}

// A prefill of 299 tokens, and then one decoded token.
void attention(i64 heads, i64 size, i64 block_size, i64 window, bool interleaved) {
  const i64 length = 300, groups = 2, blocks = ceil_div(length, block_size), pairs = size / 2 - interleaved;
  const i64 page_stride = groups * 2 * kPage * round_up(size, kPage), group_stride = (heads + 2) * size;
  Floats pages(ceil_div(blocks * block_size, kPage) * page_stride), rotations = randoms(length * 2 * pairs);
  const Cache cache{pages.data(), page_stride, groups, size, block_size};
  Ints table(blocks), positions(length), starts(length);
  std::iota(table.rbegin(), table.rend(), 0), std::iota(positions.begin(), positions.end(), 0);
  for (const Range step : {Range{0, length - 1}, Range{length - 1, length}}) {
    Floats qkv = randoms(step.size() * groups * group_stride, 2), out(step.size() * groups * heads * size);
    const auto from = [&](i64 head) { return Heads{qkv.data() + head * size, groups * group_stride, group_stride}; };
    const Tokens tokens{positions.data() + step.begin, starts.data(), table.data()};
    run(kStore, Store{.queries = from(0), .keys = from(heads), .values = from(heads + 1), .heads_per_group = heads,
                      .rotations = rotations.data(), .pairs = pairs, .interleaved = interleaved, .cache = cache,
                      .tokens = tokens}, step.size());
    run(kAttend, Attend{.queries = from(0), .heads_per_group = heads, .cache = cache, .tokens = tokens,
                        .window = window, .scale = 0.2, .out = out.data()}, step.size());
    absorb(out);
  }

  // Nine sequences that share their first blocks decode together, with sinks.
  Ints tables, last_positions, table_starts;
  for (int32_t i = 0; i < 9; ++i) {
    table_starts.push_back(tables.size()), last_positions.push_back(length - 1 - 7 * i);
    tables.insert(tables.end(), table.begin(), table.end());
    std::rotate(tables.end() - blocks / 3, tables.end() - i % 3 - 1, tables.end());
  }
  Floats queries = randoms(9 * groups * heads * size, 2), sinks = randoms(groups * heads), out(queries.size());
  run(kAttend, Attend{.queries = {queries.data(), groups * heads * size, heads * size}, .heads_per_group = heads,
                      .cache = cache, .tokens = {last_positions.data(), table_starts.data(), tables.data()},
                      .window = window, .scale = 0.2, .sinks = sinks.data(), .out = out.data()}, 9);
  absorb(out);
}

void sampling(i64 vocab_size) {
  const Floats logits = randoms(vocab_size + 3, 8);
  std::vector<Draw> draws;
  for (int32_t i = 0; i < 180; ++i)
    draws.push_back({.seed = next(), .temperature = i % 5 * 0.4, .top_p = i % 4 ? 1 : 0.7, .min_p = i % 7 ? 0 : 0.1,
                     .edited_row = -1, .position = i, .top_k = i % 9 ? 0 : 6, .mode = i % 3, .target = -1, .num_top = 2,
                     .mask_row = i % 11 ? -1 : 0});
  std::vector<uint32_t> mask(ceil_div(vocab_size, 32));
  for (uint32_t& word : mask) word = next() | 1;
  Ints tokens(180), top_tokens(360);
  Floats log_probs(180), top_log_probs(360);
  run(kSample, Sample{.draws = draws.data(), .logits = logits.data(), .logits_stride = vocab_size + 3,
                      .vocab_size = vocab_size, .softmax_size = vocab_size + 3, .max_top = 2, .tokens = tokens.data(),
                      .top_tokens = top_tokens.data(), .log_probs = log_probs.data(),
                      .top_log_probs = top_log_probs.data(), .masks = mask.data()}, 180);
  absorb(tokens), absorb(top_tokens), absorb(log_probs), absorb(top_log_probs);
}

// Two parts of 21 outputs each, with ranks of 5 and 14.
void adapters(int32_t rows) {
  const i64 inputs = 40, width = 32, outputs = 42, depth = 14;
  const std::vector<OutputTile> tiles{{0, 16, 0}, {16, 5, 0}, {21, 16, 1}, {37, 5, 1}};
  const Floats a = randoms(width * inputs), b = randoms(4 * depth * kAdapterTile), x = randoms(rows * inputs);
  const Factors factors{a.data(), b.data(), 2, depth, {0, 5}, {5, 14}};
  RowGroup group{0, rows, {}};
  std::iota(group.rows, group.rows + rows, 0);
  Floats shrunk(rows * width), out = randoms(rows * outputs), bias = randoms(outputs);
  run(kShrink, Shrink{nullptr, &group, &factors, x.data(), inputs, 8, width, shrunk.data()}, 1);
  run(kExpand, Expand{nullptr, &group, &factors, shrunk.data(), tiles.data(), width, 4, outputs, out.data()}, 1);
  run(kAdd, Add{nullptr, out.data(), bias.data(), out.data(), outputs, out.data()}, rows);
  absorb(out);
}

int main(int count, char** arguments) {
  if (count != 2 || !(kernels = megaroll_instruction_set(arguments[1]))) return 2;
  for (i64 precision : {kFloat32, kBFloat16, kFloat16})
    for (i64 rows : {1, 2, 5, 12, 13, 31, 270})
      product(precision, rows, 35, 19, 1, false), product(precision, rows, 74, 600, 8, true),
          product(precision, rows, 2, 521, 1, true);
  // Every height of a tile, over enough panels that a thread streams several at once.
  for (i64 rows = 1; rows <= 25; ++rows)
    for (i64 precision : {kFloat32, kBFloat16, kFloat16}) product(precision, rows, 290, 18, 2, rows % 2);
  report("products");
  for (i64 width : {1, 15, 16, 101}) rowwise(width);
  report("norms and activations");
  attention(3, 64, 16, 0, false), attention(1, 22, 5, 0, true), attention(7, 40, 32, 37, false);
  attention(2, 80, 16, 0, false), attention(50, 8, 16, 20, false);
  report("attention");
  for (i64 vocab_size : {1, 33, 1301}) sampling(vocab_size);
  report("sampling");
  for (int32_t rows : {1, 7, 16}) adapters(rows);
  report("adapters");
}
