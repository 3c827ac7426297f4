// Counters in shared memory, on which one process waits for another. Every wait ends soon, so that Python can
// look for a dead rank and for Ctrl-C, and then wait again.
#pragma once
#include <chrono>
#include <climits>

#include "team.h"
#ifdef __linux__
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#endif

// Only one process raises it. It starts as zeroed memory, and its count may wrap.
struct alignas(2 * kLine) Signal {
  std::atomic<uint32_t> count, sleepers;
  std::atomic<int32_t> cpu;  // where it was last raised
  i64 sizes[2];  // of the operations that a link's two slots belong to
};
static_assert(sizeof(Signal) == 128, "ops/exchange.py has this size too");

#ifdef __linux__
inline int current_cpu() { return sched_getcpu(); }
inline void wake_sleepers(Signal& signal) { syscall(SYS_futex, &signal.count, FUTEX_WAKE, INT_MAX); }
inline void sleep_while(Signal& signal, uint32_t count, i64 nanoseconds) {
  const timespec limit{0, long(nanoseconds)};
  syscall(SYS_futex, &signal.count, FUTEX_WAIT, count, &limit);
}
#else  // where Python makes no shared memory
inline int current_cpu() { return 0; }
inline void wake_sleepers(Signal&) {}
inline void sleep_while(Signal&, uint32_t, i64) { std::this_thread::yield(); }
#endif

inline void raise_to(Signal& signal, uint32_t count) {
  signal.cpu.store(current_cpu(), std::memory_order_relaxed);
  signal.count.store(count);
  if (signal.sleepers.load()) wake_sleepers(signal);
}

// Spins for a while, since waking takes longer than most waits within a step, and then sleeps. False if it gave up.
inline bool wait_for(Signal& signal, uint32_t count, i64 spin_nanoseconds) {
  constexpr i64 kGiveUpNanoseconds = 100'000'000, kYieldNanoseconds = 50'000;
  uint32_t seen;
  const auto reached = [&] { return int32_t((seen = signal.count.load()) - count) >= 0; };
  if (reached()) return true;
  const auto start = std::chrono::steady_clock::now();
  const auto waited = [&] { return i64(std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count()); };
  // Spinning on the other process's own processor would only hold it up.
  for (i64 time = 0; time < spin_nanoseconds && signal.cpu.load(std::memory_order_relaxed) != current_cpu(); time = waited()) {
    for (int spins = 0; spins < 32; ++spins) {
      if (reached()) return true;
      relax();
    }
    if (time > kYieldNanoseconds) std::this_thread::yield();
  }
  signal.sleepers.fetch_add(1);
  for (i64 left; !reached() && (left = kGiveUpNanoseconds - waited()) > 0;) sleep_while(signal, seen, left);
  signal.sleepers.fetch_sub(1);
  return reached();
}

inline Signal& signal_of(const Link& link, i64 rank) {
  return *reinterpret_cast<Signal*>(link.memory + rank * (sizeof(Signal) + 2 * link.slot_floats * sizeof(float)));
}

// A rank's two slots alternate. Once all have come to a meeting, all have read what was posted for the one before.
inline float* slot_for(const Link& link, i64 rank, i64 meeting) {
  return reinterpret_cast<float*>(&signal_of(link, rank) + 1) + meeting % 2 * link.slot_floats;
}

// Tell the others that our slot is ready. `size` is a number on which they must agree.
inline void arrive(Link& link, i64 size) {
  Signal& ours = signal_of(link, link.rank);
  ours.sizes[link.meetings % 2] = size;
  raise_to(ours, ++link.meetings);
}

enum Attendance : i64 { kAllArrived = -1, kOutOfStep = -2 };

// An Attendance, or else a rank that has yet to arrive.
inline i64 await_others(const Link& link) {
  const i64 slot = (link.meetings - 1) % 2;
  for (i64 rank = 0; rank < link.size; ++rank) {
    if (!wait_for(signal_of(link, rank), link.meetings, link.spin_nanoseconds)) return rank;
    if (signal_of(link, rank).sizes[slot] != signal_of(link, link.rank).sizes[slot]) return kOutOfStep;
  }
  return kAllArrived;
}
