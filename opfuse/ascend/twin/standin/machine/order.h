// The pipes run side by side on the chip. Here calls run in turn, and vector clocks say which were ordered.
#pragma once
#include "faults.h"

namespace twin {

static const char* const kPipeWork[] = {"a scalar access", "a vector call", "a copy in", "a copy out"};
static const char* const kPipeNames[] = {"S", "V", "MTE2", "MTE3"};

// For each pipe, how many of its calls are known to be over.
struct Clock {
    uint32_t done[PipeCount];
    void join(const Clock& other) {
        for (int pipe = 0; pipe < PipeCount; pipe++) {
            if (other.done[pipe] > done[pipe]) done[pipe] = other.done[pipe];
        }
    }
};

constexpr int kEventIds = 8;

struct Flag {
    bool is_set;
    Clock clock;
    const char* file;
    int line;
};

static struct Order {
    Clock issued;
    Clock known[PipeCount];
    Flag flags[PipeCount][PipeCount][kEventIds];
} order;

// What a pipe passes on when it signals.
static Clock signal_of(Pipe pipe) {
    Clock clock = order.known[pipe];
    clock.done[pipe] = order.issued.done[pipe];
    return clock;
}

// The compiler orders vector calls among themselves, and scalar accesses against everything.
static void require_after(Pipe pipe, const Clock& known, Pipe earlier, uint32_t stamp, const char* memory) {
    bool is_automatic = pipe == ScalarPipe || earlier == ScalarPipe || (pipe == VectorPipe && earlier == pipe);
    if (stamp <= known.done[earlier] || is_automatic) return;
    REQUIRE(pipe != earlier, "order", "it overlaps an earlier copy in %s, with no PipeBarrier<PIPE_%s> between", memory,
            kPipeNames[pipe]);
    fail("order", "%s may still be using this part of %s; pass the buffer through its queue, or set and wait for "
         "HardEvent::%s_%s", kPipeWork[earlier], memory, kPipeNames[earlier], kPipeNames[pipe]);
}

static Flag& find_flag(Pipe from, Pipe to, int id) {
    REQUIRE(id >= 0 && id < kEventIds, "alignment", "the event id %d is not from 0 to %d", id, kEventIds - 1);
    return order.flags[from][to][id];
}

void set_flag(Pipe from, Pipe to, int id, Site at) {
    enter("SetFlag", at);
    Flag& flag = find_flag(from, to, id);
    REQUIRE(!flag.is_set, "order", "the flag is still set, from line %d", flag.line);
    flag = {true, signal_of(from), at.file, at.line};
}

void wait_flag(Pipe from, Pipe to, int id, Site at) {
    enter("WaitFlag", at);
    Flag& flag = find_flag(from, to, id);
    REQUIRE(flag.is_set, "order", "nothing has set the flag, so the chip would wait for ever");
    order.known[to].join(flag.clock);
    flag.is_set = false;
}

void barrier(Pipe pipe, Site at) {
    enter("PipeBarrier", at);
    REQUIRE(pipe != ScalarPipe, "calls", "PIPE_S has no barrier");
    if (pipe != PipeCount) return order.known[pipe].join(signal_of(pipe));
    for (Clock& each : order.known) each = order.issued;
}

static void require_no_flag_left() {
    for (auto& from : order.flags) {
        for (auto& to : from) {
            for (Flag& flag : to) {
                if (!flag.is_set) continue;
                enter("SetFlag", Site(flag.file, flag.line));
                fail("order", "the kernel ends without waiting for this flag");
            }
        }
    }
}

}  // namespace twin
