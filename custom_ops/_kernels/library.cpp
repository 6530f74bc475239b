// Entry points of the native kernel library.
#include "_kernels/ort/op.h"
#include "_kernels/simd/loops.h"

using namespace opfuse;

OPFUSE_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return register_domain("ai.opfuse", options, base);
}

OPFUSE_EXPORT const char* opfuse_instruction_set() {
  return simd::loops_for<simd::VectorLoops>(DType::kFloat32).instruction_set;
}

OPFUSE_EXPORT int opfuse_uses_bfloat16_dots() { return simd::uses_bfloat16_dots(); }
