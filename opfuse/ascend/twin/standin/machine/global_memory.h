// The tensors in global memory, and which core touched each byte.
#pragma once
#include "buffers.h"

namespace twin {

// Unmapped space around each tensor, so that a stray address still tells which tensor it strayed from.
constexpr int64_t kMargin = 16 << 20;
constexpr int64_t kCacheLine = 64;

struct ByteHistory {
    // A core's index plus one, or 0 for none.
    uint16_t writer, reader;
    // Which copy out wrote it, or 0 for none.
    uint32_t written;
};
constexpr uint16_t kSeveralCores = 0xFFFF;
constexpr uint32_t kByScalar = 0xFFFFFFFF;

struct Region {
    const char* name;
    Type type;
    uint8_t* bytes;
    int64_t size;
    // Null for what the kernel may only read.
    ByteHistory* history;
};

static Region regions[kMaxTensors + 2];
static int region_count;

static Region& add_region(const char* name, Type type, int64_t size, bool is_writable) {
    void* space = mmap(nullptr, size + 2 * kMargin, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(space != MAP_FAILED, "capacity", "there is no memory for the %ld bytes of %s", long(size), name);
    uint8_t* bytes = static_cast<uint8_t*>(space) + kMargin;
    mprotect(bytes, size, PROT_READ | PROT_WRITE);
    void* history = is_writable ? calloc(size + 1, sizeof(ByteHistory)) : nullptr;
    return regions[region_count++] = {name, type, bytes, size, static_cast<ByteHistory*>(history)};
}

struct Place {
    Region& region;
    int64_t start;
    uint8_t* bytes() const { return region.bytes + start; }
    long element(int64_t offset) const { return (start + offset) / size_of(region.type); }
};

static Place find_place(Global tensor, int64_t offset, int64_t size) {
    REQUIRE(tensor.address, "bounds", "the GlobalTensor has had no SetGlobalBuffer");
    for (int index = 0; index < region_count; index++) {
        Region& region = regions[index];
        int64_t start = tensor.address - reinterpret_cast<uintptr_t>(region.bytes);
        if (start < -kMargin || start >= region.size + kMargin) continue;
        start += offset;
        REQUIRE(start >= 0 && start + size <= region.size, "bounds", "it covers bytes %ld to %ld of %s, which has %ld",
                long(start), long(start + size), region.name, long(region.size));
        REQUIRE(start % size_of(tensor.type) == 0, "alignment", "byte %ld of %s is not the start of a %s", long(start),
                region.name, kTypeNames[tensor.type]);
        return {region, start};
    }
    fail("bounds", "the address is outside every tensor");
}

// What no core has written is marked as garbage in `garbage`.
static void read_global(Place from, int64_t size, uint8_t* into, uint8_t* garbage, Pipe pipe, const Clock& known) {
    memcpy(into, from.bytes(), size);
    memset(garbage, 0, size);
    if (!from.region.history) return;
    uint16_t me = current_core + 1;
    for (int64_t index = 0; index < size; index++) {
        ByteHistory& byte = from.region.history[from.start + index];
        REQUIRE(!byte.writer || byte.writer == me, "cores", "it reads element %ld of %s, which core %d writes",
                from.element(index), from.region.name, byte.writer - 1);
        if (byte.written != kByScalar) require_after(pipe, known, CopyOutPipe, byte.written, from.region.name);
        if (!byte.written) garbage[index] = 0xFF;
        byte.reader = !byte.reader || byte.reader == me ? me : kSeveralCores;
    }
}

static ByteHistory& claim(Place to, int64_t index, const char* how) {
    ByteHistory& byte = to.region.history[to.start + index];
    uint16_t me = current_core + 1;
    REQUIRE(!byte.writer || byte.writer == me, "cores", "%s element %ld of %s, which core %d writes too", how,
            to.element(index), to.region.name, byte.writer - 1);
    REQUIRE(!byte.reader || byte.reader == me, "cores", "%s element %ld of %s, which another core reads", how,
            to.element(index), to.region.name);
    byte.writer = me;
    return byte;
}

static void write_global(Place to, int64_t size, const void* from, Pipe pipe, const Clock& known) {
    REQUIRE(to.region.history, "bounds", "it writes to %s, which is an input", to.region.name);
    for (int64_t index = 0; index < size; index++) {
        ByteHistory& byte = claim(to, index, "it writes");
        if (byte.written && byte.written != kByScalar) {
            require_after(pipe, known, CopyOutPipe, byte.written, to.region.name);
        }
        byte.written = pipe == ScalarPipe ? kByScalar : order.issued.done[pipe];
    }
    memcpy(to.bytes(), from, size);
}

void get_value(Global tensor, void* into, Site at) {
    enter("GetValue", at);
    uint8_t garbage[8];
    Place from = find_place(tensor, 0, size_of(tensor.type));
    read_global(from, size_of(tensor.type), static_cast<uint8_t*>(into), garbage, ScalarPipe, {});
    REQUIRE(!memchr(garbage, 0xFF, size_of(tensor.type)), "garbage", "element %ld of %s was never written",
            from.element(0), from.region.name);
}

void set_value(Global tensor, const void* from, Site at) {
    enter("SetValue", at);
    Place to = find_place(tensor, 0, size_of(tensor.type));
    write_global(to, size_of(tensor.type), from, ScalarPipe, {});
    Place line{to.region, to.start / kCacheLine * kCacheLine};
    for (int64_t index = 0; index < kCacheLine && line.start + index < to.region.size; index++) {
        claim(line, index, "it writes back a whole 64-byte cache line, and so");
    }
}

static void require_all_written(Region& output) {
    for (int64_t index = 0; index < output.size; index++) {
        REQUIRE(output.history[index].written, "cores", "no core writes element %ld of %s, which has %ld",
                long(index / size_of(output.type)), output.name, long(output.size / size_of(output.type)));
    }
}

}  // namespace twin
