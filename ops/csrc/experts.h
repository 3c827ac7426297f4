// A mixture of experts: routing, grouping the rows by expert, the experts' products, and their sum.
// Every step has the order of arithmetic of models/layers/experts.py, which training differentiates.

// By repeated halving, with a zero after an odd count. Overwrites `x`.
inline float halving_sum(float* x, i64 count) {
  for (; count > 1; count = (count + 1) / 2) {
    const i64 half = (count + 1) / 2;
    for (i64 i = 0; i < half; ++i) x[i] += half + i < count ? x[half + i] : 0.f;
  }
  return x[0];
}

inline void apply_each(i64 function, float* x, i64 count, float shift = 0) {
  for (i64 i = 0; i < count; i += kLanes)
    store_some(x + i, apply(function, load_some(x + i, count - i) - splat(shift)), count - i);
}

// One thread's routing of tokens.
class Router {
 public:
  explicit Router(const Route& op) : op_(op), scores_(op.num_experts), keys_(op.num_experts), spare_(op.num_experts) {}

  void route(i64 token) {
    const i64 count = op_.num_experts, topk = op_.topk;
    int32_t* experts = op_.experts + token * topk;
    float* weights = op_.weights + token * topk;
    std::copy_n(op_.logits + token * count, count, scores_.data());
    if (op_.scoring == kSigmoidScores) apply_each(kSigmoid, scores_.data(), count);
    if (op_.scoring == kSoftmaxBeforeTopK) softmax(scores_.data(), count);
    for (i64 e = 0; e < count; ++e) keys_[e] = op_.expert_bias ? scores_[e] + op_.expert_bias[e] : scores_[e];
    if (op_.group_topk) shut_weak_groups();
    std::copy_n(best(keys_.data(), count, topk), topk, experts);
    std::sort(experts, experts + topk);

    for (i64 k = 0; k < topk; ++k) weights[k] = scores_[experts[k]];
    if (op_.scoring == kSoftmaxAfterTopK) softmax(weights, topk);
    if (op_.scoring == kSigmoidScores && topk > 1) divide(weights, topk, sum(weights, topk) + 1e-20f);
    for (i64 k = 0; k < topk; ++k) weights[k] *= float(op_.scaling_factor);
  }

 private:
  // The indexes of the `wanted` highest keys, highest first. The lower index wins a tie. NaN is the highest of all,
  // so that it reaches the output and fails the request.
  const int32_t* best(const float* keys, i64 count, i64 wanted) {
    const auto above = [](float a, float b) { return a > b || (a != a && b == b); };
    chosen_.resize(wanted);
    for (i64 index = 0; index < count; ++index) {
      if (index >= wanted && !above(keys[index], keys[chosen_[wanted - 1]])) continue;
      i64 place = std::min(index, wanted - 1);
      for (; place > 0 && above(keys[index], keys[chosen_[place - 1]]); --place) chosen_[place] = chosen_[place - 1];
      chosen_[place] = index;
    }
    return chosen_.data();
  }

  // A group is as strong as the sum of its few best keys.
  void shut_weak_groups() {
    const i64 size = op_.num_experts / op_.num_groups, few = op_.group_best;
    strengths_.resize(op_.num_groups);
    for (i64 group = 0; group < op_.num_groups; ++group) {
      const float* keys = keys_.data() + group * size;
      const int32_t* top = best(keys, size, few);
      for (i64 i = 0; i < few; ++i) spare_[i] = keys[top[i]];
      strengths_[group] = halving_sum(spare_.data(), few);
    }
    const int32_t* open = best(strengths_.data(), op_.num_groups, op_.group_topk);
    for (i64 group = 0; group < op_.num_groups; ++group)
      if (!std::count(open, open + op_.group_topk, group)) std::fill_n(keys_.data() + group * size, size, -kInfinity);
  }

  float sum(const float* x, i64 count) {
    std::copy_n(x, count, spare_.data());
    return halving_sum(spare_.data(), count);
  }
  static void divide(float* x, i64 count, float divisor) {
    for (i64 i = 0; i < count; i += kLanes) store_some(x + i, load_some(x + i, count - i) / splat(divisor), count - i);
  }
  void softmax(float* x, i64 count) {
    apply_each(kExp, x, count, maximum(x, count));
    divide(x, count, sum(x, count));
  }

  const Route& op_;
  std::vector<float> scores_, keys_, spare_, strengths_;
  std::vector<int32_t> chosen_;
};

inline void run(const Route& op, Worker& worker) {
  const Range tokens = worker.share(*op.rows);
  if (tokens.empty()) return;
  Router router(op);
  for (i64 token = tokens.begin; token < tokens.end; ++token) router.route(token);
}

// A counting sort, which is too short to share among threads.
inline void run(const GroupByExpert& op, Worker& worker) {
  if (worker.index > 0) return;
  const i64 count = *op.rows * op.topk;
  int32_t* ends = op.starts + 1;  // each expert's next row, which is its end once all are placed
  std::fill_n(op.starts, op.num_experts + 1, 0);
  for (i64 i = 0; i < count; ++i) ++ends[op.experts[i]];
  for (i64 e = 0, start = 0; e < op.num_experts; ++e) start += std::exchange(ends[e], start);
  for (i64 i = 0; i < count; ++i) {
    const int32_t row = op.places[i] = ends[op.experts[i]]++;
    op.tokens[row] = i / op.topk, op.row_weights[row] = op.weights[i];
  }
}

// Some panels of one expert's product, on this thread alone.
inline void multiply_expert(const ExpertLinear& op, i64 expert, Range panels) {
  const Matrix& matrix = op.matrices[expert];
  const i64 first = op.starts[expert], rows = op.starts[expert + 1] - first;
  const i64 width = matrix.outputs / (op.activation.gated ? 2 : 1);
  const float* x = op.tokens ? op.x : op.x + first * matrix.inputs;
  const float* bias = op.biases ? op.biases + expert * matrix.outputs : nullptr;
  float* out = op.out + first * width;
  const Linear linear{&rows, matrix, x, bias, nullptr, op.leaves, op.activation, out};
  with_product(linear, 1, op.tokens ? op.tokens + first : nullptr, [&](auto&& product) { product.run_alone(panels); });
  if (!op.row_weights) return;
  const i64 per_panel = op.activation.gated ? kLanes : kPanel;
  const Range columns{panels.begin * per_panel, std::min(width, panels.end * per_panel)};
  for (i64 row = 0; row < rows; ++row) {
    float* y = out + row * width + columns.begin;
    scale_row(y, splat(op.row_weights[first + row]), columns.size(), y);
  }
}

// Threads take whole experts, and parts of those that have more than a fair share of the work.
inline void run(const ExpertLinear& op, Worker& worker) {
  constexpr i64 kTasksPerThread = 4;
  const auto cost = [&](i64 expert) -> i64 {  // up to a tile of rows, reading the weights is all of it
    const i64 rows = op.starts[expert + 1] - op.starts[expert];
    return rows ? std::max<i64>(rows, kRows) : 0;
  };
  i64 total = 0;
  for (i64 expert = 0; expert < op.num_experts; ++expert) total += cost(expert);
  std::vector<std::pair<i64, Range>> tasks;
  for (i64 expert = 0; expert < op.num_experts; ++expert) {
    const i64 panels = panel_count(op.matrices[expert]);
    const i64 parts = std::min(ceil_div(panels, kMaxPanels), ceil_div(cost(expert) * kTasksPerThread * worker.count, total));
    for (i64 part = 0; part < parts; ++part) tasks.emplace_back(expert, part_of(panels, parts, part));
  }
  for (Range taken; !(taken = worker.take(tasks.size(), 1)).empty();)
    multiply_expert(op, tasks[taken.begin].first, tasks[taken.begin].second);
}

inline float shared_gate(const CombineExperts& op, i64 token) {
  float* terms = Worker::scratch(op.width);
  for (i64 i = 0; i < op.width; ++i) terms[i] = op.x[token * op.width + i] * op.gate_weight[i];
  return apply(kSigmoid, splat(halving_sum(terms, op.width)))[0];
}

inline void run(const CombineExperts& op, Worker& worker) {
  const Range tokens = worker.share(*op.rows);
  for (i64 token = tokens.begin; token < tokens.end; ++token) {
    const float gate = op.gate_weight ? shared_gate(op, token) : 1;
    for (i64 i = 0; i < op.width; i += kLanes) {
      const i64 n = op.width - i;
      Vec total = splat(-0.f);  // adding to -0 changes no bit
      for (i64 at = token * op.topk; at < (token + 1) * op.topk; ++at) {
        Vec y = load_some(op.outputs + op.places[at] * op.width + i, n);
        if (op.biases) y += load_some(op.biases + op.experts[at] * op.width + i, n) * splat(op.weights[at]);
        total += y;
      }
      if (op.shared) total += load_some(op.shared + token * op.width + i, n) * splat(gate);
      store_some(op.out + token * op.width + i, total, n);
    }
  }
}
