// The calls that move data without computing on it.
#pragma once
#include "global_memory.h"

namespace twin {

constexpr int64_t kMaxPieces = 4095, kMaxPaddedLength = 2097151;

// False if there is nothing to copy.
static bool begin_copy(Type type, Pieces pieces, bool is_padded, Pipe pipe, Site at) {
    issue(is_padded ? "DataCopyPad" : "DataCopy", pipe, at);
    require_on_chip(!is_padded || chip.family != Chip310P);
    require_type(type != Bool && type != Other && (type != BFloat16 || chip.family != Chip310P), type);
    REQUIRE(pieces.count <= kMaxPieces, "alignment", "%ld pieces are more than %ld", long(pieces.count), long(kMaxPieces));
    if (is_padded) {
        REQUIRE(pieces.length <= kMaxPaddedLength, "alignment", "a piece of %ld bytes is longer than %ld",
                long(pieces.length), long(kMaxPaddedLength));
        REQUIRE(pieces.length % size_of(type) == 0, "alignment", "%ld bytes are not a whole number of %s",
                long(pieces.length), kTypeNames[type]);
    } else {
        REQUIRE(pieces.length % kBlock == 0, "alignment", "the chip would round %ld bytes down to whole 32-byte blocks",
                long(pieces.length));
    }
    bool is_empty = !pieces.count || !pieces.length;
    REQUIRE(!is_empty || chip.is_a2_or_a3(), "alignment", "%s may not take an empty copy", chip.name);
    return !is_empty;
}

static void fill(int64_t start, int64_t bytes, const void* value, int64_t size) {
    for (int64_t offset = 0; offset < bytes; offset += size) memcpy(ub + start + offset, value, size);
    memset(poison + start, 0, bytes);
}

static void move(int64_t to, int64_t from, int64_t bytes) {
    memmove(ub + to, ub + from, bytes);
    memmove(poison + to, poison + from, bytes);
}

void copy(const Local& to, Global from, Pieces pieces, const Padding* padding, Site at) {
    if (!begin_copy(to.type, pieces, padding, CopyInPipe, at)) return;
    int64_t size = size_of(to.type);
    int64_t left = padding ? padding->left * size : 0, right = padding ? padding->right * size : 0;
    REQUIRE(left <= kBlock && right <= kBlock, "alignment", "the padding is more than 32 bytes on a side");
    int64_t taken = whole_blocks(left + pieces.length + right);
    for (int64_t piece = 0; piece < pieces.count; piece++) {
        Span span = touch(to, piece * (taken + pieces.destination_gap), taken, CopyInPipe, Write, "the destination");
        Place source = find_place(from, piece * (pieces.length + pieces.source_gap), pieces.length);
        // With no padding asked for, the chip ignores the value and repeats the first element: garbage too.
        if (left + right && padding->is_given) {
            fill(span.start, taken, padding->value, size);
        } else {
            spoil(span.start, taken);
        }
        int64_t start = span.start + left;
        read_global(source, pieces.length, ub + start, poison + start, CopyInPipe, known_to(CopyInPipe, to));
    }
}

void copy(Global to, const Local& from, Pieces pieces, bool is_padded, Site at) {
    if (!begin_copy(to.type, pieces, is_padded, CopyOutPipe, at)) return;
    for (int64_t piece = 0; piece < pieces.count; piece++) {
        int64_t offset = piece * (whole_blocks(pieces.length) + pieces.source_gap);
        Span span = touch(from, offset, pieces.length, CopyOutPipe, Read, "the source");
        Place place = find_place(to, piece * (pieces.length + pieces.destination_gap), pieces.length);
        write_global(place, pieces.length, ub + span.start, CopyOutPipe, known_to(CopyOutPipe, from));
        int64_t garbage = first_garbage(span);
        REQUIRE(garbage < 0, "garbage", "element %ld of %s comes from padding, or from UB that was never set",
                place.element(garbage), place.region.name);
    }
}

void copy(const Local& to, const Local& from, Pieces pieces, Site at) {
    if (!begin_copy(to.type, pieces, false, VectorPipe, at)) return;
    REQUIRE(chip.family != Chip310B, "calls", "%s cannot copy from UB to UB", chip.name);
    for (int64_t piece = 0; piece < pieces.count; piece++) {
        int64_t length = pieces.length;
        Span source = touch(from, piece * (length + pieces.source_gap), length, VectorPipe, Read, "the source");
        Span span = touch(to, piece * (length + pieces.destination_gap), length, VectorPipe, Write, "the destination");
        require_same_or_apart(span, source);
        move(span.start, source.start, length);
    }
}

static void require_count(int64_t count) {
    REQUIRE(count >= 0, "alignment", "the count %ld is negative", long(count));
}

static void require_same_type(Operand operand, Type type) {
    REQUIRE(operand.type == type, "calls", "the %s is %s, and the other operands are %s",
            operand.tensor ? "tensor" : "scalar", kTypeNames[operand.type], kTypeNames[type]);
}

static void require_16_or_32_bits(Type type) {
    require_type((size_of(type) == 2 || size_of(type) == 4) && (type != BFloat16 || chip.family != Chip310P), type);
}

void duplicate(const Local& to, Operand value, int64_t count, Site at) {
    issue("Duplicate", VectorPipe, at);
    require_16_or_32_bits(to.type);
    require_same_type(value, to.type);
    require_count(count);
    Span span = touch(to, 0, count * size_of(to.type), VectorPipe, Write, "the destination");
    uint8_t bytes[4];
    encode(to.type, bytes, value.value);
    fill(span.start, span.size, bytes, size_of(to.type));
}

void spread_blocks(const Local& to, const Local& from, int repeats, int block_stride, int repeat_stride, Site at) {
    issue("Brcb", VectorPipe, at);
    require_on_chip(chip.family != Chip310B);
    require_16_or_32_bits(to.type);
    if (chip.family == Chip310P) take_top_of_ub();
    int64_t size = size_of(to.type);
    Span source = touch(from, 0, repeats * 8 * size, VectorPipe, Read, "the source");
    for (int64_t index = 0; index < repeats * 8; index++) {
        int64_t block = index / 8 * repeat_stride + index % 8 * block_stride;
        Span span = touch(to, block * kBlock, kBlock, VectorPipe, Write, "the destination");
        require_apart(span, source, "the destination and the source");
        for (int64_t offset = 0; offset < kBlock; offset += size) {
            move(span.start + offset, source.start + index * size, size);
        }
    }
}

uint32_t broadcast_tmp(int64_t columns, int64_t size) {
    int64_t padded_columns = columns * size % kBlock ? whole_blocks(columns * size) / size : 0;
    return (size == 4 ? 256 : 512) + kBlock * padded_columns;
}

void broadcast(const Local& to, const Local& from, int rank, int axis, const uint32_t* to_shape,
               const uint32_t* from_shape, const Local* tmp, Site at) {
    issue("Broadcast", VectorPipe, at);
    require_on_chip(chip.family != Chip310B);
    require_type(is_float(to.type) || to.type == Int8 || to.type == UInt8, to.type);
    REQUIRE(rank == 2 && (axis == 0 || axis == 1), "alignment", "it takes two dimensions, and axis 0 or 1");
    REQUIRE(from_shape[axis] == 1 && from_shape[1 - axis] == to_shape[1 - axis], "alignment",
            "[%u, %u] does not become [%u, %u] along axis %d", from_shape[0], from_shape[1], to_shape[0], to_shape[1], axis);
    int64_t size = size_of(to.type), rows = to_shape[0], columns = to_shape[1];
    Span source = touch(from, 0, from_shape[1 - axis] * size, VectorPipe, Read, "the source");
    REQUIRE(source.size % kBlock == 0 || (axis == 1 && chip.family != Chip310P), "alignment",
            "the source's %ld bytes are not whole 32-byte blocks", long(source.size));
    Span span = touch(to, 0, rows * columns * size, VectorPipe, Write, "the destination");
    Span scratch = use_tmp(tmp, broadcast_tmp(columns, size));
    require_apart(span, source, "the destination and the source");
    require_apart(scratch, source, "tmp and the source");
    require_apart(scratch, span, "tmp and the destination");
    for (int64_t index = 0; index < rows * columns; index++) {
        move(span.start + index * size, source.start + (axis ? index / columns : index % columns) * size, size);
    }
}

}  // namespace twin
