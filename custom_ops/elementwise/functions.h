// What a step may compute. opfuse/core/expressions/functions.py has the same list, with each function's meaning.
#pragma once

#include <cstdint>

// Each entry is a name, the kinds of its operands, the kind of its result, and its rough cost beside an addition.
// The kinds are n for a number, t for a truth value, and s for a setting, which is always a literal.
// clang-format off
#define OPFUSE_FUNCTIONS(F) \
  F(Add, "nn", 'n', 1)          F(Sub, "nn", 'n', 1)            F(Mul, "nn", 'n', 1)            \
  F(Div, "nn", 'n', 3)          F(Pow, "nn", 'n', 30)           F(Min, "nn", 'n', 1)            \
  F(Max, "nn", 'n', 1)          F(Clip, "nnn", 'n', 2)          F(Neg, "n", 'n', 1)             \
  F(Abs, "n", 'n', 1)           F(Sign, "n", 'n', 1)            F(Floor, "n", 'n', 1)           \
  F(Ceil, "n", 'n', 1)          F(Round, "n", 'n', 1)           F(Reciprocal, "n", 'n', 3)      \
  F(Sqrt, "n", 'n', 4)          F(Exp, "n", 'n', 5)             F(Log, "n", 'n', 7)             \
  F(Sin, "n", 'n', 6)           F(Cos, "n", 'n', 6)             F(Tanh, "n", 'n', 8)            \
  F(Erf, "n", 'n', 10)          F(Relu, "n", 'n', 1)            F(PRelu, "nn", 'n', 1)          \
  F(LeakyRelu, "ns", 'n', 1)    F(HardSigmoid, "nss", 'n', 2)   F(HardSwish, "n", 'n', 2)       \
  F(Sigmoid, "n", 'n', 7)       F(Softplus, "n", 'n', 15)       F(Softsign, "n", 'n', 3)        \
  F(Elu, "ns", 'n', 7)          F(Selu, "nss", 'n', 7)          F(Mish, "n", 'n', 15)           \
  F(Gelu, "n", 'n', 18)         F(GeluTanh, "n", 'n', 15)       F(Less, "nn", 't', 1)           \
  F(LessOrEqual, "nn", 't', 1)  F(Greater, "nn", 't', 1)        F(GreaterOrEqual, "nn", 't', 1) \
  F(Equal, "nn", 't', 1)        F(IsNaN, "n", 't', 1)           F(Not, "t", 't', 1)             \
  F(And, "tt", 't', 1)          F(Or, "tt", 't', 1)             F(Xor, "tt", 't', 1)            \
  F(Where, "tnn", 'n', 2)       F(ToBool, "n", 't', 1)          F(ToFloat, "t", 'n', 1)         \
  F(ToFloat16, "n", 'n', 2)     F(ToBFloat16, "n", 'n', 2)
// clang-format on

namespace opfuse::elementwise {

constexpr int kMaxInputs = 32, kMaxSteps = 256, kMaxOutputs = 16, kMaxOperands = 3;
constexpr char kNumber = 'n', kTruth = 't', kSetting = 's';

// A set of inputs or of outputs, with one bit for each.
using Set = uint32_t;

enum class Function : uint8_t {
#define OPFUSE_NAME(name, ...) k##name,
  OPFUSE_FUNCTIONS(OPFUSE_NAME)
#undef OPFUSE_NAME
};

struct FunctionRecord {
  const char *name, *takes;
  char gives;
  int cost;
};

constexpr FunctionRecord kFunctions[] = {
#define OPFUSE_RECORD(name, ...) {#name, __VA_ARGS__},
    OPFUSE_FUNCTIONS(OPFUSE_RECORD)
#undef OPFUSE_RECORD
};

constexpr int kFunctionCount = sizeof kFunctions / sizeof *kFunctions;

}  // namespace opfuse::elementwise
