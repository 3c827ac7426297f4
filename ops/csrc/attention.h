// Paged grouped-query attention, for prefill and decode alike. Latent attention is one group whose keys hold its values.
//
// A score is one chain over the head's channels. The softmax is carried across spans of absolute positions,
// and an output is one chain over the visible positions in order. No masked position is ever multiplied in,
// so stale cache contents cannot leak. In bfloat16 the queries and the softmax's weights are rounded, and the chains
// take a pair of channels or of positions at a time.
//
// Threads take whole tasks. Where a long sequence would leave some idle, they first share the scores by span, and
// then the outputs by channel: that cuts no chain.

// One thread's part. A task is a bundle of queries, a key-value group and some of that group's query heads.
template <class Operands>
class Attention {
  static constexpr int kPerWord = Operands::kPerWord;

 public:
  // `threads` is how many the tasks should keep busy.
  Attention(const Attend& op, i64 threads, AttentionPlan& plan, Lookahead& ahead)
      : op_(op), plan_(plan), ahead_(ahead), size_(op.cache.head_size), padded_(padded_size(op.cache)),
        value_size_(op.cache.latent_size ? op.cache.latent_size : size_), channels_{0, round_up(value_size_, kPage)} {
    const i64 queries = *op.rows * op.cache.groups;
    head_parts_ = std::max(ceil_div(op.heads_per_group, kTaskRows), std::min(op.heads_per_group, threads / queries));
    const i64 fitting = kTaskRows / ceil_div(op.heads_per_group, head_parts_);
    plan.make(op, std::min(fitting, ceil_div(queries, threads == 1 ? 1 : 2 * threads)));
    tasks_ = op.cache.groups * plan.bundles.size() * head_parts_;
    const i64 turned_words = op.cache.latent_size ? (kValueChunk + kPage) * kTileWidth : 0;
    queries_ = Worker::scratch(kTaskRows * (2 * padded_ + kScoreStride + kSumLanes) + turned_words + 2 * kSpan * padded_);
    outputs_ = queries_ + kTaskRows * padded_;
    scores_ = outputs_ + kTaskRows * padded_;
    totals_ = scores_ + kTaskRows * kScoreStride;
    turned_ = totals_ + kTaskRows * kSumLanes;
    copied_pages_ = turned_ + turned_words;
    ahead.restart(page_words(op.cache) * sizeof(float));
  }

  void run(Worker& worker) {
    Task task, next;
    for (Range taken; !(taken = worker.take(tasks_, 1)).empty();) {
      describe(taken.begin, task);
      begin(task);
      for (i64 span = task.first_span(); span < task.visible.end; span += kSpan) {
        ahead_.drop_fetched();
        if (span + kSpan < task.visible.end) {
          look_ahead(task, span + kSpan);
        } else if (taken.end < tasks_) {
          describe(taken.end, next);
          look_ahead(next, next.first_span());
        }
        if (ahead_.active()) ahead_.pace(turns_in(task, span));
        score_span(task, span, scores_);
        add_span(task, span);
      }
      finish(task);
    }
  }

  void score_by_span(Worker& worker, i64 spans) {
    ahead_.restart(key_words(op_.cache) * sizeof(float));
    Task task;
    for (Range taken; !(taken = worker.take(tasks_ * spans, 1)).empty();) {
      const i64 span = taken.begin % spans * kSpan;
      describe(taken.begin / spans, task);
      begin(task);
      ahead_.drop_fetched();
      look_ahead(task, span + kSpan);
      if (ahead_.active()) ahead_.pace(ceil_div(turns_in(task, span), 2));
      score_span(task, span, shared_scores(task, span));
    }
  }

  void add_by_channel(Worker& worker) {
    const i64 runs = ceil_div(value_size_, kPage), parts = std::min(runs, worker.count / std::gcd<i64>(tasks_, worker.count));
    Task task;
    for (Range taken; !(taken = worker.take(tasks_ * parts, 1)).empty();) {
      const Range part = part_of(runs, parts, taken.begin % parts);
      channels_ = {part.begin * kPage, part.end * kPage};
      describe(taken.begin / parts, task);
      begin(task);
      for (i64 span = task.first_span(); span < task.visible.end; span += kSpan) {
        prefetch_values(task, span + kSpan);
        std::copy_n(shared_scores(task, span), task.all_rows().size() * kScoreStride, scores_);
        add_span(task, span);
      }
      finish(task);
    }
  }

 private:
  struct Query {
    i64 row, token;
    const int32_t* table;
    Range visible;
  };
  struct Task {
    i64 group, count, shared, first_row;  // `first_row` counts the rows of all tasks
    Range heads, visible;
    Query queries[kTaskRows];
    i64 first_span() const { return visible.begin / kSpan * kSpan; }
    Range rows_of(i64 query) const { return {query * heads.size(), (query + 1) * heads.size()}; }
    Range all_rows() const { return {0, count * heads.size()}; }
  };

  static Range overlap(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }
  static Range within(Range positions, i64 span) { return overlap({positions.begin - span, positions.end - span}, {0, kSpan}); }

  void describe(i64 index, Task& task) const {
    const Bundle& bundle = plan_.bundles[index / head_parts_ / op_.cache.groups];
    task.group = index / head_parts_ % op_.cache.groups, task.count = bundle.queries.size(), task.shared = bundle.shared;
    task.heads = part_of(op_.heads_per_group, head_parts_, index % head_parts_);
    task.first_row = (bundle.queries.begin * op_.cache.groups + task.group * task.count) * op_.heads_per_group +
                     task.heads.begin * task.count;
    task.visible = {AttentionPlan::kAllShared, 0};
    for (i64 q = 0; q < task.count; ++q) {
      const i64 row = plan_.order[bundle.queries.begin + q], token = AttentionPlan::token_of(op_, row);
      const i64 end = op_.tokens.positions[token] + 1, first = op_.window ? std::max<i64>(0, end - op_.window) : 0;
      task.queries[q] = {row, token, op_.tokens.tables + op_.tokens.table_starts[token], {first, end}};
      task.visible = {std::min(task.visible.begin, first), std::max(task.visible.end, end)};
    }
  }

  // Visit the part of a span that all the task's queries share, then each query's own part.
  template <class Visit>
  static void each_part(const Task& task, i64 span, Visit visit) {
    const Range shared = within(overlap(task.visible, {0, task.shared}), span);
    if (!shared.empty()) visit(task.queries[0].table, task.all_rows(), shared);
    for (i64 q = 0; q < task.count; ++q) {
      const Range own = within(overlap(task.queries[q].visible, {task.shared, task.visible.end}), span);
      if (!own.empty()) visit(task.queries[q].table, task.rows_of(q), own);
    }
  }

  i64 turns_in(const Task& task, i64 span) const {
    i64 tile_positions = 0;
    each_part(task, span, [&](const int32_t*, Range rows, Range positions) {
      tile_positions += ceil_div(rows.size(), kAttentionRows) * positions.size();
    });
    return 1 + 2 * tile_positions * padded_ / (kTileVecs * kLanes * kPerWord);
  }

  float* shared_scores(const Task& task, i64 span) const {
    return op_.scores + (span / kSpan * *op_.rows * op_.cache.groups * op_.heads_per_group + task.first_row) * kScoreStride;
  }

  void prefetch_values(const Task& task, i64 span) const {
    if (op_.cache.block_size % kPage) return;
    each_part(task, span, [&](const int32_t* table, Range, Range positions) {
      for (i64 at = positions.begin / kPage * kPage; at < positions.end; at += kPage) {
        const float* page = page_of(op_.cache, slot_of(op_.cache, table, span + at), task.group);
        if (op_.cache.latent_size) {
          for (i64 c = channels_.begin; c < channels_.end; c += kPerWord) prefetch_to_l2(page + c / kPerWord * kPage);
          continue;
        }
        const float* values = page + key_words(op_.cache);
        for (int word = 0; word < kPage / kPerWord; ++word, values += padded_)
          for (i64 c = channels_.begin; c < channels_.end; c += kLine / 4) prefetch_to_l2(values + c);
      }
    });
  }

  void look_ahead(const Task& task, i64 span) {
    const bool bound_by_compute = task.shared == AttentionPlan::kAllShared && 2 * task.all_rows().size() > kTaskRows;
    if (bound_by_compute || op_.cache.block_size % kPage) return;
    each_part(task, span, [&](const int32_t* table, Range, Range positions) {
      for (i64 at = positions.begin / kPage * kPage; at < positions.end; at += kPage)
        ahead_.add(page_of(op_.cache, slot_of(op_.cache, table, span + at), task.group));
    });
  }

  // Point `pages_` at the pages of `positions`. Blocks that are not whole pages are copied together.
  void find_pages(const int32_t* table, i64 group, i64 span, Range positions) {
    const Cache& cache = op_.cache;
    if (cache.block_size % kPage == 0) {
      for (i64 page = positions.begin / kPage; page * kPage < positions.end; ++page)
        pages_[page] = page_of(cache, slot_of(cache, table, span + page * kPage), group);
      return;
    }
    for (i64 at = positions.begin; at < positions.end; ++at) {
      const i64 slot = slot_of(cache, table, span + at);
      const float* from = page_of(cache, slot, group);
      float* to = copied_pages_ + at / kPage * 2 * kPage * padded_;
      pages_[at / kPage] = to;
      for (i64 c = 0; c * kPerWord < size_; ++c) std::memcpy(to + c * kPage + at % kPage, from + c * kPage + slot % kPage, 4);
      if (cache.latent_size) continue;
      constexpr int bytes = 4 / kPerWord;
      const auto offset = [&](i64 place) { return (kPage + place) / kPerWord * padded_ * 4 + place % kPerWord * bytes; };
      const char* value = reinterpret_cast<const char*>(from) + offset(slot % kPage);
      char* copy = reinterpret_cast<char*>(to) + offset(at % kPage);
      for (i64 c = 0; c < padded_; ++c) std::memcpy(copy + 4 * c, value + 4 * c, bytes);
    }
  }

  i64 output_of(const Task& task, i64 query, i64 head) const {
    return (task.queries[query].row * op_.cache.groups + task.group) * op_.heads_per_group + head;
  }

  void begin(const Task& task) {
    const i64 rows = task.all_rows().size();
    std::fill_n(outputs_, rows * padded_, 0.f);
    std::fill_n(totals_, rows * kSumLanes, 0.f);
    const Vec scale = splat(op_.scale);
    for (i64 q = 0, row = 0; q < task.count; ++q) {
      for (i64 head = task.heads.begin; head < task.heads.end; ++head, ++row) {
        const float* query = head_of(op_.queries, task.queries[q].token, task.group) + head * size_;
        if constexpr (kPerWord == 1) {
          scale_row(query, scale, size_, queries_ + row * padded_);
        } else {
          for (i64 c = 0; c < size_; c += kLanes)
            Operands::store(queries_ + row * padded_ + c / 2, load_some(query + c, size_ - c) * scale);
        }
        for (i64 c = 0; c < value_size_; c += kLine / 4) prefetch_to_l2(op_.out + output_of(task, q, head) * value_size_ + c);
        peaks_[row] = op_.sinks ? op_.sinks[task.group * op_.heads_per_group + head] : -kInfinity;
        totals_[row * kSumLanes] = op_.sinks ? 1 : 0;
      }
    }
  }

  void score_span(const Task& task, i64 span, float* scores) {
    each_part(task, span, [&](const int32_t* table, Range rows, Range positions) {
      find_pages(table, task.group, span, positions);
      const i64 end = round_up(positions.end, kPage);
      for (i64 first = positions.begin / kPage * kPage; first < end; first += kTileVecs * kLanes)
        for (i64 row = rows.begin; row < rows.end; row += kAttentionRows)
          run_tile(ScoreTile<Operands>{queries_ + row * padded_, pages_, first, size_, scores + row * kScoreStride},
                   rows.end - row, (end - first) / kLanes, ahead_);
    });
  }

  void add_span(const Task& task, i64 span) {
    Range common = within({0, task.shared}, span);
    for (i64 q = 0; q < task.count; ++q) {
      const Range visible = within(task.queries[q].visible, span), rows = task.rows_of(q);
      common = overlap(common, visible);
      for (i64 row = rows.begin; row < rows.end && !visible.empty(); ++row) weigh(row, visible);
    }
    common = {round_up(common.begin, kPerWord), common.end / kPerWord * kPerWord};  // a word's positions go together
    if (common.empty()) common = {0, 0};

    const auto add_own_values = [&](Range part) {
      for (i64 q = 0; q < task.count; ++q)
        add_values(task.queries[q].table, task.group, span, task.rows_of(q), overlap(within(task.queries[q].visible, span), part));
    };
    add_own_values({0, common.begin});
    add_values(task.queries[0].table, task.group, span, task.all_rows(), common);
    add_own_values({common.end, kSpan});
  }

  // Turn a row's scores into weights, and rescale what the earlier spans left.
  void weigh(i64 row, Range visible) {
    float* scores = scores_ + row * kScoreStride;
    const i64 first = visible.begin / kPage * kPage, end = round_up(visible.end, kPage);
    if (op_.softcap) {
      const Vec cap = splat(op_.softcap), inverse = splat(1 / op_.softcap);
      for (i64 at = first; at < end; at += kLanes) store(scores + at, cap * tanh(load(scores + at) * inverse));
    }
    std::fill(scores + first, scores + visible.begin, -kInfinity);
    UNROLL for (int v = 0; v < kPage; v += kLanes) {  // whole vectors, which the loads below need not wait for
      const Vec places = load(kPlaces + v) + splat(end - kPage);
      float* last = scores + end - kPage + v;
      store(last, if_less(places, splat(visible.end), load(last), splat(-kInfinity)));
    }
    const float earlier_peak = peaks_[row];
    const float peak = peaks_[row] = std::max(earlier_peak, maximum(scores + first, end - first));
    float* totals = totals_ + row * kSumLanes;
    Vec sums[kSumVecs];
    UNROLL for (int v = 0; v < kSumVecs; ++v) sums[v] = load(totals + v * kLanes);
    if (earlier_peak < peak && earlier_peak > -kInfinity) {
      const Vec decay = exp(splat(earlier_peak - peak));
      for (float* at = outputs_ + row * padded_; at < outputs_ + (row + 1) * padded_; at += kLanes)
        store(at, kPerWord == 1 ? load(at) * decay : zero_under(0x1p-100f, load(at) * decay));  // see kSmallestBFloat16
      UNROLL for (Vec& sum : sums) sum *= decay;
    }
    // exp is one long chain, so several run side by side.
    const auto add_weights = [&](i64 at, auto vecs) __attribute__((always_inline)) {
      constexpr int count = decltype(vecs)::value;
      Vec weights[count];
      UNROLL for (int v = 0; v < count; ++v) weights[v] = load(scores + at + v * kLanes) - splat(peak);
      exp_each(weights, kPerWord == 1 ? -87 : -38);  // above kSmallestBFloat16
      UNROLL for (int v = 0; v < count; ++v) {
        if constexpr (kPerWord == 1) store(scores + at + v * kLanes, weights[v]);
        else Operands::store_large(scores + (at + v * kLanes) / 2, weights[v]);
        sums[v % kSumVecs] += weights[v];
      }
    };
    i64 at = first;
    for (; at + 4 * kLanes <= end; at += 4 * kLanes) add_weights(at, std::integral_constant<int, 4>());
    for (; at < end; at += kSumLanes) add_weights(at, std::integral_constant<int, kSumVecs>());
    UNROLL for (int v = 0; v < kSumVecs; ++v) store(totals + v * kLanes, sums[v]);
  }

  void add_values(const int32_t* table, i64 group, i64 span, Range rows, Range positions) {
    if (positions.empty()) return;
    find_pages(table, group, span, positions);
    for (i64 first = positions.begin / kPerWord * kPerWord; first < positions.end; first += kValueChunk * kPerWord) {
      const Range chunk = overlap(positions, {first, first + kValueChunk * kPerWord});
      for (i64 channel = channels_.begin; channel < channels_.end; channel += kTileWidth) {
        ValueTile<Operands> tile{nullptr, pages_, chunk, kPage / kPerWord * padded_ + channel, padded_, nullptr, padded_};
        if (op_.cache.latent_size) tile.pages = turn_keys(chunk, channel), tile.start = 0, tile.stride = kTileWidth;
        for (i64 row = rows.begin; row < rows.end; row += kAttentionRows) {
          tile.weights = scores_ + row * kScoreStride, tile.outputs = outputs_ + row * padded_ + channel;
          run_tile(tile, rows.end - row, (channels_.end - channel) / kLanes, ahead_);
        }
      }
    }
  }

  // Pages with one tile of channels of a chunk's values. They stay in L1 for all the rows.
  const float* const* turn_keys(Range chunk, i64 channel) {
    float* values = turned_;
    for (i64 page = chunk.begin / kPage; page * kPage < chunk.end; ++page, values += kPage / kPerWord * kTileWidth) {
      keys_as_values<kPerWord>(pages_[page] + channel / kPerWord * kPage, std::min<i64>(kTileWidth, channels_.end - channel), values);
      turned_pages_[page] = values;
    }
    return turned_pages_;
  }

  void finish(const Task& task) {
    for (i64 q = 0, row = 0; q < task.count; ++q) {
      for (i64 head = task.heads.begin; head < task.heads.end; ++head, ++row) {
        const i64 index = output_of(task, q, head);
        const float sum = total(totals_ + row * kSumLanes);
        const i64 first = channels_.begin, count = std::min(value_size_, channels_.end) - first;
        scale_row(outputs_ + row * padded_ + first, splat(1 / sum), count, op_.out + index * value_size_ + first);
      }
    }
  }

  const Attend& op_;
  const AttentionPlan& plan_;
  Lookahead& ahead_;
  const i64 size_, padded_, value_size_;
  Range channels_;  // of the outputs that this thread computes
  i64 head_parts_, tasks_;
  float *queries_, *outputs_, *scores_, *totals_, *turned_, *copied_pages_, peaks_[kTaskRows];
  const float *pages_[kSpanPages], *turned_pages_[kSpanPages];
};

// The spans up to the last query's, if the threads should share the scores by span, and else 0.
inline i64 spans_to_share(const Attend& op, i64 threads) {
  if (!op.scores || threads == 1 || *op.rows * op.cache.groups > 8 * threads) return 0;
  i64 end = 0, longest = 0, all = 0;
  for (i64 row = 0; row < *op.rows; ++row) {
    const i64 length = op.tokens.positions[AttentionPlan::token_of(op, row)] + 1;
    const i64 visible = op.window ? std::min(op.window, length) : length;
    end = std::max(end, length), longest = std::max(longest, visible), all += visible * op.cache.groups;
  }
  const i64 spans = ceil_div(end, kSpan), with_whole_tasks = round_up(all, threads * longest);
  const bool fits = spans * *op.rows * op.cache.groups * op.heads_per_group * kScoreStride <= op.max_scores;
  return fits && longest >= 2 * kSpan && 2 * longest > end && 4 * with_whole_tasks > 5 * all ? spans : 0;
}

inline void run(const Attend& op, Worker& worker) {
  const i64 spans = spans_to_share(op, worker.count);
  if (op.only_scores && !spans) return;
  thread_local AttentionPlan plan;  // each thread makes the same plan: that is cheaper than a barrier
  thread_local Lookahead ahead;
  const auto attend = [&](auto operands) {
    Attention<decltype(operands)> attention(op, spans ? 1 : worker.count, plan, ahead);
    if (!spans) return attention.run(worker);
    op.only_scores ? attention.score_by_span(worker, spans) : attention.add_by_channel(worker);
  };
  op.cache.precision == kFloat32 ? attend(Floats()) : with_operands<BFloat16Pairs>(op.cache.dot, attend);
}
