// Runs every kernel on seeded inputs of odd shapes, and prints a digest of each one's output bits.
// It needs no Python, so it also runs under an emulator and under sanitizers: see scripts/check-kernels.
// Every buffer has its exact size, so that a sanitizer sees the first byte outside it.
// No two arguments of one call draw random numbers, since their order would be the compiler's choice.
#include <cstdio>
#include <numeric>

#include "../../ops/csrc/instruction_set.h"

extern "C" const InstructionSet* megaroll_instruction_set(const char*);
extern "C" int megaroll_dot_products();
extern "C" bool megaroll_run(const InstructionSet*, const Op*, i64, int);
extern "C" bool megaroll_resume(const InstructionSet*, const Op*, i64, int, Position*);

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

const InstructionSet* kernels;
uint64_t state = 1, digest = 0;
int num_programs = 0, dots = 0;

uint32_t next() { return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32; }
int32_t between(i64 low, i64 high) { return low + next() % (high - low + 1); }
i64 among(std::initializer_list<i64> values) { return values.begin()[next() % values.size()]; }

Floats randoms(i64 count, float size = 1) {
  Floats values(count);
  for (float& value : values) value = int32_t(next()) * 0x1p-31f * size;
  return values;
}

Ints shuffled(i64 count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  for (i64 i = count - 1; i > 0; --i) std::swap(values[i], values[between(0, i)]);
  return values;
}

template <class Values>
auto maybe(Values& values) { return next() % 2 ? values.data() : nullptr; }

// The arguments live until the end of the statement that runs them.
template <class Arguments>
Op op(Kind kind, const Arguments& arguments) { return {kind, &arguments}; }

void run(std::initializer_list<Op> program) {
  constexpr int kThreads[] = {1, 2, 3, 1, 2, 5, 2};
  if (!megaroll_run(kernels, program.begin(), program.size(), kThreads[num_programs++ % 7])) std::abort();
}

template <class... Values>
void absorb(const Values&... outputs) {
  const auto add = [](const auto& values) {
    for (const auto& value : values) {
      uint32_t bits;
      std::memcpy(&bits, &value, 4);
      digest = (digest ^ (value == value ? bits : 1)) * 1099511628211u;  // a NaN's sign depends on the processor
    }
  };
  (add(outputs), ...);
}

void report(const char* name) { std::printf("%s %016lx\n", name, (unsigned long)digest); }

// What `Pack` reads for each input.
i64 source_bytes(i64 precision) { return precision == kFloat32 || precision == kInt8Quads ? 4 : 2; }

// Its data is in `storage`. The sizes are those of ops/storage.py.
Matrix new_matrix(std::vector<char>& storage, i64 precision, i64 outputs, i64 inputs, i64 leaves, bool gated) {
  const i64 leaf = inputs / leaves, group = round_up(ceil_div(leaf, ceil_div(leaf, 256)), 64);
  const i64 bytes = precision == kInt8Quads       ? 4 * leaves * (ceil_div(leaf, 4) + ceil_div(leaf, group))
                    : precision == kBFloat16Pairs ? 4 * leaves * ceil_div(leaf, 2)
                                                  : inputs * source_bytes(precision);
  storage.resize(round_up(outputs, kernels->panel_outputs) * bytes);
  return {storage.data(), outputs, inputs, precision, gated, leaves, dots >> (precision == kInt8Quads) & 1};
}

void product(i64 precision, i64 rows, i64 outputs, i64 inputs, i64 leaves, bool gated) {
  const i64 bytes = source_bytes(precision), upper = between(0, outputs), lower = outputs - upper, four = 4;
  std::vector<uint16_t> top(upper * inputs * bytes / 2), bottom(lower * inputs * bytes / 2);
  for (auto* source : {&top, &bottom})
    for (uint16_t& half : *source) half = (next() & 0x83ff) | 0x3c00;
  std::vector<char> packed;
  const Matrix matrix = new_matrix(packed, precision, outputs, inputs, leaves, gated);

  const Activation activation{among({kIdentity, kSilu, kGelu}), gated && next() % 4, INFINITY, 0};
  Floats x = randoms(rows * inputs), bias = randoms(outputs), rows_read(4 * inputs);
  Floats out = randoms(rows * outputs / (activation.gated ? 2 : 1));
  const Ints ids{6, 7, int32_t(outputs + 6), int32_t(outputs + 7)};
  run({op(kPack, Pack{&upper, matrix, top.data(), 0}), op(kPack, Pack{&lower, matrix, bottom.data(), upper}),
       op(kLinear, Linear{&rows, matrix, x.data(), maybe(bias), maybe(out), leaves, activation, out.data()}),
       op(kEmbed, Embed{&four, matrix, ids.data(), 7, rows_read.data()})});
  absorb(out, rows_read);
  if (leaves > 1) return;
  const i64 passed = between(0, 5);
  const Matrix matrices[] = {matrix, matrix, matrix};
  Floats heads = randoms(rows * 3 * (inputs + passed)), products(rows * 3 * (outputs + passed));
  if (!gated) run({op(kHeadLinear, HeadLinear{&rows, matrices, heads.data(), 3, inputs + passed, products.data()})});
  absorb(products);
}

void rowwise(i64 rows, i64 width) {
  Floats x = randoms(rows * width, 9), pairs = randoms(2 * rows * width, 9), weight = randoms(width), out(x.size());
  Floats gathered(x.size());
  const Ints select = shuffled(rows);
  for (i64 centered : {0, 1}) {
    const Norm norm{maybe(weight), maybe(weight), 1, centered, 1e-5, 1};
    run({op(kGather, Gather{&rows, x.data(), select.data(), width, gathered.data()}),
         op(kNormalize, Normalize{&rows, norm, gathered.data(), width, out.data()}),
         op(kAdd, Add{&rows, out.data(), maybe(weight), maybe(x), width, out.data()}),
         op(kScale, Scale{&rows, out.data(), width, 0.3, out.data()})});
    absorb(out);
  }
  for (i64 function = kIdentity; function <= kTanh; ++function)
    for (i64 gated : {0, 1})
      run({op(kActivate, Activate{&rows, {function, gated, 5, 1}, (gated ? pairs : x).data(), width, out.data()})}), absorb(out);
}

// A prefill, and then one step of several sequences that share some of its blocks.
void attention(i64 precision, i64 length, i64 heads, i64 size, i64 block_size, i64 window) {
  const i64 groups = between(1, 2), blocks = ceil_div(length, block_size), latent = between(0, 2) ? 0 : between(1, size);
  const i64 pairs = between(0, (size - latent) / 2), group_stride = (heads + 2) * size;
  const i64 page_stride = groups * (latent ? 1 : 2) * kPage * round_up(size, kPage) >> (precision != kFloat32);
  Floats pages = randoms(ceil_div(blocks * block_size, kPage) * page_stride);
  Floats weight = randoms(size), sinks = randoms(groups * heads), scores(among({1, 20000}));
  const Cache cache{pages.data(), page_stride, groups, size, block_size, precision, dots & 1, latent};
  const Norm norm{weight.data(), nullptr, between(0, 1), 0, 1e-5, 0};
  const Ints table = shuffled(blocks);

  const auto step = [&](const Ints positions, const Ints starts, const Ints tables, i64 num_stored) {
    const i64 count = positions.size(), rows = count > 60 ? 60 : between(1, count);
    Floats qkv = randoms(count * groups * group_stride, 2), out(rows * groups * heads * (latent ? latent : size));
    Floats cos_sin = randoms(count * 2 * pairs);
    Ints select(rows);
    std::iota(select.begin(), select.end(), count - rows);
    const auto from = [&](i64 head) { return Heads{qkv.data() + head * size, groups * group_stride, group_stride}; };
    const Tokens tokens{positions.data(), starts.data(), tables.data()};
    const Attend attend{&rows, maybe(select), from(0), heads, cache, tokens, window, 0.2, maybe(sinks), out.data(),
                        scores.data(), i64(scores.size()), 0, 3.0 * between(0, 1)};
    Attend score = attend;
    score.only_scores = 1;
    run({op(kStore, Store{&num_stored, from(0), from(heads), from(heads + 1), heads, norm, norm, maybe(cos_sin), pairs,
                          between(0, 1), cache, tokens}),
         op(kAttend, score), op(kAttend, attend)});
    absorb(out);
  };
  Ints positions(length), starts(length), tables;
  std::iota(positions.begin(), positions.end(), 0);
  step(positions, starts, table, length);

  positions.clear(), starts.clear();
  for (int sequences = between(1, 12); sequences > 0; --sequences) {
    const int32_t last = between(length / 2, length - 1), held = last / block_size + 1, start = tables.size();
    tables.insert(tables.end(), table.begin(), table.begin() + held);
    std::reverse(tables.end() - between(0, held), tables.end());
    for (int32_t at = std::max<i64>(0, last - among({0, 0, 0, 3})); at <= last; ++at)
      positions.push_back(at), starts.push_back(start);
  }
  step(positions, starts, tables, 0);
  step({int32_t(length - 1)}, {0}, table, 0);
}

void sampling(i64 vocab_size) {
  const i64 softmax_size = vocab_size + among({0, 3}), words = ceil_div(vocab_size, 32), count = 150, max_top = 5;
  // Rows 1 to 4 have ties, masked tokens, a NaN and an infinity.
  Floats logits = randoms(6 * softmax_size, 8), edited = randoms(2 * vocab_size, 8);
  std::fill_n(&logits[softmax_size], vocab_size, 1), std::fill_n(&logits[2 * softmax_size], vocab_size / 2 + 1, -kInfinity);
  logits[3 * softmax_size + vocab_size - 1] = NAN, logits[4 * softmax_size] = kInfinity;
  std::vector<uint32_t> masks(3 * words);  // nothing, only the last token, and about half
  masks[2 * words - 1] = 1u << (vocab_size - 1) % 32;
  std::generate(masks.end() - words, masks.end(), next);
  constexpr double kTemperatures[] = {0, 1e-40, 0.4, 1, 1, 1e6}, kTopP[] = {1, 1, 0.7, 1e-30}, kMinP[] = {0, 0, 0.1, 1};
  std::vector<SamplingMetadata> metadata(count);
  for (SamplingMetadata& entry : metadata)
    entry = {.seed = next(), .temperature = kTemperatures[next() % 6], .top_p = kTopP[next() % 4], .min_p = kMinP[next() % 4],
            .row = int32_t(among({0, 0, 1, 2, 3, 4, 5, 5})), .edited_row = std::max(-1, between(-5, 1)),
            .sample = between(0, 9), .position = between(0, 999),
            .top_k = int32_t(among({0, 0, 0, 1, 6, vocab_size - 1, vocab_size + 1})), .mode = between(kRaw, kSampled),
            .target = int32_t(among({-1, -1, -1, -1, 0, vocab_size - 1})), .num_top = between(0, max_top),
            .mask_row = std::max(-1, between(-5, 2))};
  Ints tokens(count), top_tokens(count * max_top);
  Floats log_probs(count), top_log_probs(count * max_top);
  run({op(kSample, Sample{&count, metadata.data(), logits.data(), edited.data(), softmax_size, vocab_size, softmax_size, max_top,
                          tokens.data(), top_tokens.data(), log_probs.data(), top_log_probs.data(), masks.data(), words})});
  absorb(tokens, top_tokens, log_probs, top_log_probs);
}

// Three adapters of different ranks, of which one is an empty slot, on a layer of up to three parts.
void adapters(i64 rows) {
  const i64 leaves = among({1, 2, 4, 8}), inputs = leaves * between(1, 21), parts = between(1, 3);
  std::vector<OutputTile> tiles;
  int32_t outputs = 0;
  for (int32_t part = 0; part < parts; ++part)
    for (int32_t end = outputs + among({1, 16, 21, 530}); outputs < end; outputs += tiles.back().count)
      tiles.push_back({outputs, std::min(kAdapterTile, end - outputs), part});
  tiles.shrink_to_fit();
  std::vector<Factors> slots(3);
  Floats a[2], b[2];
  i64 width = 0;
  for (int slot : {0, 1}) {
    Factors& factors = slots[slot];
    i64 ranks = 0;
    for (i64 part = 0; part < parts; ++part) {
      factors.first_ranks[part] = ranks, ranks += factors.ranks[part] = part ? among({0, 1, 17}) : among({1, 5, 16});
      factors.depth = std::max(factors.depth, factors.ranks[part]);
    }
    factors.rank_tiles = ceil_div(ranks, kAdapterTile), width = std::max(width, round_up(ranks, kAdapterTile));
    a[slot] = randoms(factors.rank_tiles * inputs * kAdapterTile), b[slot] = randoms(tiles.size() * factors.depth * kAdapterTile);
    factors.a = a[slot].data(), factors.b = b[slot].data();
  }
  std::vector<RowGroup> groups;
  for (Ints left = shuffled(rows); !left.empty(); left.resize(left.size() - groups.back().count)) {
    groups.push_back({between(0, 2), std::min<int32_t>(left.size(), between(0, 16)), {}});
    std::copy(left.end() - groups.back().count, left.end(), groups.back().rows);
  }
  groups.shrink_to_fit();
  const i64 count = groups.size();
  Floats x = randoms(rows * inputs), shrunk(rows * width), out = randoms(rows * outputs);
  run({op(kShrink, Shrink{&count, groups.data(), slots.data(), x.data(), inputs, leaves, width, shrunk.data()}),
       op(kExpand, Expand{&count, groups.data(), slots.data(), shrunk.data(), tiles.data(), width, i64(tiles.size()), outputs,
                          out.data()})});
  absorb(out);
}

void experts(i64 precision, i64 rows, i64 num_experts, i64 hidden, i64 leaves) {
  const i64 inner = leaves * between(1, 40), gated = between(0, 1), bytes = source_bytes(precision);
  const i64 num_groups = num_experts % 4 ? 0 : 4, group_topk = num_groups ? between(0, 2) : 0;
  const i64 topk = group_topk ? group_topk * between(1, num_experts / 4) : between(1, num_experts);
  std::vector<std::vector<char>> storage;
  const auto matrices = [&](i64 outputs, i64 inputs, i64 its_leaves, bool is_gated) {
    std::vector<Matrix> all;
    for (i64 e = 0; e < num_experts; ++e) {
      std::vector<uint16_t> source(outputs * inputs * bytes / 2);
      for (uint16_t& half : source) half = (next() & 0x83ff) | 0x3c00;
      all.push_back(new_matrix(storage.emplace_back(), precision, outputs, inputs, its_leaves, is_gated));
      run({op(kPack, Pack{&outputs, all.back(), source.data(), 0})});
    }
    return all;
  };
  const std::vector<Matrix> first = matrices(inner << gated, hidden, 1, gated);
  const std::vector<Matrix> second = matrices(hidden, inner, leaves, false);
  Floats x = randoms(rows * hidden), logits = randoms(rows * num_experts, 4), expert_bias = randoms(num_experts);
  Floats first_biases = randoms(num_experts * (inner << gated)), second_biases = randoms(num_experts * hidden);
  Floats shared = randoms(rows * hidden), gate_weight = randoms(hidden), weights(rows * topk), row_weights(rows * topk);
  Floats activated(rows * topk * inner), outputs(rows * topk * hidden), out(rows * hidden);
  Ints chosen(rows * topk), starts(num_experts + 1), tokens(rows * topk), places(rows * topk);
  const Activation identity{kIdentity, 0, INFINITY, 0};
  run({op(kRoute, Route{&rows, logits.data(), maybe(expert_bias), num_experts, topk, between(0, 2), num_groups, group_topk,
                        2.5, chosen.data(), weights.data(), topk / std::max<i64>(1, group_topk)}),
       op(kGroupByExpert, GroupByExpert{&rows, chosen.data(), weights.data(), num_experts, topk, starts.data(),
                                        tokens.data(), places.data(), row_weights.data()}),
       op(kExpertLinear, ExpertLinear{&rows, first.data(), starts.data(), num_experts, x.data(), tokens.data(),
                                      maybe(first_biases), row_weights.data(), 1, {kSilu, gated, 7, 1}, activated.data()}),
       op(kExpertLinear, ExpertLinear{&rows, second.data(), starts.data(), num_experts, activated.data(), nullptr, nullptr,
                                      nullptr, leaves, identity, outputs.data()}),
       op(kCombineExperts, CombineExperts{&rows, outputs.data(), places.data(), chosen.data(), weights.data(),
                                          maybe(second_biases), maybe(shared), x.data(), maybe(gate_weight), topk, hidden,
                                          out.data()})});
  absorb(chosen, weights, out);
}

// One rank of `collectives`.
struct Rank {
  Floats x, bias, sum, gathered, received, weights, biases, returned;
  Ints starts, local_starts;

  void exchange(Link link, i64 rows, i64 width, i64 num_experts) {
    const i64 one = 1, own_rows = starts.back();
    DispatchCounts counts{};
    std::vector<RowCopy> inputs(num_experts), outputs(num_experts);
    const AllReduce reduce{&rows, &link, x.data(), bias.data(), sum.data(), width, sum.data()};
    const AllGather gather{&rows, &link, x.data(), width, gathered.data()};
    const PlanDispatch plan{&one, &link, &own_rows, starts.data(), num_experts, local_starts.data(), &counts, inputs.data(), outputs.data()};
    const AllToAll there{&counts.most_sent, &link, &counts.sent, x.data(), nullptr, inputs.data(), num_experts, width, received.data()};
    const AddExpertBiases add{&counts.received, local_starts.data(), biases.data(), weights.data(), width, received.data()};
    const AllToAll back{&counts.most_received, &link, &counts.received, received.data(), nullptr, outputs.data(), num_experts, width, returned.data()};
    const Op program[] = {op(kAllReduce, reduce), op(kAllGather, gather),    op(kPlanDispatch, plan),
                          op(kAllToAll, there),   op(kAddExpertBiases, add), op(kAllToAll, back)};
    for (Position position{}; position.op < 6;) {
      if (!megaroll_resume(kernels, program, 6, 1 + link.rank % 2, &position)) std::abort();
      while (position.op < 6 && await_others(link) >= 0) continue;
    }
  }
};

// Threads stand in for the ranks.
void collectives(i64 size, i64 rows, i64 width, i64 local_experts) {
  constexpr i64 kSlotFloats = 1024;
  std::vector<Signal> memory(size * (1 + 2 * kSlotFloats * sizeof(float) / sizeof(Signal)));
  std::vector<Rank> ranks(size);
  std::vector<i64> arriving(size);
  for (Rank& rank : ranks) {
    rank.starts = {0};
    for (i64 expert = 0; expert < size * local_experts; ++expert) {
      const i64 count = between(0, (rows - rank.starts.back() + 1) / 2);
      rank.starts.push_back(rank.starts.back() + count), arriving[expert / local_experts] += count;
    }
  }
  std::vector<std::thread> threads;
  for (i64 index = 0; index < size; ++index) {
    Rank& rank = ranks[index];
    rank.x = randoms(rows * width), rank.bias = randoms(width), rank.sum = randoms(rows * width);
    rank.weights = randoms(arriving[index]), rank.biases = randoms(local_experts * width);
    rank.gathered.resize(rows * size * width), rank.local_starts.resize(local_experts + 1);
    rank.received.resize(arriving[index] * width), rank.returned.resize(rank.starts.back() * width);
    const Link link{reinterpret_cast<char*>(memory.data()), index, size, kSlotFloats, 0, 0};
    threads.emplace_back(&Rank::exchange, &rank, link, rows, width, size * local_experts);
  }
  for (std::thread& thread : threads) thread.join();
  for (const Rank& rank : ranks) absorb(rank.sum, rank.gathered, rank.returned);
}

// A trunk and a branch of it.
void attention_gradient(i64 length, i64 heads, i64 size, i64 window) {
  const i64 groups = between(1, 2), parts = between(1, 3), pairs = between(0, size / 2), two = 2;
  const i64 causal = window || next() % 4, common = causal ? between(0, length) : 0, count = length + between(1, 70);
  Ints tokens(count + common);
  std::iota(tokens.begin(), tokens.begin() + length, 0);
  std::iota(tokens.begin() + length, tokens.end() - (count - length), 0);
  std::iota(tokens.end() - (count - length), tokens.end(), length);
  const Ints starts{0, int32_t(length), int32_t(tokens.size())}, shared{0, int32_t(common)};
  Floats queries = randoms(count * groups * heads * size), grads = randoms(queries.size());
  Floats keys = randoms(count * groups * size), values = randoms(keys.size());
  Floats cos_sin = randoms(count * 2 * pairs), sinks = randoms(groups * heads);
  Floats of_queries(queries.size()), of_sinks(count * sinks.size()), of_keys(parts * keys.size()), of_values(of_keys);
  run({op(kAttentionGradient,
          AttentionGradient{&two, tokens.data(), starts.data(), shared.data(), queries.data(), keys.data(), values.data(),
                            grads.data(), maybe(cos_sin), maybe(sinks), groups, heads, size, pairs, between(0, 1), causal,
                            window, parts, 0.2, of_queries.data(), of_sinks.data(), of_keys.data(), of_values.data(),
                            3.0 * between(0, 1)})});
  absorb(of_queries, of_sinks, of_keys, of_values);
}

void other_gradients(i64 rows, i64 width, i64 depth) {
  const i64 two = 2, parts = between(1, 3), vocab_size = between(1, width);
  Floats a = randoms(rows * depth), b = randoms(depth * width), x = randoms(rows * width, 9), grad = randoms(x.size());
  const MatrixProduct products[] = {{a.data(), b.data(), x.data(), rows, width, depth, depth, 1, width, width, 1},
                                    {a.data(), b.data(), grad.data(), rows, width, depth, 1, rows, width, width, 0}};
  Floats weight = randoms(width), pairs = randoms(2 * x.size(), 9), terms = randoms(4 * rows), statistics(3 * rows);
  Floats of_x(x.size()), of_weight(parts * width), of_pairs(pairs.size()), of_logits(x.size());
  const Norm norm{maybe(weight), nullptr, 1, between(0, 1), 1e-5, 1};
  run({op(kMatrixProducts, MatrixProducts{&two, products}),
       op(kNormGradient, NormGradient{&rows, norm, x.data(), grad.data(), width, parts, of_x.data(), of_weight.data()}),
       op(kSwigluGradient, SwigluGradient{&rows, pairs.data(), grad.data(), width, of_pairs.data()}),
       op(kSoftmaxStatistics, SoftmaxStatistics{&rows, x.data(), width, vocab_size, 1.5, statistics.data()}),
       op(kSoftmaxGradient, SoftmaxGradient{&rows, x.data(), terms.data(), width, vocab_size, 1.5, of_logits.data()})});
  absorb(x, grad, of_x, of_weight, of_pairs, statistics, of_logits);
}

// Three chunks: one from zeros, one that overwrites the slot that it read, and one that forks a slot.
void recurrence(bool delta, i64 groups, i64 heads, i64 key_size, i64 value_size, i64 taps) {
  const i64 keys = groups * key_size, values = heads * value_size, channels = 2 * keys + values;
  const i64 width = channels + values + heads * (1 + delta), matrices = heads * key_size * round_up(value_size, 16);
  const i64 rows = 12, chunks = 3, stride = matrices + (taps - 1) * channels;
  const RecurrentShape shape{delta, groups, heads, key_size, value_size, taps, channels, delta ? 0 : values + keys,
                             delta ? keys : values, delta ? 2 * keys : 0};
  const Ints reads{-2, -1, -1, -1, -1, -1, -1, 0, -1, -1, -1, 1}, writes{-1, 2, -1, -1, -1, -1, 3, 0, -1, 4, -1, 5};
  const Ints starts{0, 7, 11, 12};
  Floats states(6 * stride), x = randoms(rows * width), weights = randoms(taps * channels), bias = randoms(channels);
  Floats rates = randoms(heads), step_bias = randoms(heads), skips = randoms(heads);
  Floats gains = randoms(delta ? value_size : values), grads = randoms(rows * values);
  Floats convolved(rows * channels), decays(rows * heads), strengths(rows * heads), out(rows * values);
  const StateSlots slots{states.data(), stride, reads.data(), writes.data()};
  const ScanInputs inputs{convolved.data(), decays.data(), strengths.data()};
  const Norm norm{gains.data(), nullptr, true, false, 1e-5, 1};
  for (int step = 0; step < 2; ++step) {
    run({op(kConvolve, Convolve{&rows, shape, slots, x.data(), width, delta ? 0 : values, width - heads, width - 2 * heads,
                                weights.data(), delta ? nullptr : bias.data(), rates.data(), step_bias.data(),
                                convolved.data(), decays.data(), strengths.data()}),
         op(kScan, Scan{&rows, shape, slots, inputs, delta ? nullptr : skips.data(), out.data()}),
         op(kGatedNorm, GatedNorm{&rows, norm, out.data(), x.data() + (delta ? channels : 0), width,
                                  delta ? heads : groups, delta ? value_size : values / groups, !delta})});
    absorb(out);
  }
  Floats of_states(chunks * matrices), of_queries(rows * heads * key_size), of_keys = of_queries;
  Floats of_values(rows * values), of_decays(rows * heads), of_strengths = of_decays, copied(rows * values);
  run({op(kScanGradient, ScanGradient{&chunks, shape, slots, inputs, starts.data(), grads.data(), of_states.data(),
                                      of_queries.data(), of_keys.data(), of_values.data(), of_decays.data(),
                                      of_strengths.data()}),
       op(kCopyRuns, CopyRuns{&rows, x.data(), width, value_size, copied.data(), values, value_size, heads, value_size})});
  absorb(of_values, copied);  // the other gradients add across a vector's lanes
}

int main(int count, char** arguments) {
  if (count != 2) return 2;
  const bool no_dots = !std::strcmp(arguments[1], "avx512-nodot");
  if (!(kernels = megaroll_instruction_set(no_dots ? "avx512" : arguments[1]))) return 2;
  if (!no_dots) dots = megaroll_dot_products();
  for (i64 precision : {kFloat32, kBFloat16, kFloat16, kBFloat16Pairs, kInt8Quads}) {
    for (i64 rows : {1, 2, 5, 12, 13, 31, 264, 265})
      product(precision, rows, 35, 19, 1, false), product(precision, rows, 74, 600, 8, true),
          product(precision, rows, 2, 521, 1, true), product(precision, rows, 1, 1, 1, false);
    // Every height of a tile, over enough panels that a thread streams several at once.
    for (i64 rows = 1; rows <= 25; ++rows) product(precision, rows, 290, 18, 2, rows % 2);
    product(precision, 87, 70, 4004, 4, false);  // rows that outgrow L2
  }
  for (int round = 0; round < 150; ++round) {
    const i64 rows = between(1, 40), leaves = among({1, 2, 4, 8}), gated = between(0, 1);
    const i64 outputs = between(1, 70) << gated, inputs = leaves * between(1, 23);
    product(round % 5, rows, outputs, inputs, leaves, gated);
  }
  report("products");
  for (i64 width = 1; width <= 67; ++width) rowwise(1 + width % 4, width);
  report("norms and activations");
  for (i64 precision : {kFloat32, kBFloat16Pairs}) {
    attention(precision, 300, 3, 64, 16, 0), attention(precision, 300, 50, 8, 16, 20), attention(precision, 257, 2, 80, 32, 256);
    for (int round = 0; round < 14; ++round) attention(precision, 513 + 37 * round, 1 + round % 3, 22 + round * 3, 5 + round % 2 * 11, 0);
  }
  for (int round = 0; round < 120; ++round) {
    const i64 length = among({1, 2, 15, 16, 17, 63, 256, 259}), heads = among({1, 1, 2, 3, 7}), size = between(1, 70);
    const i64 block_size = among({1, 5, 16, 16, 48, 300}), window = among({0, 0, 1, 37});
    attention(round % 2 ? kBFloat16Pairs : kFloat32, length, heads, size, block_size, window);
  }
  report("attention");
  for (i64 vocab_size : {1, 2, 7, 16, 31, 32, 33, 511, 512, 513, 1301}) sampling(vocab_size);
  report("sampling");
  for (i64 rows = 1; rows <= 60; ++rows) adapters(rows);
  report("adapters");
  for (int round = 0; round < 90; ++round) {
    const i64 rows = among({1, 1, 2, 7, 30, 300}), num_experts = among({1, 3, 8, 12, 17}), hidden = between(1, 150);
    experts(round % 5, rows, num_experts, hidden, among({1, 2, 8}));
  }
  report("experts");
  for (i64 size : {2, 3, 4})
    collectives(size, 1, 1, 1), collectives(size, 5, 19, 3), collectives(size, 2, 1501, 2), collectives(size, 90, 101, 2);
  report("collectives");
  other_gradients(7, 1301, 19), other_gradients(203, 70, 257);
  for (int round = 0; round < 40; ++round) {
    const i64 rows = between(1, 60), width = between(1, 130), depth = between(0, 40);
    const i64 length = among({1, 17, 64, 65, 150}), heads = among({1, 1, 3, 50}), size = between(1, heads > 3 ? 8 : 70);
    other_gradients(rows, width, depth);
    attention_gradient(length, heads, size, among({0, 0, 1, 37}));
  }
  report("gradients");
  for (int round = 0; round < 40; ++round) {
    const i64 groups = between(1, 2), heads = groups * between(1, 3), key_size = between(1, 40);
    const i64 value_size = between(1, 150), taps = between(1, 5);
    recurrence(round % 2, groups, heads, key_size, value_size, taps);
  }
  report("recurrence");
}
