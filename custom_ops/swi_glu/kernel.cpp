// y = silu(left half) * right half.
#include "_gate/gate.h"

namespace opfuse {
namespace {

Kernel make_kernel(const Attributes& attributes) {
  return Gate{&simd::GateLoops::silu, attributes.integer("dim", -1), true};
}

const bool defined = [] {
  for (DType t : kFloatTypes) define({"SwiGlu", {{t}, {t, true}}, {{t}}, make_kernel, true});
  return true;
}();

}  // namespace
}  // namespace opfuse
