#include <cstdlib>
#include <cstring>

#include "simd/routines.h"

namespace opfuse::simd {

extern const Routines kBaseline;
extern const Routines kAvx2;

namespace {

const Routines& choose() {
#if OPFUSE_HAS_AVX2
  const char* forced = std::getenv("OPFUSE_ISA");
  const bool allowed = !forced || std::strcmp(forced, kBaseline.name) != 0;
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which older Clang cannot ask for.
  if (allowed && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2;
#endif
  return kBaseline;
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
