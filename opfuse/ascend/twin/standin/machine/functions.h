// What each vector call computes for one element, which types it takes, and how much tmp it needs.
#pragma once
#include "numbers.h"

namespace twin {

static const char* const kOpNames[] = {
    "Add", "Sub", "Mul", "Div", "Max", "Min", "Adds", "Muls", "Maxs", "Mins", "LeakyRelu", "Abs", "Sqrt", "Exp",
    "Ln", "Relu", "Reciprocal", "Rsqrt", "Sigmoid", "Tanh", "Erf", "Gelu", "Sin", "Cos", "Power", "Floor", "Ceil", "Round",
};

static bool takes(Op op, Type type) {
    if (is_float(type)) return true;
    if (op == Op::Relu || op == Op::Power) return type == Int32;
    return op <= Op::Mins && op != Op::Div && (type == Int16 || type == Int32);
}

static double clamped(double x, double limit) { return x > limit ? limit : x < -limit ? -limit : x; }
static double in_type(double x, Type type) { return type == Float ? float(x) : round_to_type(x, type, Rounding::CAST_RINT); }

// Reciprocal and Rsqrt are estimates, good to about three digits.
static double estimated(double x) { return round_to_precision(x, 8, -126, Rounding::CAST_RINT); }

// Outside a call's documented range, its result is NaN here.
static double within(double x, double limit) { return fabs(x) <= limit ? x : NAN; }
static double roundable(double x) { return chip.family == Chip310P ? within(x, INT32_MAX) : x; }

static double compute(Op op, Type type, double a, double b) {
    switch (op) {
        case Op::Add: case Op::Adds: return a + b;
        case Op::Sub: return a - b;
        case Op::Mul: case Op::Muls: return type == Int32 ? int32_t(int64_t(a) * int64_t(b)) : a * b;
        case Op::Div: return a / b;
        case Op::Max: case Op::Maxs: return a > b || isnan(a) ? a : b;
        case Op::Min: case Op::Mins: return a < b || isnan(a) ? a : b;
        case Op::LeakyRelu: return a >= 0 ? a : a * b;
        case Op::Abs: return fabs(a);
        case Op::Sqrt: return sqrt(a);
        case Op::Exp: return exp(a);
        case Op::Ln: return log(a);
        case Op::Relu: return a <= 0 ? 0 : a;
        case Op::Reciprocal: return estimated(1 / a);
        case Op::Rsqrt: return estimated(1 / sqrt(a));
        case Op::Sigmoid: return 1 / in_type(1 + in_type(exp(-a), type), type);
        case Op::Tanh: {
            float grown = float(exp(2 * clamped(a, 8.8)));
            return (grown - 1) / (grown + 1);
        }
        case Op::Erf: return erf(clamped(a, 3.92));
        case Op::Gelu: return a / (1 + exp(-sqrt(8 / M_PI) * (a + 0.044715 * a * a * a)));
        case Op::Sin: return sin(within(a, 65504));
        case Op::Cos: return cos(within(a, 65504));
        case Op::Power: return pow(a, b);
        // Adding 0 turns -0 into +0, as the Cast beneath these does.
        case Op::Floor: return floor(roundable(a)) + 0.0;
        case Op::Ceil: return ceil(roundable(a)) + 0.0;
        case Op::Round: return rint(a) + 0.0;
    }
    return NAN;
}

static bool holds(Comparison mode, double a, double b) {
    switch (mode) {
        case Comparison::LT: return a < b;
        case Comparison::GT: return a > b;
        case Comparison::LE: return a <= b;
        case Comparison::GE: return a >= b;
        case Comparison::EQ: return a == b;
        // Unlike IEEE's, this is false for NaN.
        default: return a < b || a > b;
    }
}

// How many tensors of the operand's size a library call can use.
static int tmp_factor(Op op, bool is_half, bool has_scalar) {
    bool is_310p = chip.family == Chip310P;
    switch (op) {
        case Op::Sigmoid: return 1;
        case Op::Tanh: return is_half ? 4 : 1;
        case Op::Gelu: return 3;
        case Op::Power: return is_half ? 14 + 2 * is_310p : 4 + has_scalar + is_310p;
        case Op::Floor: return is_half ? 2 : 0;
        case Op::Ceil: return is_half ? 2 : 1;
        case Op::Round: return is_half + is_310p;
        default: return is_half ? 8 : 3;
    }
}

void query_tmp(Op op, int64_t count, uint32_t type_size, bool has_scalar, uint32_t& most, uint32_t& least) {
    int64_t factor = tmp_factor(op, type_size == 2, has_scalar), extra = op == Op::Power ? 256 : 0;
    int64_t bytes = count * (op == Op::Gelu ? 4 : type_size);
    least = factor * 256 + extra;
    most = factor * (bytes > 256 ? bytes : 256) + extra;
}

static const char* const kRoundingNames[] = {"NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD"};

// The modes that this chip has for a Cast, one bit each.
static int cast_modes(Type from, Type to) {
    constexpr int none = 1, rint = 2, five = 62, odd = 64;
    bool is_310p = chip.family == Chip310P;
    auto is_byte = [](Type type) { return type == Int8 || type == UInt8; };
    if (is_310p && (from == BFloat16 || to == BFloat16)) return 0;
    if ((to == Float && (from == Half || from == BFloat16)) || (to == Half && is_byte(from))) return none;
    if (from == Float && to == Half) return is_310p ? odd | none : five | odd | none;
    if (from == Float && (to == BFloat16 || to == Float)) return is_310p ? 0 : five;
    if (is_float(from) && to == Int32) return five;
    if (from == Int32 && to == Float) return is_310p ? none : five | none;
    if (from == Half && is_byte(to)) return is_310p ? (five | none) & ~rint : five | none;
    return 0;
}

static double converted(double value, Type from, Type to, Rounding mode) {
    if (from == to) return round_to_integer(value, mode) + 0.0;
    if (to == Float && from != Int32) return value;
    if (to == Half || to == Float || to == BFloat16) return round_to_type(value, to, mode);
    double low = to == Int32 ? INT32_MIN : to == Int8 ? INT8_MIN : 0;
    double high = to == Int32 ? INT32_MAX : to == Int8 ? INT8_MAX : UINT8_MAX;
    return isnan(value) ? 0 : fmax(low, fmin(high, round_to_integer(value, mode)));
}

}  // namespace twin
