// y = x / sqrt(mean(x * x) + epsilon) * gamma, over gamma's axes.
#include "_norm/rows.h"

namespace opfuse {
namespace {

Kernel make_kernel(const Attributes& attributes) {
  return [epsilon = attributes.real("epsilon", 1e-6f)](const Context& context) {
    normalise_rows(context, context.input(0), Tensor{}, context.input(1), epsilon);
  };
}

const bool defined = [] {
  for (DType t : kFloatTypes) {
    for (DType g : kFloatTypes) define({"RmsNorm", {{t}, {g}}, {{t}, {DType::kFloat32}}, make_kernel, true});
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
