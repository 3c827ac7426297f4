// Collectives between the ranks of one host. Each rank posts a part in its slot, all meet, and each reads the others'.

// One collective, on one thread. It is a series of phases with a meeting between each two.
class Collective {
 public:
  // `floats` is the length of the longest rank's data, which all ranks must agree on.
  Collective(Link& link, Worker& worker, i64 floats)
      : link_(link), worker_(worker), floats_(floats), alone_(floats < kFloatsForOneThread) {}

  i64 chunks() const { return ceil_div(floats_, link_.slot_floats); }
  Range chunk(i64 index) const { return {index * link_.slot_floats, std::min(floats_, (index + 1) * link_.slot_floats)}; }
  float* outgoing() const { return slot_for(link_, link_.rank, link_.meetings); }
  const float* posted_by(i64 rank) const { return slot_for(link_, rank, link_.meetings - 1); }

  // Calls `visit(index, row, column, count)` for this thread's share of `range`, cut at the ends of rows.
  template <class Visit>
  void each_run(Range range, i64 width, Visit visit) const {
    if (range.empty()) return;
    const Range share = alone_ ? Range{0, range.size()} : worker_.share(range.size());
    for (i64 at = range.begin + share.begin, end = range.begin + share.end; at < end;) {
      const i64 count = std::min(end - at, width - at % width);
      visit(at, at / width, at % width, count);
      at += count;
    }
  }

  // If a rank is late, the program stops here. Python finishes that meeting, and resumes at the next phase.
  template <class Phase>
  void run(i64 meetings, Phase phase) {
    if (alone_ && worker_.index > 0) return;
    for (i64 index = worker_.first_phase();; ++index) {
      phase(index);
      if (index == meetings) return;
      if (!alone_) worker_.finish_operation();
      if (worker_.index == 0) {
        arrive(link_, floats_);
        if (await_others(link_) != kAllArrived) worker_.stop(index + 1);
      }
      if (!alone_) worker_.finish_operation();
      if (worker_.stopped()) return;
    }
  }

  // `post(chunk)` and, after a meeting, `read(chunk)`, for each chunk.
  template <class Post, class Read>
  void stream(Post post, Read read) {
    run(chunks(), [&](i64 phase) {
      if (phase > 0) read(chunk(phase - 1));
      if (phase < chunks()) post(chunk(phase));
    });
  }

  void post(const float* x, Range chunk) const {
    each_run(chunk, floats_, [&](i64 at, i64, i64, i64 count) { std::copy_n(x + at, count, outgoing() + at - chunk.begin); });
  }

 private:
  static constexpr i64 kFloatsForOneThread = 8192;  // below it, the threads' barriers would cost more than they save

  Link& link_;
  Worker& worker_;
  const i64 floats_;
  const bool alone_;
};

// In the order of `tree_sum` in models/parallel/collectives.py. The ranks' terms lie `stride` apart.
inline Vec sum_of_ranks(const float* first, i64 stride, i64 ranks, i64 lanes) {
  if (ranks == 1) return load_some(first, lanes);
  if (ranks == 2) return load_some(first, lanes) + load_some(first + stride, lanes);
  const i64 half = ranks / 2;
  return sum_of_ranks(first, stride, half, lanes) + sum_of_ranks(first + half * stride, stride, ranks - half, lanes);
}

inline void run(const AllReduce& op, Worker& worker) {
  constexpr i64 kScatteredFloats = 8192;  // below it, one meeting is quicker than two
  const i64 floats = *op.rows * op.width, ranks = op.link->size;
  const i64 stride = slot_for(*op.link, 1, 0) - slot_for(*op.link, 0, 0);
  Collective collective(*op.link, worker, floats);
  const auto post = [&](Range chunk) { collective.post(op.x, chunk); };
  // The outputs in `part` of `chunk`, from the slots of `terms` ranks.
  const auto finish = [&](Range chunk, Range part, i64 first_rank, i64 terms) {
    const float* posted = collective.posted_by(first_rank);
    collective.each_run(part, op.width, [&](i64 at, i64, i64 column, i64 count) {
      for (i64 i = 0; i < count; i += kLanes) {
        const i64 n = count - i;
        Vec y = sum_of_ranks(posted + at + i - chunk.begin, stride, terms, n);
        if (op.bias) y += load_some(op.bias + column + i, n);
        store_some(op.out + at + i, op.residual ? load_some(op.residual + at + i, n) + y : y, n);
      }
    });
  };
  if (ranks == 2 || floats < kScatteredFloats) return collective.stream(post, [&](Range chunk) { finish(chunk, chunk, 0, ranks); });

  // Each rank adds up one slice, so that what a rank reads does not grow with their number.
  const auto slice_of = [&](Range chunk, i64 rank) {
    const Range part = part_of(chunk.size(), ranks, rank);
    return Range{chunk.begin + part.begin, chunk.begin + part.end};
  };
  const auto add_our_slice = [&](Range chunk) {
    const float* posted = collective.posted_by(0);
    float* sums = collective.outgoing();
    collective.each_run(slice_of(chunk, op.link->rank), floats, [&](i64 at, i64, i64, i64 count) {
      for (i64 i = at - chunk.begin, end = i + count; i < end; i += kLanes)
        store_some(sums + i, sum_of_ranks(posted + i, stride, ranks, end - i), end - i);
    });
  };
  collective.run(2 * collective.chunks(), [&](i64 phase) {
    const i64 index = phase / 2;
    if (phase % 2) return add_our_slice(collective.chunk(index));
    for (i64 rank = 0; index > 0 && rank < ranks; ++rank)
      finish(collective.chunk(index - 1), slice_of(collective.chunk(index - 1), rank), rank, 1);
    if (index < collective.chunks()) post(collective.chunk(index));
  });
}

inline void run(const AllGather& op, Worker& worker) {
  const i64 ranks = op.link->size;
  Collective collective(*op.link, worker, *op.rows * op.width);
  const auto read = [&](Range chunk) {
    collective.each_run(chunk, op.width, [&](i64 at, i64 row, i64 column, i64 count) {
      for (i64 rank = 0; rank < ranks; ++rank)
        std::copy_n(collective.posted_by(rank) + at - chunk.begin, count, op.out + (row * ranks + rank) * op.width + column);
    });
  };
  collective.stream([&](Range chunk) { collective.post(op.x, chunk); }, read);
}

inline void run(const AllToAll& op, Worker& worker) {
  Collective collective(*op.link, worker, *op.rows * op.width);
  const auto post = [&](Range chunk) {
    const Range ours{chunk.begin, std::min(chunk.end, *op.own_rows * op.width)};
    collective.each_run(ours, op.width, [&](i64 at, i64 row, i64 column, i64 count) {
      const float* from = op.x + (op.select ? op.select[row] : row) * op.width + column;
      std::copy_n(from, count, collective.outgoing() + at - chunk.begin);
    });
  };
  const auto read = [&](Range chunk) {
    for (const RowCopy* copy = op.copies; copy < op.copies + op.num_copies; ++copy) {
      const i64 first = copy->from * op.width;
      const Range part{std::max(chunk.begin, first), std::min(chunk.end, first + copy->count * op.width)};
      collective.each_run(part, op.width, [&](i64 at, i64, i64, i64 count) {
        std::copy_n(collective.posted_by(copy->rank) + at - chunk.begin, count, op.out + copy->to * op.width + at - first);
      });
    }
  };
  collective.stream(post, read);
}

// A rank receives its rows in the order of its experts, and those of one expert in the order of their ranks.
inline void plan_dispatch(const PlanDispatch& op, const Collective& collective) {
  const i64 ranks = op.link->size, me = op.link->rank, local = op.num_experts / ranks;
  const auto start_on = [&](i64 rank, i64 expert) -> i64 {
    int32_t start;
    std::memcpy(&start, collective.posted_by(rank) + expert, sizeof start);
    return start;
  };
  DispatchCounts counts{start_on(me, op.num_experts), 0, 0, 0};
  for (i64 owner = 0; owner < ranks; ++owner) {
    i64 row = 0;
    for (i64 e = 0; e < local; ++e) {
      const i64 expert = owner * local + e;
      if (owner == me) op.local_starts[e] = row;
      for (i64 rank = 0; rank < ranks; ++rank) {
        const i64 start = start_on(rank, expert), count = start_on(rank, expert + 1) - start;
        if (owner == me) op.inputs[e * ranks + rank] = {rank, start, row, count};
        if (rank == me) op.outputs[expert] = {owner, row, start, count};
        row += count;
      }
    }
    if (owner == me) counts.received = op.local_starts[local] = row;
    counts.most_received = std::max(counts.most_received, row);
    counts.most_sent = std::max(counts.most_sent, start_on(owner, op.num_experts));
  }
  *op.counts = counts;
}

inline void run(const PlanDispatch& op, Worker& worker) {
  const i64 bytes = (op.num_experts + 1) * sizeof(int32_t);
  Collective collective(*op.link, worker, op.num_experts + 1);
  collective.run(1, [&](i64 phase) {
    if (worker.index > 0) return;
    if (phase == 1) plan_dispatch(op, collective);
    else if (*op.tokens) std::memcpy(collective.outgoing(), op.starts, bytes);
    else std::memset(collective.outgoing(), 0, bytes);  // nothing was grouped, so `starts` is an earlier step's
  });
}

inline void run(const AddExpertBiases& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin, expert = 0; row < rows.end; ++row) {
    while (op.starts[expert + 1] <= row) ++expert;
    for (i64 i = 0; i < op.width; i += kLanes) {
      const i64 at = row * op.width + i, n = op.width - i;
      const Vec bias = load_some(op.biases + expert * op.width + i, n) * splat(op.row_weights[row]);
      store_some(op.out + at, load_some(op.out + at, n) + bias, n);
    }
  }
}
