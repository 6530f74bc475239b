// The element types, and rounding to them.
#pragma once
#include "faults.h"

namespace twin {

constexpr int64_t kBlock = 32;

static const char* const kTypeNames[] = {"half",    "float",  "bfloat16_t", "bool",     "uint8_t",
                                         "int32_t", "int64_t", "int8_t",    "int16_t",  "uint16_t",
                                         "uint32_t", "uint64_t", "double",  "an unknown type"};

static int64_t size_of(Type type) {
    static const int sizes[] = {2, 4, 2, 1, 1, 4, 8, 1, 2, 2, 4, 8, 8, 1};
    return sizes[type];
}

static int64_t whole_blocks(int64_t bytes) { return (bytes + kBlock - 1) / kBlock * kBlock; }
static bool is_float(Type type) { return type == Half || type == Float; }

static void require_type(bool is_taken, Type type) {
    REQUIRE(is_taken, "calls", "it does not take %s on %s", kTypeNames[type], chip.name);
}

static double power_of_two(int exponent) {
    uint64_t bits = uint64_t(exponent + 1023) << 52;
    double value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

static double round_to_integer(double value, Rounding mode) {
    switch (mode) {
        case Rounding::CAST_FLOOR: return floor(value);
        case Rounding::CAST_CEIL: return ceil(value);
        case Rounding::CAST_ROUND: return round(value);
        case Rounding::CAST_TRUNC: return trunc(value);
        case Rounding::CAST_ODD: return fmod(floor(value), 2) ? floor(value) : ceil(value);
        default: return rint(value);
    }
}

// The nearest value, in the mode's sense, with this many bits after the point.
static double round_to_precision(double value, int fraction_bits, int least_exponent, Rounding mode) {
    if (!isfinite(value) || value == 0) return value;
    int exponent = ilogb(value) < least_exponent ? least_exponent : ilogb(value);
    double unit = power_of_two(exponent - fraction_bits);
    return round_to_integer(value / unit, mode) * unit;
}

static double round_to_type(double value, Type type, Rounding mode) {
    if (type == Half) return round_to_precision(value, 10, -14, mode);
    return round_to_precision(value, type == Float ? 23 : 7, -126, mode);
}

double decode_float(Type type, uint16_t bits) {
    int fraction_bits = type == Half ? 10 : 7, bias = type == Half ? 15 : 127;
    int exponent = (bits & 0x7FFF) >> fraction_bits, one = 1 << fraction_bits, fraction = bits & (one - 1);
    double size = exponent ? (one + fraction) * power_of_two(exponent - bias - fraction_bits)
                           : fraction * power_of_two(1 - bias - fraction_bits);
    if (exponent == 2 * bias + 1) size = fraction ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

uint16_t encode_float(Type type, double value) {
    int fraction_bits = type == Half ? 10 : 7, bias = type == Half ? 15 : 127;
    int sign = signbit(value) ? 0x8000 : 0, infinity = (2 * bias + 1) << fraction_bits;
    if (isnan(value)) return 0x7FFF;
    if (fabs(value) >= power_of_two(bias + 1)) return sign | infinity;
    int exponent = fabs(value) < power_of_two(1 - bias) ? 1 - bias : ilogb(value);
    // The leading one carries into the exponent's field, as does rounding up.
    int digits = int(rint(fabs(value) * power_of_two(fraction_bits - exponent)));
    return sign | (((exponent + bias - 1) << fraction_bits) + digits);
}

void convert_bfloat16(const char* call, Site at) {
    enter(call, at);
    require_on_chip(chip.is_a2_or_a3());
}

template <class T>
static double read_as(const uint8_t* bytes) {
    T value;
    memcpy(&value, bytes, sizeof(value));
    return value;
}

template <class T>
static void write_as(uint8_t* bytes, T value) {
    memcpy(bytes, &value, sizeof(value));
}

static double decode(Type type, const uint8_t* bytes) {
    switch (type) {
        case Float: return read_as<float>(bytes);
        case Int32: return read_as<int32_t>(bytes);
        case Int16: return read_as<int16_t>(bytes);
        case Int8: return read_as<int8_t>(bytes);
        case UInt8: return read_as<uint8_t>(bytes);
        default: return decode_float(type, uint16_t(read_as<uint16_t>(bytes)));
    }
}

// Integers wrap around.
static void encode(Type type, uint8_t* bytes, double value) {
    if (chip.family == Chip310P && is_float(type) && isfinite(value)) {
        double largest = type == Half ? 65504 : FLT_MAX;
        value = fmax(-largest, fmin(largest, value));
    }
    if (type == Float) return write_as(bytes, float(value));
    if (type == Half || type == BFloat16) return write_as(bytes, encode_float(type, value));
    int64_t integer = fabs(value) < 9e18 ? int64_t(value) : 0;
    if (size_of(type) == 4) return write_as(bytes, uint32_t(integer));
    if (size_of(type) == 2) return write_as(bytes, uint16_t(integer));
    write_as(bytes, uint8_t(integer));
}

}  // namespace twin
