// The element types. The two short floats convert, but the scalar unit cannot compute on them.
#pragma once
#include "twin/machine.h"

namespace twin {

template <Type type>
struct ShortFloat {
    uint16_t bits;
    ShortFloat() = default;
    template <class Number, class = decltype(static_cast<double>(Number()))>
    ShortFloat(Number value) : bits(encode_float(type, static_cast<double>(value))) {}
    operator float() const { return static_cast<float>(decode_float(type, bits)); }
};

// building.py turns these warnings into faults.
#define TWIN_REFUSED [[deprecated("twin: arithmetic on a half or bfloat16_t scalar; convert it to float")]]
#define TWIN_NO_ARITHMETIC(op, Result)                                                                 \
    template <Type a, Type b> TWIN_REFUSED Result operator op(ShortFloat<a>, ShortFloat<b>);           \
    template <Type a, class B> TWIN_REFUSED Result operator op(ShortFloat<a>, B);                      \
    template <class A, Type b> TWIN_REFUSED Result operator op(A, ShortFloat<b>);
TWIN_NO_ARITHMETIC(+, float) TWIN_NO_ARITHMETIC(-, float) TWIN_NO_ARITHMETIC(*, float) TWIN_NO_ARITHMETIC(/, float)
TWIN_NO_ARITHMETIC(+=, void) TWIN_NO_ARITHMETIC(-=, void) TWIN_NO_ARITHMETIC(*=, void) TWIN_NO_ARITHMETIC(/=, void)
TWIN_NO_ARITHMETIC(<, bool) TWIN_NO_ARITHMETIC(<=, bool) TWIN_NO_ARITHMETIC(>, bool) TWIN_NO_ARITHMETIC(>=, bool)
TWIN_NO_ARITHMETIC(==, bool) TWIN_NO_ARITHMETIC(!=, bool)
template <Type a> TWIN_REFUSED float operator-(ShortFloat<a>);

template <class T> inline constexpr Type type_of = Other;
template <Type type> inline constexpr Type type_of<ShortFloat<type>> = type;
template <> inline constexpr Type type_of<float> = Float;
template <> inline constexpr Type type_of<double> = Double;
template <> inline constexpr Type type_of<bool> = Bool;
template <> inline constexpr Type type_of<int8_t> = Int8;
template <> inline constexpr Type type_of<uint8_t> = UInt8;
template <> inline constexpr Type type_of<int16_t> = Int16;
template <> inline constexpr Type type_of<uint16_t> = UInt16;
template <> inline constexpr Type type_of<int32_t> = Int32;
template <> inline constexpr Type type_of<uint32_t> = UInt32;
template <> inline constexpr Type type_of<int64_t> = Int64;
template <> inline constexpr Type type_of<uint64_t> = UInt64;

}  // namespace twin

using half = twin::ShortFloat<twin::Half>;
using bfloat16_t = twin::ShortFloat<twin::BFloat16>;

namespace AscendC {

inline float ToFloat(bfloat16_t value, twin::Site at = twin::Site()) {
    twin::convert_bfloat16("ToFloat", at);
    return value;
}

inline bfloat16_t ToBfloat16(float value, twin::Site at = twin::Site()) {
    twin::convert_bfloat16("ToBfloat16", at);
    return value;
}

}  // namespace AscendC
