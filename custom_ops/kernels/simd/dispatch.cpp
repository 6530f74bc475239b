#include <cstdlib>
#include <cstring>

#include "simd/routines.h"

namespace opfuse::simd {

extern const Routines kBaseline;
extern const Routines kAvx2;
extern const Routines kAvx512;

namespace {

const Routines& choose() {
#if OPFUSE_HAS_AVX
  const char* limit = std::getenv("OPFUSE_ISA");
  const auto is_limit = [limit](const Routines& table) { return limit && !std::strcmp(limit, table.name); };
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which older Clang cannot ask for.
  if (is_limit(kBaseline) || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kBaseline;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 && !is_limit(kAvx2) ? kAvx512 : kAvx2;
#else
  return kBaseline;
#endif
}

}  // namespace

const Routines& best() {
  static const Routines& chosen = choose();
  return chosen;
}

const TypedRoutines& routines_for(DType dtype) {
  const Routines& all = best();
  return dtype == DType::kFloat32 ? all.float32 : dtype == DType::kFloat16 ? all.float16 : all.bfloat16;
}

}  // namespace opfuse::simd
