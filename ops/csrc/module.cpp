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
// Returns false if scratch memory ran out.
bool megaroll_run(const InstructionSet* kernels, const Op* ops, i64 count, int threads) {
  Team team(threads);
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
    for (i64 i = 0; i < count; ++i) {
      try {
        kernels->execute(ops[i], worker);
      } catch (const std::bad_alloc&) {
        team.out_of_memory = true;
      }
      if (i + 1 < count) worker.finish_operation();
    }
    std::fesetenv(&hosts);
  }
  return !team.out_of_memory;
}

// Lets Python check that its mirror of abi.h is the one that this library was built from.
i64 megaroll_size_of(i64 kind) {
  constexpr i64 sizes[] = {sizeof(Pack),   sizeof(Embed), sizeof(Linear), sizeof(Normalize), sizeof(Activate),
                           sizeof(Gather), sizeof(Store), sizeof(Attend), sizeof(Sample),    sizeof(Shrink),
                           sizeof(Expand), sizeof(Add), sizeof(Scale), sizeof(Route), sizeof(GroupByExpert),
                           sizeof(ExpertLinear), sizeof(CombineExperts),
                           sizeof(MatrixProducts), sizeof(AttentionGradient), sizeof(NormGradient),
                           sizeof(SwigluGradient), sizeof(SoftmaxStatistics), sizeof(SoftmaxGradient)};
  return kind < i64(std::size(sizes)) ? sizes[kind] : 0;
}
}
