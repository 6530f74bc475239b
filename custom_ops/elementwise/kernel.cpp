// Evaluates an expression over inputs that broadcast.
#include <cmath>

#include "_kernels/simd/loops.h"
#include "elementwise/program.h"

namespace opfuse::elementwise {
namespace {

float rounded(float x, DType dtype) {
  uint16_t bits;
  simd::loops_for<simd::VectorLoops>(dtype).narrow(&x, &bits, 1);
  simd::loops_for<simd::VectorLoops>(dtype).widen(&bits, &x, 1);
  return x;
}

float apply(Function function, float a, float b, float c) {
  using F = Function;
  const double x = a;
  const auto softplus = [x] { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); };
  switch (function) {
    case F::kAdd: return a + b;
    case F::kSub: return a - b;
    case F::kMul: return a * b;
    case F::kDiv: return a / b;
    case F::kPow: return b == 2 ? a * a : b == 3 ? a * a * a : std::pow(a, b);
    case F::kMin: return b != b ? b : std::min(a, b);
    case F::kMax: return b != b ? b : std::max(a, b);
    case F::kClip: return std::min(std::max(a, b), c);
    case F::kNeg: return -a;
    case F::kAbs: return std::abs(a);
    case F::kSign: return a != a ? a : (a > 0) - (a < 0);
    case F::kFloor: return std::floor(a);
    case F::kCeil: return std::ceil(a);
    case F::kRound: return std::rint(a);
    case F::kReciprocal: return 1 / a;
    case F::kSqrt: return std::sqrt(a);
    case F::kExp: return std::exp(a);
    case F::kLog: return std::log(a);
    case F::kSin: return std::sin(a);
    case F::kCos: return std::cos(a);
    case F::kTanh: return std::tanh(a);
    case F::kErf: return std::erf(a);
    case F::kRelu: return std::max(a, 0.0f);
    case F::kPRelu: return a > 0 ? a : a * b;
    case F::kLeakyRelu: return a >= 0 ? a : a * b;
    case F::kHardSigmoid: return std::clamp(a * b + c, 0.0f, 1.0f);
    case F::kHardSwish: return a * std::clamp(a * (1.0f / 6) + 0.5f, 0.0f, 1.0f);
    case F::kSigmoid: return 1 / (1 + std::exp(-x));
    case F::kSoftplus: return softplus();
    case F::kSoftsign: return a / (1 + std::abs(a));
    case F::kElu: return a >= 0 ? a : b * std::expm1(x);
    case F::kSelu: return c * (a >= 0 ? a : b * std::expm1(x));
    case F::kMish: return x * std::tanh(softplus());
    case F::kGelu: return x / 2 * std::erfc(-x * M_SQRT1_2);
    case F::kGeluTanh: return x / (1 + std::exp(-M_2_SQRTPI * M_SQRT2 * (x + 0.044715 * x * x * x)));
    case F::kLess: return a < b;
    case F::kLessOrEqual: return a <= b;
    case F::kGreater: return a > b;
    case F::kGreaterOrEqual: return a >= b;
    case F::kEqual: return a == b;
    case F::kIsNaN: return a != a;
    case F::kNot: return !a;
    case F::kAnd: return a && b;
    case F::kOr: return a || b;
    case F::kXor: return a != b;
    case F::kWhere: return a ? b : c;
    case F::kToBool: return a != 0;
    case F::kToFloat: return a;
    case F::kToFloat16: return rounded(a, DType::kFloat16);
    default: return rounded(a, DType::kBFloat16);
  }
}

float element(const Tensor& x, const Shape& shape, int64_t index) {
  int64_t offset = 0, stride = 1;
  for (size_t axis = 1; axis <= x.shape.size(); ++axis) {
    const int64_t size = x.shape.end()[-axis], whole = shape.end()[-axis];
    offset += index % whole % size * stride;
    stride *= size, index /= whole;
  }
  const void* source = x.at(offset);
  if (byte_size(x.dtype) == 1) return *static_cast<const uint8_t*>(source);
  if (x.dtype == DType::kInt32) return *static_cast<const int32_t*>(source);
  if (x.dtype == DType::kInt64) return *static_cast<const int64_t*>(source);
  float value;
  simd::loops_for<simd::VectorLoops>(x.dtype).widen(source, &value, 1);
  return value;
}

// Between nodes that it runs in float32, ONNX Runtime turns a node's float16 operands into float32.
bool fits(const Tensor& x, const Port& port) {
  return x.dtype == port.dtype || (x.dtype == DType::kFloat32 && port.dtype == DType::kFloat16);
}

void compute(const Program& program, const Context& context) {
  require(context.input_count() == program.inputs.size() && context.output_count() == program.outputs.size(),
          "the expression has ", program.inputs.size(), " inputs and ", program.outputs.size(), " outputs");
  std::vector<Tensor> inputs;
  for (const Port& port : program.inputs) {
    inputs.push_back(context.input(port.value));
    require(inputs.back().present && fits(inputs.back(), port), "input ", port.value, " has the wrong dtype");
  }
  for (size_t index = 0; index < program.outputs.size(); ++index) {
    const Port port = program.outputs[index];
    const Set sources = program.values[port.value].sources;
    Shape shape;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!(sources >> i & 1)) continue;
      const Shape& given = inputs[i].shape;
      if (given.size() > shape.size()) shape.insert(shape.begin(), given.size() - shape.size(), 1);
      for (size_t axis = 1; axis <= given.size(); ++axis) {
        int64_t &size = shape.end()[-axis], other = given.end()[-axis];
        require(size == other || size == 1 || other == 1, "the shapes do not broadcast");
        if (size == 1) size = other;
      }
    }
    const Tensor y = context.output(index, shape);
    if (!y.present) continue;
    require(fits(y, port), "output ", index, " has the wrong dtype");
    context.parallel_for(y.size(), 1 << 12, [&](int64_t begin, int64_t end) {
      std::vector<float> values(program.values.size());
      for (int64_t at = begin; at < end; ++at) {
        for (int i = 0; i <= port.value; ++i) {
          const Value& value = program.values[i];
          if (value.sources & ~sources) continue;
          const auto operand = [&](size_t k) { return k < value.operands.size() ? values[value.operands[k]] : 0; };
          values[i] = value.role == Value::kInput     ? element(inputs[i], shape, at)
                      : value.role == Value::kLiteral ? value.literal
                                                      : apply(value.function, operand(0), operand(1), operand(2));
          if (value.role == Value::kInput && inputs[i].dtype != program.inputs[i].dtype) values[i] = rounded(values[i], DType::kFloat16);
        }
        if (y.dtype != port.dtype) values[port.value] = rounded(values[port.value], port.dtype);
        if (y.dtype == DType::kBool) {
          *static_cast<bool*>(y.at(at)) = values[port.value] != 0;
        } else {
          simd::loops_for<simd::VectorLoops>(y.dtype).narrow(&values[port.value], y.at(at), 1);
        }
      }
    });
  }
}

Kernel make_kernel(const Attributes& attributes) {
  return [program = Parser::parse(attributes.text("expression"))](const Context& context) { compute(program, context); };
}

const bool defined = (define({"Elementwise", {kAnyOperands}, {kAnyOperands}, make_kernel}), true);

}  // namespace
}  // namespace opfuse::elementwise
