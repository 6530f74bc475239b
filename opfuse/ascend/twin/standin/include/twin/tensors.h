// Tensors, the buffers and queues that hold them, and the flags that order the pipes.
#pragma once
#include "twin/scalars.h"

// The last parameter of each call.
#define TWIN_AT twin::Site at = twin::Site()

enum pipe_t {
    PIPE_S = twin::ScalarPipe,
    PIPE_V = twin::VectorPipe,
    PIPE_MTE2 = twin::CopyInPipe,
    PIPE_MTE3 = twin::CopyOutPipe,
    PIPE_ALL = twin::PipeCount,
};
enum event_t : int { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

namespace AscendC {

using TPosition = twin::Position;
using QuePosition = twin::Position;
using TEventID = int8_t;

template <class T>
struct GlobalTensor {
    twin::Global place{twin::type_of<T>};

    // The chip does not enforce the count, so accesses are held against the real tensor.
    void SetGlobalBuffer(T* address, uint64_t = 0) { place.address = reinterpret_cast<uintptr_t>(address); }
    GlobalTensor operator[](uint64_t offset) const { return {{place.type, place.address + offset * sizeof(T)}}; }
    T GetValue(uint64_t index, TWIN_AT) const {
        T value;
        twin::get_value((*this)[index].place, &value, at);
        return value;
    }
    void SetValue(uint64_t index, T value, TWIN_AT) const { twin::set_value((*this)[index].place, &value, at); }
};

template <class T>
struct LocalTensor {
    twin::Local view{twin::type_of<T>};

    LocalTensor operator[](uint32_t offset) const {
        LocalTensor rest = *this;
        rest.view.start += offset * sizeof(T);
        return rest;
    }
    T GetValue(uint32_t index, TWIN_AT) const {
        T value;
        twin::get_value(view, index, &value, at);
        return value;
    }
    void SetValue(uint32_t index, T value, TWIN_AT) const { twin::set_value(view, index, &value, at); }
    uint32_t GetSize() const { return (view.end - view.start) / sizeof(T); }
    template <class U>
    LocalTensor<U> ReinterpretCast() const {
        return {{twin::type_of<U>, view.buffer, view.lease, view.start, view.end}};
    }
};

template <TPosition position, int32_t depth>
struct TQue {
    int id = -1;

    template <class T> LocalTensor<T> AllocTensor(TWIN_AT) { return {twin::allocate(id, twin::type_of<T>, at)}; }
    template <class T> void EnQue(const LocalTensor<T>& tensor, TWIN_AT) { twin::enqueue(id, tensor.view, at); }
    template <class T> LocalTensor<T> DeQue(TWIN_AT) { return {twin::dequeue(id, twin::type_of<T>, at)}; }
    template <class T> void FreeTensor(LocalTensor<T>& tensor, TWIN_AT) { twin::release(id, tensor.view, at); }
};

template <TPosition position = TPosition::VECCALC>
struct TBuf {
    int id = -1;

    template <class T> LocalTensor<T> Get(TWIN_AT) { return {twin::view_scratch(id, twin::type_of<T>, 0, -1, at)}; }
    template <class T> LocalTensor<T> Get(uint32_t count, TWIN_AT) { return GetWithOffset<T>(count, 0, at); }
    template <class T> LocalTensor<T> GetWithOffset(uint32_t count, uint32_t bytes, TWIN_AT) {
        return {twin::view_scratch(id, twin::type_of<T>, bytes, count, at)};
    }
};

#define TWIN_EVENT(from, to) from##_##to = PIPE_##from * twin::PipeCount + PIPE_##to
enum class HardEvent {
    TWIN_EVENT(MTE2, V), TWIN_EVENT(V, MTE2), TWIN_EVENT(MTE3, V), TWIN_EVENT(V, MTE3),
    TWIN_EVENT(MTE2, MTE3), TWIN_EVENT(MTE3, MTE2), TWIN_EVENT(S, V), TWIN_EVENT(V, S),
    TWIN_EVENT(MTE2, S), TWIN_EVENT(S, MTE2), TWIN_EVENT(MTE3, S), TWIN_EVENT(S, MTE3),
};

struct TPipe {
    TPipe(TWIN_AT) { twin::open_pipe(at); }
    TPipe(const TPipe&) = delete;
    ~TPipe() { twin::close_pipe(); }

    template <TPosition position, int32_t depth>
    void InitBuffer(TQue<position, depth>& queue, uint8_t count, uint32_t bytes, TWIN_AT) {
        twin::init_queue(queue.id, position, depth, count, bytes, at);
    }
    template <TPosition position>
    void InitBuffer(TBuf<position>& buffer, uint32_t bytes, TWIN_AT) {
        twin::init_scratch(buffer.id, bytes, at);
    }
    // Fetching does not reserve the id.
    TEventID FetchEventID(HardEvent) { return 0; }
};

template <HardEvent event>
void SetFlag(int32_t id, TWIN_AT) {
    twin::set_flag(twin::Pipe(int(event) / twin::PipeCount), twin::Pipe(int(event) % twin::PipeCount), id, at);
}

template <HardEvent event>
void WaitFlag(int32_t id, TWIN_AT) {
    twin::wait_flag(twin::Pipe(int(event) / twin::PipeCount), twin::Pipe(int(event) % twin::PipeCount), id, at);
}

template <pipe_t pipe>
void PipeBarrier(TWIN_AT) {
    twin::barrier(twin::Pipe(pipe), at);
}

}  // namespace AscendC
