#include "_kernels/dispatch.h"

#include <cstdlib>
#include <string_view>

namespace opfuse::simd {
namespace {

InstructionSet choose() {
#if defined(OPFUSE_HAS_AVX)
  const char* setting = std::getenv("OPFUSE_ISA");
  const std::string_view limit = setting ? setting : "";
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which older Clang cannot ask for.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!has_avx2 || limit == "sse2") return InstructionSet::kBaseline;
  if (!has_avx512 || limit == "avx2") return InstructionSet::kAvx2;
  return InstructionSet::kAvx512;
#else
  return InstructionSet::kBaseline;
#endif
}

}  // namespace

InstructionSet instruction_set() {
  static const InstructionSet chosen = choose();
  return chosen;
}

}  // namespace opfuse::simd
