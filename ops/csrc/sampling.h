// Log-softmax and seeded sampling in a few passes over a row, with no comparison sort of the vocabulary.

constexpr i64 kSoftmaxLeaf = 512;  // token ids that are summed together
constexpr i64 kHeapShare = 64;  // a heap finds the likeliest tokens if they are at most one in this many

// Philox4x32-10 (Salmon et al., 2011), as a uniform number in [0, 1).
inline double uniform(uint64_t seed, uint32_t sample, uint32_t position) {
  uint32_t c[4] = {position, sample, 0, 0}, k0 = seed, k1 = seed >> 32;
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    const uint64_t a = uint64_t(0xD2511F53u) * c[0], b = uint64_t(0xCD9E8D57u) * c[2];
    c[0] = uint32_t(b >> 32) ^ c[1] ^ k0, c[1] = b, c[2] = uint32_t(a >> 32) ^ c[3] ^ k1, c[3] = a;
  }
  return ((uint64_t(c[0]) << 32 | c[1]) >> 11) * 0x1p-53;
}

struct Candidate {
  float logit, weight;
  int32_t token;
  // Equal logits rank by token id. Masses are integers, so that their sum does not depend on the order.
  bool operator<(const Candidate& other) const { return logit > other.logit || (logit == other.logit && token < other.token); }
  uint64_t mass() const { return weight * 0x1p38f; }
};
using Candidates = std::vector<Candidate>;

// Likeliest first, in linear time. It is stable, so candidates that come by id end in the order of `<`.
inline void radix_sort(Candidates& candidates) {
  Candidates sorted(candidates.size());
  for (int shift = 0; shift < 32; shift += 8) {
    const auto digit = [shift](const Candidate& candidate) {
      uint32_t bits = 0;  // for both zeros
      if (candidate.logit != 0) std::memcpy(&bits, &candidate.logit, sizeof bits);
      return (bits >> 31 ? bits : bits ^ 0x7FFFFFFFu) >> shift & 255;
    };
    size_t starts[257] = {};
    for (const Candidate& candidate : candidates) ++starts[digit(candidate) + 1];
    for (int i = 1; i < 256; ++i) starts[i] += starts[i - 1];
    for (const Candidate& candidate : candidates) sorted[starts[digit(candidate)]++] = candidate;
    candidates.swap(sorted);
  }
}

class Softmax {
 public:
  void compute(const float* logits, i64 size, double temperature) {
    const float scale = temperature > 0 ? std::min(1 / temperature, 1e30) : 1;
    if (logits == logits_ && size == size_ && scale == scale_) return;
    logits_ = logits, size_ = size, scale_ = scale, sum = 0;
    leaves_.resize(ceil_div(size, kSoftmaxLeaf));
    peak = maximum(logits, size);
    for (i64 first = 0; first < size; first += kSoftmaxLeaf)
      sum += leaves_[first / kSoftmaxLeaf] = sum_of(std::min(kSoftmaxLeaf, size - first), [&](i64 i, i64 n) {
        return weights(load_some(logits + first + i, n, -kInfinity));
      });
  }

  void forget() { logits_ = nullptr; }
  bool finite() const { return std::isfinite(peak) && std::isfinite(sum); }
  bool all_masked() const { return std::all_of(logits_, logits_ + size_, [](float x) { return x == -kInfinity; }); }
  float log_prob(i64 token, double of_sum) const { return (double(logits_[token]) - peak) * scale_ - log(of_sum); }

  // The `count` likeliest of the first `size` tokens, likeliest first, without those that are masked.
  void best(i64 count, i64 size, Candidates& found) const {
    found.clear();
    count > 1 && count * kHeapShare > size ? best_by_sorting(count, size, found) : best_by_heap(count, size, found);
    for (Candidate& candidate : found) candidate.weight = weights(splat(candidate.logit))[0];
  }

  // The tokens whose weight, relative to the likeliest's, is at least `floor`, by id.
  void above(float floor, Candidates& found) const {
    found.clear();
    for (i64 first = 0; first < size_; first += kLanes) {
      const Vec weight = weights(load_some(logits_ + first, size_ - first, -kInfinity));
      if (!any_at_least(weight, splat(floor))) continue;
      for (int lane = 0; lane < kLanes; ++lane)
        if (weight[lane] >= floor && weight[lane] > 0) found.push_back({logits_[first + lane], weight[lane], int32_t(first + lane)});
    }
  }

  // The token at `quantile` of the cumulative distribution.
  i64 invert(double quantile) const {
    double left = quantile * sum;
    i64 leaf = 0;
    for (size_t i = 0; i < leaves_.size(); ++i) {
      if (leaves_[i] == 0) continue;
      leaf = i;
      if (left < leaves_[i]) break;
      left -= leaves_[i];
    }
    i64 token = 0;  // if rounding leaves something over, the leaf's last possible token takes it
    for (i64 first = leaf * kSoftmaxLeaf; first < std::min(size_, (leaf + 1) * kSoftmaxLeaf); first += kLanes) {
      const Vec weight = weights(load_some(logits_ + first, size_ - first, -kInfinity));
      for (int lane = 0; lane < kLanes; ++lane) {
        if (weight[lane] == 0) continue;
        token = first + lane;
        if ((left -= weight[lane]) < 0) return token;
      }
    }
    return token;
  }

  float peak = 0;
  double sum = 0;

 private:
  void best_by_heap(i64 count, i64 size, Candidates& heap) const {
    float floor = count == 1 && size == size_ ? peak : std::numeric_limits<float>::lowest();
    for (i64 first = 0; first < size; first += kLanes) {
      if (!any_at_least(load_some(logits_ + first, size - first, -kInfinity), splat(floor))) continue;
      for (i64 token = first; token < std::min(size, first + kLanes); ++token) {
        if (!(logits_[token] >= floor)) continue;
        heap.push_back({logits_[token], 0, int32_t(token)});
        std::push_heap(heap.begin(), heap.end());
        if (i64(heap.size()) > count) std::pop_heap(heap.begin(), heap.end()), heap.pop_back();
        if (i64(heap.size()) == count) floor = std::nextafter(heap.front().logit, kInfinity);
      }
    }
    std::sort_heap(heap.begin(), heap.end());
  }

  void best_by_sorting(i64 count, i64 size, Candidates& found) const {
    for (i64 token = 0; token < size; ++token)
      if (logits_[token] > -kInfinity) found.push_back({logits_[token], 0, int32_t(token)});
    radix_sort(found);
    if (i64(found.size()) > count) found.resize(count);
  }

  INLINE Vec weights(Vec logits) const { return exp((logits - splat(peak)) * splat(scale_)); }

  const float* logits_ = nullptr;
  i64 size_ = 0;
  float scale_ = 0;
  std::vector<float> leaves_;
};

inline uint64_t mass_of(Candidates::const_iterator begin, Candidates::const_iterator end) {
  uint64_t mass = 0;
  for (; begin != end; ++begin) mass += begin->mass();
  return mass;
}

// The least likely candidate that is needed to reach `mass`, found by halving. Reorders `candidates`.
inline Candidate nucleus_edge(Candidates& candidates, uint64_t mass) {
  auto begin = candidates.begin(), end = candidates.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end);
    const uint64_t likelier = mass_of(begin, middle);
    if (likelier >= mass) end = middle;
    else mass -= likelier, begin = middle;
  }
  return *begin;
}

class Sampler {
 public:
  explicit Sampler(const Sample& op) : op_(op) {}

  void run(i64 index) {
    const SamplingMetadata& entry = op_.metadata[index];
    const float* logits = op_.logits + entry.row * op_.logits_stride;
    op_.log_probs[index] = NAN;
    std::fill_n(op_.top_tokens + index * op_.max_top, op_.max_top, -1);
    kept_.clear();
    const int32_t token = entry.target >= 0 ? entry.target : choose(entry, logits);
    if ((op_.tokens[index] = token) < 0) return;
    if (entry.mode == kEdge) {
      const Candidate all{std::numeric_limits<float>::lowest(), 0, std::numeric_limits<int32_t>::max()};
      const Candidate edge = kept_.empty() ? all : *std::max_element(kept_.begin(), kept_.end());
      op_.tokens[index] = edge.token, op_.log_probs[index] = edge.logit;
      return;
    }

    const bool as_sampled = entry.mode == kSampled && entry.target < 0;
    if (!as_sampled) softmax_.compute(logits, op_.softmax_size, entry.mode == kRaw ? 1 : entry.temperature);
    if (!softmax_.finite()) return void(op_.tokens[index] = kNotFinite);
    const bool filtered = as_sampled && !kept_.empty();
    const double sum = filtered ? mass_of(kept_.begin(), kept_.end()) * 0x1p-38 : softmax_.sum;
    op_.log_probs[index] = softmax_.log_prob(token, sum);
    if (entry.num_top == 0) return;
    softmax_.best(filtered ? std::min<i64>(entry.num_top, kept_.size()) : entry.num_top, op_.vocab_size, spare_);
    for (size_t i = 0; i < spare_.size(); ++i) {
      op_.top_tokens[index * op_.max_top + i] = spare_[i].token;
      op_.top_log_probs[index * op_.max_top + i] = softmax_.log_prob(spare_[i].token, sum);
    }
  }

 private:
  // Leaves the tokens that pass the filters in `kept_`, if there are any filters.
  int32_t choose(const SamplingMetadata& entry, const float* logits) {
    if (entry.edited_row >= 0) logits = op_.edited + entry.edited_row * op_.vocab_size;
    if (op_.masks && entry.mask_row >= 0) logits = masked(logits, op_.masks + entry.mask_row * op_.masks_stride);
    softmax_.compute(logits, op_.vocab_size, entry.temperature);
    if (!softmax_.finite()) return softmax_.all_masked() ? kNothingAllowed : kNotFinite;
    const double quantile = uniform(entry.seed, entry.sample, entry.position);
    const i64 top_k = entry.temperature == 0 ? 1 : entry.top_k < op_.vocab_size ? entry.top_k : 0;
    if (top_k == 0 && entry.top_p >= 1 && entry.min_p <= 0) return softmax_.invert(quantile);

    // Tokens under this floor hold less than 1 - top_p between them, so none is in the nucleus.
    const float floor = std::min(1.0, std::max(entry.min_p, (1 - entry.top_p) * softmax_.sum / op_.vocab_size));
    top_k ? softmax_.best(top_k, op_.vocab_size, kept_) : softmax_.above(floor, kept_);
    Candidate edge{-kInfinity, 0, 0};
    if (entry.top_p < 1) {
      const double mass = top_k ? mass_of(kept_.begin(), kept_.end()) : softmax_.sum * 0x1p38;
      edge = nucleus_edge(spare_ = kept_, std::ceil(entry.top_p * mass));
    }
    const auto dropped = [&](const Candidate& candidate) { return edge < candidate || candidate.weight < float(entry.min_p); };
    kept_.erase(std::remove_if(kept_.begin(), kept_.end(), dropped), kept_.end());

    uint64_t left = quantile * mass_of(kept_.begin(), kept_.end());
    for (const Candidate& candidate : kept_) {
      if (left < candidate.mass()) return candidate.token;
      left -= candidate.mass();
    }
    return kept_.front().token;
  }

  const float* masked(const float* logits, const uint32_t* mask) {
    float* out = Worker::scratch(round_up(op_.vocab_size, kLanes));
    Bits lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = 1u << lane;
    for (i64 i = 0; i < op_.vocab_size; i += kLanes) {
      const Bits allowed = Bits((lanes & (mask[i / 32] >> (i & 31))) == lanes);
      store(out + i, Vec((Bits(load_some(logits + i, op_.vocab_size - i)) & allowed) | (Bits(splat(-kInfinity)) & ~allowed)));
    }
    softmax_.forget();  // the last entry's row had this address too
    return out;
  }

  const Sample& op_;
  Softmax softmax_;
  Candidates kept_, spare_;
};

inline void run(const Sample& op, Worker& worker) {
  Sampler sampler(op);
  for (Range taken; !(taken = worker.take(*op.rows, 1)).empty();) sampler.run(taken.begin);
}
