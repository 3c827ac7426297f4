// The C entry points, which Python calls through ctypes. They need neither torch's headers nor Python's.
#include <cfenv>
#include <string_view>

#include "instruction_set.h"
#ifdef _OPENMP
#include <omp.h>
#endif

extern "C" {

// Null if this processor lacks the instruction set.
const InstructionSet* megaroll_instruction_set(const char* text) {
  const std::string_view name = text;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx512" && has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw"))
    return &avx512::instruction_set;
  if (name == "avx2" && has_avx2) return &avx2::instruction_set;
#elif defined(__aarch64__)
  if (name == "neon") return &neon::instruction_set;
#endif
  return name == "portable" ? &portable::instruction_set : nullptr;
}

// Bit 0 is set if the AVX-512 kernels may use the dot-product instruction for bfloat16, and bit 1 for int8.
int megaroll_dot_products() {
#if defined(__x86_64__)
  return (__builtin_cpu_supports("avx512bf16") ? 1 : 0) + (__builtin_cpu_supports("avx512vnni") ? 2 : 0);
#endif
  return 0;
}

// Run the operations in order, in one parallel region. OpenMP's threads are the ones that torch uses.
// Returns false if scratch memory ran out. It starts at `position`, and leaves there how far it came: to `count`,
// unless a collective is still waiting for another rank.
bool megaroll_resume(const InstructionSet* kernels, const Op* ops, i64 count, int threads, Position* position) {
  Team team(threads);
  const Position start = *position;
#pragma omp parallel num_threads(threads)
  {
#ifdef _OPENMP
    Worker worker(team, omp_get_thread_num(), omp_get_num_threads());
#else
    Worker worker(team, 0, 1);
#endif
    // A host that flushes subnormals on some threads must not change our results.
    std::fenv_t hosts;
    std::fegetenv(&hosts);
    std::fesetenv(FE_DFL_ENV);
    for (i64 i = start.op; i < count; ++i) {
      worker.begin({i, i == start.op ? start.phase : 0});
      try {
        kernels->execute(ops[i], worker);
      } catch (const std::bad_alloc&) {
        team.out_of_memory = true;
        worker.stop(0);  // or other ranks would get unfinished sums
      }
      if (i + 1 < count) worker.finish_operation();
      if (worker.stopped()) break;
    }
    std::fesetenv(&hosts);
  }
  *position = {std::min<i64>(team.stop_op, count), team.stop_phase};
  return !team.out_of_memory;
}

// For a program with no collectives.
bool megaroll_run(const InstructionSet* kernels, const Op* ops, i64 count, int threads) {
  Position start{};
  return megaroll_resume(kernels, ops, count, threads, &start);
}

i64 megaroll_await_others(const Link* link) { return await_others(*link); }
void megaroll_raise_to(Signal* signal, i64 count) { raise_to(*signal, count); }
bool megaroll_wait_for(Signal* signal, i64 count, i64 spin_nanoseconds) { return wait_for(*signal, count, spin_nanoseconds); }

// Lets Python check that its mirror of abi.h is the one that this library was built from.
i64 megaroll_size_of(i64 kind) {
  constexpr i64 sizes[] = {sizeof(Pack),   sizeof(Embed), sizeof(Linear), sizeof(HeadLinear),
                           sizeof(Normalize), sizeof(Activate),
                           sizeof(Gather), sizeof(Store), sizeof(Attend), sizeof(Sample),    sizeof(Shrink),
                           sizeof(Expand), sizeof(Add), sizeof(Scale), sizeof(Route), sizeof(GroupByExpert),
                           sizeof(ExpertLinear), sizeof(CombineExperts),
                           sizeof(MatrixProducts), sizeof(AttentionGradient), sizeof(NormGradient),
                           sizeof(SwigluGradient), sizeof(SoftmaxStatistics), sizeof(SoftmaxGradient),
                           sizeof(AllReduce), sizeof(AllGather), sizeof(AllToAll), sizeof(PlanDispatch),
                           sizeof(AddExpertBiases),
                           sizeof(CopyRuns), sizeof(Convolve), sizeof(Scan), sizeof(GatedNorm), sizeof(ScanGradient)};
  return kind < i64(std::size(sizes)) ? sizes[kind] : 0;
}
}
