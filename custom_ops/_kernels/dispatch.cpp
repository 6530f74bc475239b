#include "_kernels/dispatch.h"

#include <cstdlib>
#include <string_view>

namespace opfuse::simd {
namespace {

[[maybe_unused]] bool is_limited_to(std::string_view name) {
  const char* limit = std::getenv("OPFUSE_ISA");
  return limit && limit == name;
}

InstructionSet choose() {
#if defined(OPFUSE_HAS_AVX)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which older Clang cannot ask for.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!has_avx2 || is_limited_to("sse2")) return InstructionSet::kBaseline;
  if (!has_avx512 || is_limited_to("avx2")) return InstructionSet::kAvx2;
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

bool uses_bfloat16_dots() {
#if defined(OPFUSE_HAS_BFLOAT16_DOTS)
  // On Intel's processors they are slower than float32.
  static const bool chosen = instruction_set() == InstructionSet::kAvx512 && !is_limited_to("avx512") &&
                             __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  return chosen;
#else
  return false;
#endif
}

}  // namespace opfuse::simd
