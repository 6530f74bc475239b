// The vector calls. They may compute on garbage, and what comes of it is garbage.
#pragma once
#include "copies.h"
#include "functions.h"

namespace twin {

// An operand's elements. A scalar has no span.
struct Elements {
    Type type;
    Span span;
    int64_t size;
    double scalar;

    double at(int64_t index) const {
        if (!span.size) return scalar;
        const uint8_t* bytes = ub + span.start + index * size;
        return type == Float ? read_as<float>(bytes) : decode(type, bytes);
    }
    bool is_garbage(int64_t index) const {
        if (!span.size) return false;
        const uint8_t* marks = poison + span.start + index * size;
        return marks[0] | marks[size / 4] | marks[size / 2] | marks[size - 1];
    }
    void set(int64_t index, double value, bool is_garbage) const {
        int64_t start = span.start + index * size;
        encode(type, ub + start, value);
        uint8_t* marks = poison + start;
        marks[0] = marks[size / 4] = marks[size / 2] = marks[size - 1] = is_garbage ? 0xFF : 0;
    }
};

static Elements elements(const Local& tensor, int64_t count, Use use, const char* role) {
    require_count(count);
    int64_t size = size_of(tensor.type);
    return {tensor.type, touch(tensor, 0, count * size, VectorPipe, use, role), size, 0};
}

static Elements source(const Operand* operand, Type type, int64_t count, const char* role) {
    if (!operand) return {};
    require_same_type(*operand, type);
    return operand->tensor ? elements(*operand->tensor, count, Read, role) : Elements{type, {}, 0, operand->value};
}

static void apply(Op op, Elements to, Elements a, Elements b, int64_t count) {
    for (int64_t index = 0; index < count; index++) {
        to.set(index, compute(op, to.type, a.at(index), b.at(index)), a.is_garbage(index) || b.is_garbage(index));
    }
}

void basic(Op op, const Local& to, const Local& a, const Operand* b, int64_t count, Site at) {
    issue(kOpNames[int(op)], VectorPipe, at);
    require_type(takes(op, to.type), to.type);
    REQUIRE(op < Op::Adds || !b || !b->tensor, "calls", "the second source must be a scalar");
    Elements first = elements(a, count, Read, "the source"), second = source(b, to.type, count, "the second source");
    Elements result = elements(to, count, Write, "the destination");
    require_same_or_apart(result.span, first.span);
    require_same_or_apart(result.span, second.span);
    apply(op, result, first, second, count);
}

void library(Op op, const Local& to, Operand a, const Operand* b, const Local* tmp, int64_t count, Site at) {
    issue(kOpNames[int(op)], VectorPipe, at);
    require_on_chip(chip.family != Chip310B || op == Op::Floor);
    require_type(takes(op, to.type), to.type);
    REQUIRE(a.tensor || b->tensor, "calls", "one source must be a tensor");
    Elements first = source(&a, to.type, count, "the source"), second = source(b, to.type, count, "the second source");
    Elements result = elements(to, count, Write, "the destination");
    uint32_t most, least;
    query_tmp(op, count, size_of(to.type), b && !(a.tensor && b->tensor), most, least);
    Span scratch = use_tmp(tmp, least);
    require_apart(scratch, result.span, "tmp and the destination");
    for (Span each : {first.span, second.span}) {
        require_apart(scratch, each, "tmp and a source");
        if (op != Op::Gelu) require_apart(result.span, each, "the destination and a source");
        require_same_or_apart(result.span, each);
    }
    apply(op, result, first, second, count);
}

static bool bit(const uint8_t* bytes, int64_t index) { return bytes[index / 8] >> (index % 8) & 1; }

void compare(const Local& mask, const Local& a, Operand b, Comparison mode, int64_t count, Site at) {
    issue(b.tensor ? "Compare" : "CompareScalar", VectorPipe, at);
    require_type(is_float(a.type) || (a.type == Int32 && mode == Comparison::EQ && chip.is_a2_or_a3()), a.type);
    REQUIRE(mask.type == UInt8, "calls", "the mask is %s, not uint8_t", kTypeNames[mask.type]);
    REQUIRE(count * size_of(a.type) % 256 == 0, "alignment", "the chip would round %ld bytes down to a multiple of 256",
            long(count * size_of(a.type)));
    Elements first = elements(a, count, Read, "the source"), second = source(&b, a.type, count, "the second source");
    Span bits = touch(mask, 0, count / 8, VectorPipe, Write, "the mask");
    require_same_or_apart(bits, first.span);
    require_same_or_apart(bits, second.span);
    for (int64_t byte = 0; byte < bits.size; byte++) {
        int truths = 0, garbage = 0;
        for (int place = 0; place < 8; place++) {
            int64_t index = byte * 8 + place;
            truths |= holds(mode, first.at(index), second.at(index)) << place;
            garbage |= (first.is_garbage(index) || second.is_garbage(index)) << place;
        }
        ub[bits.start + byte] = truths;
        poison[bits.start + byte] = garbage;
    }
}

void select(const Local& to, const Local& mask, const Local& a, Operand b, Selection mode, int64_t count, Site at) {
    issue("Select", VectorPipe, at);
    require_type(is_float(to.type), to.type);
    REQUIRE(mask.type == UInt8 || mask.type == UInt16 || mask.type == UInt32 || mask.type == UInt64, "calls",
            "the mask is %s, not an unsigned integer", kTypeNames[mask.type]);
    REQUIRE((mode == Selection::VSEL_TENSOR_TENSOR_MODE) == bool(b.tensor), "calls", "the mode does not suit a %s",
            b.tensor ? "tensor" : "scalar");
    take_top_of_ub();
    Elements first = elements(a, count, Read, "the source"), second = source(&b, to.type, count, "the second source");
    Span bits = touch(mask, 0, (count + 7) / 8, VectorPipe, Read, "the mask");
    Elements result = elements(to, count, Write, "the destination");
    require_apart(result.span, bits, "the destination and the mask");
    require_same_or_apart(result.span, first.span);
    require_same_or_apart(result.span, second.span);
    for (int64_t index = 0; index < count; index++) {
        const Elements& chosen = bit(ub + bits.start, index) ? first : second;
        result.set(index, chosen.at(index), chosen.is_garbage(index) || bit(poison + bits.start, index));
    }
}

void cast(const Local& to, const Local& from, Rounding mode, int64_t count, Site at) {
    issue("Cast", VectorPipe, at);
    REQUIRE(cast_modes(from.type, to.type) >> int(mode) & 1, "calls", "%s cannot cast %s to %s with CAST_%s", chip.name,
            kTypeNames[from.type], kTypeNames[to.type], kRoundingNames[int(mode)]);
    Elements values = elements(from, count, Read, "the source"), result = elements(to, count, Write, "the destination");
    if (result.size > values.size) require_apart(result.span, values.span, "the wider destination and the source");
    require_same_or_apart(result.span, values.span);
    for (int64_t index = 0; index < count; index++) {
        result.set(index, converted(values.at(index), from.type, to.type, mode), values.is_garbage(index));
    }
}

}  // namespace twin
