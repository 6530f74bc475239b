// TPipe, TQue and TBuf.
#pragma once
#include "buffers.h"

namespace twin {

struct Queue {
    Position position;
    int depth, first, count;
    // Buffers are handed out in turn.
    int next;
    int waiting[kMaxPerPosition], waiting_count;

    Pipe producer() const { return position == Position::VECIN ? CopyInPipe : VectorPipe; }
    Pipe consumer() const { return position == Position::VECIN ? VectorPipe : CopyOutPipe; }
};

static struct Queues {
    bool has_pipe;
    Queue all[kMaxBuffers];
    int count, buffers_at[2];
} queues;

void open_pipe(Site at) {
    enter("TPipe", at);
    REQUIRE(!queues.has_pipe, "capacity", "there is a second TPipe");
    queues.has_pipe = true;
}

void close_pipe() {
    for (int index = 0; index < layout.count; index++) {
        Buffer& buffer = layout.buffers[index];
        if (buffer.queue < 0 || buffer.state == Buffer::Free) continue;
        enter("AllocTensor", Site(buffer.file, buffer.line));
        fail("queues", "this tensor is never freed");
    }
    layout = {};
    queues = {};
}

static void begin_init(int id, Site at) {
    enter("InitBuffer", at);
    REQUIRE(id < 0, "queues", "InitBuffer was called on this before");
}

void init_queue(int& id, Position position, int depth, int64_t count, int64_t bytes, Site at) {
    begin_init(id, at);
    REQUIRE(position != Position::VECCALC, "queues", "a queue is at VECIN or VECOUT");
    REQUIRE(count > 0 && depth > 0, "alignment", "a queue needs a buffer, and a depth of at least 1");
    int& total = queues.buffers_at[int(position)];
    total += count;
    REQUIRE(total <= kMaxPerPosition, "capacity", "%s has %d queue buffers, and more than %d can hang the chip",
            position == Position::VECIN ? "VECIN" : "VECOUT", total, kMaxPerPosition);
    id = queues.count++;
    queues.all[id] = {position, depth, layout.count, int(count), 0, {}, 0};
    while (count--) add_buffer(bytes, id);
}

void init_scratch(int& id, int64_t bytes, Site at) {
    begin_init(id, at);
    id = add_buffer(bytes, -1);
}

static Local whole(int index, Type type) {
    return {type, index, layout.buffers[index].lease, 0, layout.buffers[index].size};
}

Local view_scratch(int id, Type type, int64_t start, int64_t count, Site at) {
    enter("Get", at);
    REQUIRE(id >= 0 && id < layout.count, "queues", "the TBuf has had no InitBuffer");
    Local tensor = whole(id, type);
    if (count < 0) return tensor;
    REQUIRE(start % kBlock == 0, "alignment", "the offset of %ld bytes is not whole 32-byte blocks", long(start));
    locate(tensor, start, count * size_of(type), "the tensor");
    tensor.start = start;
    tensor.end = start + count * size_of(type);
    return tensor;
}

static Queue& find_queue(int id, const char* call, Site at) {
    enter(call, at);
    REQUIRE(id >= 0 && id < queues.count, "queues", "the queue has had no InitBuffer");
    return queues.all[id];
}

static Buffer& own_buffer(int id, const Local& tensor) {
    Buffer& buffer = buffer_of(tensor, "the tensor");
    REQUIRE(buffer.queue == id, "queues", "the tensor is not from this queue");
    REQUIRE(tensor.start == 0, "queues", "the tensor is a part of the one that the queue gave");
    return buffer;
}

// Nothing can touch the buffer until the other side takes it, so the signal and the wait are one step.
static void hand_over(Buffer& buffer, Pipe from, Pipe to) {
    buffer.known[to].join(buffer.known[from]);
    buffer.known[to].join(signal_of(from));
}

Local allocate(int id, Type type, Site at) {
    Queue& queue = find_queue(id, "AllocTensor", at);
    for (int tried = 0; tried < queue.count; tried++) {
        int index = queue.first + queue.next;
        queue.next = (queue.next + 1) % queue.count;
        Buffer& buffer = layout.buffers[index];
        if (buffer.state != Buffer::Free) continue;
        buffer.state = Buffer::Held;
        buffer.lease = ++leases;
        buffer.file = at.file;
        buffer.line = at.line;
        spoil(buffer.start, buffer.size);
        return whole(index, type);
    }
    fail("queues", "none of the queue's buffers is free; it has %d", queue.count);
}

void enqueue(int id, const Local& tensor, Site at) {
    Queue& queue = find_queue(id, "EnQue", at);
    Buffer& buffer = own_buffer(id, tensor);
    REQUIRE(queue.waiting_count < queue.depth, "queues", "the queue is full at its depth of %d", queue.depth);
    queue.waiting[queue.waiting_count++] = tensor.buffer;
    buffer.state = Buffer::Queued;
    hand_over(buffer, queue.producer(), queue.consumer());
}

Local dequeue(int id, Type type, Site at) {
    Queue& queue = find_queue(id, "DeQue", at);
    REQUIRE(queue.waiting_count > 0, "queues", "the queue is empty");
    int index = queue.waiting[0];
    memmove(queue.waiting, queue.waiting + 1, --queue.waiting_count * sizeof(int));
    layout.buffers[index].state = Buffer::Held;
    return whole(index, type);
}

void release(int id, const Local& tensor, Site at) {
    Queue& queue = find_queue(id, "FreeTensor", at);
    Buffer& buffer = own_buffer(id, tensor);
    buffer.state = Buffer::Free;
    hand_over(buffer, queue.consumer(), queue.producer());
}

}  // namespace twin
