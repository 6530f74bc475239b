// Entry points of the native kernel library.
#include "ort/op.h"
#include "simd/routines.h"

using namespace opfuse;

OPFUSE_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return register_domain("ai.opfuse", options, base);
}

OPFUSE_EXPORT const char* opfuse_instruction_set() { return simd::best().name; }
