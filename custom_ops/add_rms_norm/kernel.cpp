// x = x1 + x2, and y = RmsNorm(x, gamma).
#include "_norm/rows.h"

namespace opfuse {
namespace {

Kernel make_kernel(const Attributes& attributes) {
  return [epsilon = attributes.real("epsilon", 1e-6f)](const Context& context) {
    const Tensor x1 = context.input(0), x2 = context.input(1);
    require(x1.present && x2.present && x1.dtype == x2.dtype, "x1 and x2 are required, and must have one dtype");
    require(x2.shape == x1.shape, "x2 has shape ", x2.shape, ", but x1 has ", x1.shape);
    normalise_rows(context, x1, x2, context.input(2), epsilon);
  };
}

const bool defined = [] {
  for (DType t : kFloatTypes) define({"AddRmsNorm", {{t}, {t}, {t}}, {{t}, {DType::kFloat32}, {t}}, make_kernel, true});
  return true;
}();

}  // namespace
}  // namespace opfuse
