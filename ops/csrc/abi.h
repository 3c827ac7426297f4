// The operations that Python can ask for. ops/abi.py mirrors each struct, field for field.
//
// `rows` is a pointer, so that one recorded program serves steps of every size.
// Strides count elements. A null pointer leaves the optional part out.
#pragma once
#include <cstdint>

using i64 = int64_t;

enum Precision : i64 { kFloat32, kBFloat16, kFloat16, kBFloat16Pairs, kInt8Quads };  // the last two: see operands.h
enum Function : i64 { kIdentity, kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu, kSquaredRelu, kExp, kSigmoid, kTanh };
enum Scoring : i64 { kSoftmaxAfterTopK, kSoftmaxBeforeTopK, kSigmoidScores };
enum LogProbsMode : int32_t { kRaw, kScaled, kSampled, kEdge };
enum SamplingFailure : int32_t { kNotFinite = -1, kNothingAllowed = -2 };
enum Kind : i64 {
  kPack, kEmbed, kLinear, kHeadLinear, kNormalize, kActivate, kGather, kStore, kAttend, kSample, kShrink, kExpand, kAdd, kScale,
  kRoute, kGroupByExpert, kExpertLinear, kCombineExperts,
  kMatrixProducts, kAttentionGradient, kNormGradient, kSwigluGradient, kSoftmaxStatistics, kSoftmaxGradient,
  kAllReduce, kAllGather, kAllToAll, kPlanDispatch, kAddExpertBiases,
  kCopyRuns, kConvolve, kScan, kGatedNorm, kScanGradient
};

// The cache keeps this many consecutive slots together, whatever the scheduler's block size.
constexpr int kPage = 16;

struct Matrix {  // see packing.h
  void* data;
  i64 outputs, inputs, precision, gated;
  i64 leaves, dot;  // for pairs and quads: the leaves of its products, and whether the processor has their instruction
};

struct Norm {
  const float *weight, *bias;
  i64 enabled, centered;
  double epsilon, weight_offset;
};

struct Activation {
  i64 function, gated;
  double clamp, linear_offset;
};

struct Heads {  // head h of group g of token t starts at t * token_stride + g * group_stride + h * head_size
  float* data;
  i64 token_stride, group_stride;
};

struct Cache {  // one layer: for each page and group, keys [padded size][kPage], then values [kPage][padded size]
  float* data;
  i64 page_stride, groups, head_size, block_size;
  i64 precision, dot;  // kFloat32, or kBFloat16Pairs: a word then holds two channels of a key, or two slots of a value
  i64 latent_size;  // unless it is 0, a page has only keys: their first channels are the value, and RoPE turns the rest
};

struct Tokens {  // for each token: its position, and where its sequence's block table starts in `tables`
  const int32_t *positions, *table_starts, *tables;
};

struct Pack {
  const i64* rows;
  Matrix matrix;
  const void* source;
  i64 first_row;
};

struct Embed {  // ids outside [first_id, first_id + outputs) belong to another rank and give zeros
  const i64* rows;
  Matrix table;
  const int32_t* ids;
  i64 first_id;
  float* out;
};

struct Linear {  // out = residual + activation(x W^T + bias)
  const i64* rows;
  Matrix matrix;
  const float *x, *bias, *residual;
  i64 leaves;
  Activation activation;
  float* out;
  i64 x_stride, out_stride;  // of the rows, or 0 if they follow each other
};

struct HeadLinear {  // each head of each row times that head's matrix; channels past its inputs follow the outputs
  const i64* rows;
  const Matrix* matrices;
  const float* x;
  i64 heads, head_size;
  float* out;
};

struct Normalize {
  const i64* rows;
  Norm norm;
  const float* x;
  i64 width;
  float* out;
};

struct Activate {
  const i64* rows;
  Activation activation;
  const float* x;
  i64 width;  // of `out`
  float* out;
};

struct Gather {
  const i64* rows;
  const float* x;
  const int32_t* select;
  i64 width;
  float* out;
};

struct Store {  // normalize and rotate queries and keys in place; copy keys and values to the cache
  const i64* rows;
  Heads queries, keys, values;
  i64 heads_per_group;
  Norm query_norm, key_norm;
  const float* cos_sin;  // [token][cosines, sines][pairs]
  i64 pairs, interleaved;
  Cache cache;
  Tokens tokens;
};

struct Attend {
  const i64* rows;
  const int32_t* select;  // the token of each output row
  Heads queries;
  i64 heads_per_group;
  Cache cache;
  Tokens tokens;
  i64 window;
  double scale;
  const float* sinks;  // for each head, a score that joins the softmax and has no value
  float* out;
  // Threads can share a long sequence if an operation with `only_scores` comes first. Both get the same `scores`.
  float* scores;
  i64 max_scores, only_scores;
  double softcap;  // unless it is 0, a score becomes softcap * tanh(score / softcap)
};

struct SamplingMetadata {
  uint64_t seed;
  double temperature, top_p, min_p;
  int32_t row, edited_row, sample, position, top_k, mode, target, num_top;
  i64 mask_row;
};

struct Sample {
  const i64* rows;
  const SamplingMetadata* metadata;
  const float *logits, *edited;
  i64 logits_stride, vocab_size, softmax_size, max_top;
  int32_t *tokens, *top_tokens;
  float *log_probs, *top_log_probs;
  const uint32_t* masks;  // a bit for each token that may be sampled
  i64 masks_stride;
};

// The next three are the rows of the tables in ops/adapters.py.
constexpr int kAdapterTile = 16;

struct Factors {  // one adapter's for one layer, whose outputs fall into up to three parts
  const float *a, *b;  // [rank_tiles][inputs][kAdapterTile] and [output tiles][depth][kAdapterTile]
  i64 rank_tiles, depth, first_ranks[3], ranks[3];
};

struct RowGroup {
  int32_t slot, count, rows[16];
};

struct OutputTile {
  int32_t first, count, part;
};

struct Shrink {  // out = x A^T, for the rows of some groups; `rows` counts the groups
  const i64* rows;
  const RowGroup* groups;
  const Factors* slots;
  const float* x;
  i64 inputs, leaves, width;
  float* out;
};

struct Expand {  // out += x B^T, likewise
  const i64* rows;
  const RowGroup* groups;
  const Factors* slots;
  const float* x;
  const OutputTile* tiles;
  i64 width, num_tiles, outputs;
  float* out;
};

struct Add {  // out = residual + (x + bias)
  const i64* rows;
  const float *x, *bias, *residual;
  i64 width;
  float* out;
};

struct Scale {  // out = x * factor
  const i64* rows;
  const float* x;
  i64 width;
  double factor;
  float* out;
};

// In the next four, `rows` counts tokens. Each has `topk` sorted rows, which are in the order of their experts.
struct Route {
  const i64* rows;
  const float *logits, *expert_bias;
  i64 num_experts, topk, scoring, num_groups, group_topk;
  double scaling_factor;
  int32_t* experts;  // [token][topk], ascending
  float* weights;
  i64 group_best;  // the keys whose sum ranks a group
};

struct GroupByExpert {
  const i64* rows;
  const int32_t* experts;
  const float* weights;
  i64 num_experts, topk;
  int32_t *starts, *tokens, *places;  // each expert's first sorted row and the end; a row's token; a token's rows
  float* row_weights;
};

struct ExpertLinear {  // out = activation(x W^T + bias) * row_weight, with the W and bias of each sorted row's expert
  const i64* rows;
  const Matrix* matrices;
  const int32_t* starts;
  i64 num_experts;
  const float* x;
  const int32_t* tokens;  // if null, `x` has sorted rows too
  const float *biases, *row_weights;
  i64 leaves;
  Activation activation;
  float* out;
};

struct CombineExperts {  // out = the sum of (output + bias * weight) in expert order + shared * sigmoid(x . gate_weight)
  const i64* rows;
  const float* outputs;
  const int32_t *places, *experts;
  const float *weights, *biases, *shared, *x, *gate_weight;
  i64 topk, width;
  float* out;
};

struct Link {  // one rank's view of a group of ranks on one host; see signals.h
  char* memory;  // for each rank: a Signal, and two slots
  i64 rank, size, slot_floats, spin_nanoseconds, meetings;
};

struct AllReduce {  // out = residual + (the sum of the ranks' x + bias)
  const i64* rows;
  Link* link;
  const float *x, *bias, *residual;
  i64 width;
  float* out;
};

struct AllGather {  // a row of `out` is the ranks' rows of `x`, end to end
  const i64* rows;
  Link* link;
  const float* x;
  i64 width;  // of `x`
  float* out;
};

struct RowCopy {
  i64 rank, from, to, count;
};

struct AllToAll {  // each rank offers `own_rows` rows, and copies some of each rank's; `rows` is the most on any rank
  const i64* rows;
  Link* link;
  const i64* own_rows;
  const float* x;
  const int32_t* select;  // the row of `x` for each offered row
  const RowCopy* copies;
  i64 num_copies, width;
  float* out;
};

struct DispatchCounts {  // of sorted rows
  i64 sent, most_sent, received, most_received;
};

struct PlanDispatch {  // how sorted rows travel to their experts' ranks and back; `rows` is always 1
  const i64* rows;
  Link* link;
  const i64* tokens;
  const int32_t* starts;  // of GroupByExpert
  i64 num_experts;
  int32_t* local_starts;  // likewise, of the rows that we receive
  DispatchCounts* counts;
  RowCopy *inputs, *outputs;  // `num_experts` of each
};

struct AddExpertBiases {  // out += bias * row_weight, on `rows` sorted rows
  const i64* rows;
  const int32_t* starts;
  const float *biases, *row_weights;
  i64 width;
  float* out;
};

struct CopyRuns {  // run r of row t starts at t * row_stride + r * run_stride
  const i64* rows;
  const float* x;
  i64 x_row_stride, x_run_stride;
  float* out;
  i64 out_row_stride, out_run_stride, runs, length;
};

// The next seven serve recurrent layers. ops/recurrence.py has the meaning of their fields.
constexpr int32_t kNoState = -1;

struct RecurrentShape {
  i64 delta, groups, heads, key_size, value_size, taps;
  i64 channels, first_query, first_key, first_value;
};

struct StateSlots {  // one layer: the heads' matrices, and then the convolution's last inputs [taps - 1][channels]
  float* data;
  i64 stride;
  const int32_t *reads, *writes;
};

struct ScanInputs {
  const float *convolved, *decays, *strengths;
};

struct Convolve {  // from a projection to the ScanInputs
  const i64* rows;
  RecurrentShape shape;
  StateSlots slots;
  const float* x;
  i64 width, first_channel, first_step, first_strength;
  const float *weights, *bias, *log_rates, *step_bias;  // `weights` are [tap][channel]
  float *out, *decays, *strengths;
};

struct Scan {
  const i64* rows;
  RecurrentShape shape;
  StateSlots slots;
  ScanInputs inputs;
  const float* skips;
  float* out;
};

struct GatedNorm {  // x = norm(x) * silu(gate) with one weight for all groups, or norm(x * silu(gate)) with each one's own
  const i64* rows;
  Norm norm;
  float* x;
  const float* gates;
  i64 gate_stride, groups, size, gates_first;
};

struct ScanGradient {  // of a Scan without skips; `rows` counts chunks
  const i64* rows;
  RecurrentShape shape;
  StateSlots slots;
  ScanInputs inputs;
  const int32_t* starts;
  const float* out_grads;
  float* state_grads;  // of each chunk's last matrices, and afterwards of its first
  float *query_grads, *key_grads, *value_grads, *decay_grads, *strength_grads;  // [token][head]; all but values' are added to
};

struct Position {  // in a program; only a collective has phases
  i64 op, phase;
};

// The rest serve training (gradients.h).
struct MatrixProduct {  // c[i * c_row + j] = or += the sum over k of a[i * a_row + k * a_step] * b[k * b_step + j]
  const float *a, *b;
  float* c;
  i64 rows, columns, depth, a_row, a_step, b_step, c_row, accumulate;  // `a_row` or `a_step` is 1
};

struct MatrixProducts {  // `rows` counts them
  const i64* rows;
  const MatrixProduct* products;
};

struct AttentionGradient {  // `rows` counts sequences
  const i64* rows;
  // Sequence s has tokens[starts[s]] onwards. The first shared[s] of them are queries in an earlier sequence.
  const int32_t *tokens, *starts, *shared;
  const float *queries, *keys, *values, *out_grads, *cos_sin, *sinks;  // [token][group][head][size], before RoPE
  i64 groups, heads, head_size, pairs, interleaved, causal, window, parts;
  double scale;
  float *query_grads, *sink_grads;  // the sinks' for each token
  float *key_grads, *value_grads;  // [token][group][part][size], which are added to
  double softcap;
};

struct NormGradient {
  const i64* rows;
  Norm norm;
  const float *x, *grad;
  i64 width, parts;
  float *out, *weight_grads;  // the weight's is [part][width], and is added to
};

struct SwigluGradient {
  const i64* rows;
  const float *x, *grad;
  i64 width;  // of `grad`
  float* out;
};

struct SoftmaxStatistics {  // out[row] = the peak logit, the log of the mass relative to it, and the entropy
  const i64* rows;
  const float* logits;
  i64 width, vocab_size;
  double scale;
  float* out;
};

struct SoftmaxGradient {  // out = p * (a + b * log(p)), where terms[row] = the peak, the log of the mass, a and b
  const i64* rows;
  const float *logits, *terms;
  i64 width, vocab_size;
  double scale;
  float* out;
};

struct Op {
  i64 kind;
  const void* arguments;
};
