// One core's unified buffer: what is allocated, who may touch it, and which bits are garbage.
#pragma once
#include "numbers.h"
#include "order.h"

namespace twin {

constexpr int64_t kLargestUb = 256 * 1024;
constexpr int kMaxBuffers = 64, kMaxPerPosition = 8;
constexpr uint8_t kGarbage = 0xA5;

struct Buffer {
    enum State { Free, Held, Queued } state;
    int64_t start, size;
    int queue;  // -1 for a TBuf
    // Changes with each AllocTensor, so that a stale tensor shows.
    uint32_t lease;
    const char* file;
    int line;
    // A queue orders its own buffer only.
    Clock known[PipeCount];
};

struct BlockHistory {
    Pipe writer;
    uint32_t written;
    Clock read;
};

alignas(kBlock) static uint8_t ub[kLargestUb];
// A set bit marks the same bit of `ub` as garbage.
static uint8_t poison[kLargestUb];
static BlockHistory history[kLargestUb / kBlock];
static uint32_t leases;

static struct Layout {
    Buffer buffers[kMaxBuffers];
    int count;
    int64_t used;
    // A call that has used the top of UB.
    const char* top_taken_by;
} layout;

static void spoil(int64_t start, int64_t bytes) {
    memset(ub + start, kGarbage, bytes);
    memset(poison + start, 0xFF, bytes);
}

static int64_t bytes_below_top() { return (chip.family == Chip310P ? 248 : 184) * 1024; }

static void require_capacity() {
    REQUIRE(layout.used <= chip.ub_bytes, "capacity", "the buffers take %ld bytes, and %s has %ld", long(layout.used),
            chip.name, long(chip.ub_bytes));
    REQUIRE(!layout.top_taken_by || layout.used <= bytes_below_top(), "capacity",
            "the buffers take %ld bytes, and %s overwrites all above %ld", long(layout.used), layout.top_taken_by,
            long(bytes_below_top()));
}

static void take_top_of_ub() {
    layout.top_taken_by = current_call;
    require_capacity();
}

static int add_buffer(int64_t bytes, int queue) {
    REQUIRE(bytes > 0, "alignment", "a buffer needs at least one byte");
    REQUIRE(layout.count < kMaxBuffers, "capacity", "a kernel has at most %d buffers", kMaxBuffers);
    Buffer& buffer = layout.buffers[layout.count];
    buffer = {queue < 0 ? Buffer::Held : Buffer::Free, layout.used, whole_blocks(bytes), queue, ++leases, "", 0, {}};
    layout.used += buffer.size;
    require_capacity();
    spoil(buffer.start, buffer.size);
    memset(history + buffer.start / kBlock, 0, buffer.size / kBlock * sizeof(BlockHistory));
    return layout.count++;
}

static Buffer& buffer_of(const Local& tensor, const char* role) {
    REQUIRE(tensor.buffer >= 0 && tensor.buffer < layout.count, "queues", "%s has no buffer", role);
    Buffer& buffer = layout.buffers[tensor.buffer];
    REQUIRE(buffer.lease == tensor.lease && buffer.state != Buffer::Free, "queues", "%s is used after FreeTensor", role);
    REQUIRE(buffer.state != Buffer::Queued, "queues", "%s is used while it is queued", role);
    return buffer;
}

// Some bytes of UB.
struct Span {
    int64_t start, size;
    bool overlaps(Span other) const {
        return size && other.size && start < other.start + other.size && other.start < start + size;
    }
};

static Span locate(const Local& tensor, int64_t offset, int64_t bytes, const char* role) {
    Buffer& buffer = buffer_of(tensor, role);
    int64_t start = tensor.start + offset;
    REQUIRE(start >= 0 && start + bytes <= buffer.size, "bounds", "%s covers bytes %ld to %ld of a buffer of %ld", role,
            long(start), long(start + bytes), long(buffer.size));
    return {buffer.start + start, bytes};
}

static Clock known_to(Pipe pipe, const Local& tensor) {
    Clock known = order.known[pipe];
    known.join(layout.buffers[tensor.buffer].known[pipe]);
    return known;
}

enum Use { Read, Write };

// Checks and records an access by the call that `pipe` issued last.
static Span touch(const Local& tensor, int64_t offset, int64_t bytes, Pipe pipe, Use use, const char* role) {
    buffer_of(tensor, role);
    REQUIRE(tensor.start % kBlock == 0, "alignment", "%s starts %ld bytes past a 32-byte block", role,
            long(tensor.start % kBlock));
    Span span = locate(tensor, offset, bytes, role);
    Clock known = known_to(pipe, tensor);
    uint32_t now = order.issued.done[pipe];
    for (int64_t index = span.start / kBlock; index * kBlock < span.start + bytes; index++) {
        BlockHistory& block = history[index];
        if (block.written > known.done[block.writer]) require_after(pipe, known, block.writer, block.written, "UB");
        if (use == Read) {
            block.read.done[pipe] = now;
            continue;
        }
        for (Pipe reader : {VectorPipe, CopyOutPipe}) require_after(pipe, known, reader, block.read.done[reader], "UB");
        block = {pipe, now, {}};
    }
    return span;
}

static void issue(const char* call, Pipe pipe, Site at) {
    enter(call, at);
    order.issued.done[pipe]++;
}

static int64_t first_garbage(Span span) {
    for (int64_t index = 0; index < span.size; index++) {
        if (poison[span.start + index]) return index;
    }
    return -1;
}

static void require_apart(Span a, Span b, const char* roles) { REQUIRE(!a.overlaps(b), "calls", "%s overlap", roles); }

static void require_same_or_apart(Span to, Span from) {
    REQUIRE(to.start == from.start || !to.overlaps(from), "calls", "the destination partly overlaps a source");
}

// A call leaves its tmp full of garbage. Without one, it takes what is not allocated.
static Span use_tmp(const Local* tmp, int64_t least) {
    int64_t size = tmp ? tmp->end - tmp->start : chip.usable_ub_bytes - layout.used;
    if (tmp) buffer_of(*tmp, "tmp");
    if (!least) return {0, 0};
    REQUIRE(size >= least, "capacity", "it needs %ld bytes of tmp, and %s has %ld", long(least),
            tmp ? "tmp" : "the unallocated UB", long(size));
    if (!tmp) return {0, 0};
    Span span = touch(*tmp, 0, size, VectorPipe, Write, "tmp");
    spoil(span.start, span.size);
    return span;
}

void get_value(const Local& tensor, int64_t index, void* into, Site at) {
    enter("GetValue", at);
    Span span = locate(tensor, index * size_of(tensor.type), size_of(tensor.type), "the element");
    REQUIRE(first_garbage(span) < 0, "garbage", "element %ld comes from padding or was never set", long(index));
    memcpy(into, ub + span.start, span.size);
}

void set_value(const Local& tensor, int64_t index, const void* from, Site at) {
    enter("SetValue", at);
    Span span = locate(tensor, index * size_of(tensor.type), size_of(tensor.type), "the element");
    memcpy(ub + span.start, from, span.size);
    memset(poison + span.start, 0, span.size);
}

}  // namespace twin
