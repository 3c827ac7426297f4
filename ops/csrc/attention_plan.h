// Which queries attend together. Queries that share cache blocks are bundled, so that those are read once:
// the tokens of one sequence, and the samples of one prompt. Bundling never changes a result.
#pragma once
#include <numeric>

#include "team.h"

struct Bundle {
  Range queries;  // in AttentionPlan::order
  i64 shared;  // leading positions whose blocks are the same for all its queries; a multiple of kPage
};

struct AttentionPlan {
  static constexpr i64 kAllShared = i64(1) << 40;
  std::vector<int32_t> order;
  std::vector<Bundle> bundles;

  void make(const Attend& op, i64 max_queries) {
    order.clear(), bundles.clear(), short_runs_.clear();
    for (i64 begin = 0, end; begin < *op.rows; begin = end) {
      const int32_t start = op.tokens.table_starts[token_of(op, begin)];
      for (end = begin + 1; end < *op.rows && op.tokens.table_starts[token_of(op, end)] == start;) ++end;
      if (2 * (end - begin) <= max_queries) {
        const i64 earlier_blocks = op.tokens.positions[token_of(op, begin)] / op.cache.block_size;
        short_runs_.push_back({{begin, end}, op.tokens.tables + start, op.tokens.tables + start + earlier_blocks});
      } else {
        for (i64 first = begin; first < end; first += max_queries) open({first, std::min(end, first + max_queries)});
      }
    }
    std::sort(short_runs_.begin(), short_runs_.end(), [](const Run& a, const Run& b) {
      const auto [x, y] = std::mismatch(a.blocks, a.blocks_end, b.blocks, b.blocks_end);
      if (x == a.blocks_end && y == b.blocks_end) return a.queries.begin < b.queries.begin;
      return x == a.blocks_end || (y != b.blocks_end && *x < *y);
    });
    for (size_t i = 0, members = 0; i < short_runs_.size(); ++i, ++members) {
      const Run& run = short_runs_[i];
      if (members > 0 && bundles.back().queries.size() + run.queries.size() <= max_queries) {
        Bundle& bundle = bundles.back();
        const Run& previous = short_runs_[i - 1];
        const i64 blocks = std::mismatch(run.blocks, run.blocks_end, previous.blocks, previous.blocks_end).first - run.blocks;
        const i64 shared = std::min(bundle.shared, blocks * op.cache.block_size / kPage * kPage);
        if (shared * i64(members) > bundle.shared * i64(members - 1)) {  // joining saves more reads than it loses
          bundle.shared = shared;
          extend(run.queries);
          continue;
        }
      }
      open(run.queries);
      members = 0;
    }
  }

  static i64 token_of(const Attend& op, i64 query) { return op.select ? op.select[query] : query; }

 private:
  struct Run {  // consecutive queries of one sequence, and its blocks before them
    Range queries;
    const int32_t *blocks, *blocks_end;
  };

  void open(Range queries) {
    bundles.push_back({{i64(order.size()), 0}, kAllShared});
    extend(queries);
  }
  void extend(Range queries) {
    for (i64 query = queries.begin; query < queries.end; ++query) order.push_back(query);
    bundles.back().queries.end = order.size();
  }

  std::vector<Run> short_runs_;
};
