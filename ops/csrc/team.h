// The threads that run one program: their barrier, their shares of the work and their scratch memory.
#pragma once
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <new>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#include "abi.h"
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

constexpr int kLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
inline i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

inline i64 l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const i64 reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 512 << 10;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

// Part `index` of `count` items cut into `parts` nearly equal ranges.
inline Range part_of(i64 count, i64 parts, i64 index) { return {count * index / parts, count * (index + 1) / parts}; }

struct Team {
  struct alignas(2 * kLine) Counter {
    std::atomic<i64> value{0};
  };
  explicit Team(int max_threads) : taken(2 * max_threads) {}

  Counter arrivals;
  std::vector<Counter> taken;  // two for each thread: operations alternate, so one can be reset while the other is used
  std::atomic<bool> out_of_memory{false};
  std::atomic<i64> stop_op{std::numeric_limits<i64>::max()}, stop_phase{0};
};

class Worker {
 public:
  Worker(Team& team, int index, int count) : index(index), count(count), team_(team) {}
  const int index, count;

  Range share(i64 items) const { return part_of(items, count, index); }

  // Up to `most` items: from our own share in order, so that prefetching works, and then from slower threads'.
  Range take(i64 items, i64 most) {
    for (; emptied_ < count; ++emptied_) {
      const int owner = (index + emptied_) % count;
      const Range range = part_of(items, count, owner);
      const i64 step = range.empty() ? 1 : ceil_div(range.size(), ceil_div(range.size(), most));
      const i64 begin = range.begin + counter(owner, finished_).fetch_add(step, std::memory_order_relaxed);
      if (begin < range.end) return {begin, std::min(begin + step, range.end)};
    }
    return {0, 0};
  }

  // Wait until every thread has finished the operation. A decode step has hundreds, so spin before yielding.
  void finish_operation() {
    emptied_ = 0;
    counter(index, ++finished_).store(0, std::memory_order_relaxed);
    team_.arrivals.value.fetch_add(1, std::memory_order_acq_rel);
    for (int spins = 0; team_.arrivals.value.load(std::memory_order_acquire) < finished_ * count; ++spins) {
      if (spins > 4096) std::this_thread::yield();
      relax();
    }
  }

  void begin(Position position) { position_ = position; }
  i64 first_phase() const { return position_.phase; }

  // End the program after this operation, which can be resumed at `phase`. The others see it after the next barrier.
  void stop(i64 phase) {
    team_.stop_phase = phase;
    team_.stop_op = position_.op;
  }
  bool stopped() const { return team_.stop_op.load(std::memory_order_relaxed) <= position_.op; }

  // Aligned memory that this thread keeps between calls. Valid until the next request.
  static float* scratch(i64 floats) {
    thread_local std::vector<float> memory;
    const size_t needed = floats + kLine / sizeof(float);
    if (memory.size() < needed) {
      memory = std::vector<float>();
      memory.resize(needed);
    }
    float* start = reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory.data()), kLine));
#ifdef __SANITIZE_ADDRESS__  // what an earlier, larger request left would hide an overrun
    ASAN_POISON_MEMORY_REGION(memory.data(), memory.size() * sizeof(float));
    ASAN_UNPOISON_MEMORY_REGION(start, floats * sizeof(float));
#endif
    return start;
  }

 private:
  std::atomic<i64>& counter(int thread, i64 operation) { return team_.taken[2 * thread + operation % 2].value; }

  Team& team_;
  Position position_{};
  i64 finished_ = 0;
  int emptied_ = 0;
};
