// y = gelu(one half) * the other half.
#include "_gate/gate.h"

namespace opfuse {
namespace {

Kernel make_kernel(const Attributes& attributes) {
  const int64_t approximate = attributes.integer("approximate", 1);
  require(approximate == 0 || approximate == 1, "approximate must be 0 (erf) or 1 (tanh), not ", approximate);
  return Gate{approximate ? &simd::GateLoops::tanh_gelu : &simd::GateLoops::erf_gelu, attributes.integer("dim", -1),
              attributes.integer("activate_left", 0) != 0};
}

const bool defined = [] {
  for (DType t : kFloatTypes) define({"GeGluV2", {{t}, {t, true}}, {{t}, {t, true}}, make_kernel, true});
  return true;
}();

}  // namespace
}  // namespace opfuse
