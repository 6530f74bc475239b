// Many small kernels in one, so that they compile once: the input `line` picks a line of the switch.
// Each line's comment says what must happen, after the chip if that is not an Atlas A2:
//   refused RULE CALL: words of the message; or `ends RULE: words`, if it shows only as y is stored
//   gives NAME, of the result in test_twin_rules.py
#include "kernel_operator.h"

using namespace AscendC;
using Floats = LocalTensor<float>;

constexpr int32_t N = 128;
constexpr auto TENSORS = SELMODE::VSEL_TENSOR_TENSOR_MODE, SCALAR = SELMODE::VSEL_TENSOR_SCALAR_MODE;
constexpr auto NONE = RoundMode::CAST_NONE, RINT = RoundMode::CAST_RINT;

#define CASE break; case __LINE__:
#define WAIT(event) SetFlag<HardEvent::event>(pipe.FetchEventID(HardEvent::event)); WaitFlag<HardEvent::event>(0)

extern "C" __global__ __aicore__ void probe(GM_ADDR xAt, GM_ADDR lineAt, GM_ADDR yAt, GM_ADDR workspace, GM_ADDR tiling)
{
    GET_TILING_DATA(data, tiling);
    GlobalTensor<float> x, y, user, unset;
    GlobalTensor<int32_t> line;
    GlobalTensor<bool> truths;
    x.SetGlobalBuffer((__gm__ float*)xAt, N);
    y.SetGlobalBuffer((__gm__ float*)yAt, N);
    line.SetGlobalBuffer((__gm__ int32_t*)lineAt);
    SetSysWorkspace(workspace);
    user.SetGlobalBuffer((__gm__ float*)GetUserWorkspace(workspace));

    TPipe pipe;
    TQue<QuePosition::VECIN, 1> in, spare;
    TQue<TPosition::VECOUT, 1> out;
    TBuf<TPosition::VECCALC> buffers[70];
    pipe.InitBuffer(in, 2, N * 4);
    pipe.InitBuffer(out, 1, N * 4);
    for (int32_t i = 0; i < 4; i++) pipe.InitBuffer(buffers[i], N * 4);
    pipe.InitBuffer(buffers[4], 4096);

    // `a` holds x, `r` goes to y, and the rest is scratch.
    Floats a = in.AllocTensor<float>(), r = out.AllocTensor<float>(), b = buffers[0].Get<float>(), t;
    LocalTensor<half> h = buffers[1].Get<half>();
    LocalTensor<bfloat16_t> bf = buffers[1].Get<bfloat16_t>();
    LocalTensor<int32_t> ints = buffers[2].Get<int32_t>();
    LocalTensor<uint8_t> mask = buffers[3].Get<uint8_t>(), tmp = buffers[4].Get<uint8_t>();
    DataCopy(a, x, N);
    in.EnQue(a);
    a = in.DeQue<float>();
    Adds(r, a, 0.0f, N);
    const bool isFirst = GetBlockIdx() == 0;
    const uint32_t square[2] = {16, 8}, row[2] = {1, 8}, column[2] = {16, 1}, odd[2] = {4, 3}, oddRow[2] = {1, 3};
    const uint32_t oddColumn[2] = {4, 1};
    int32_t stored = isFirst ? N : 0;

    switch (line.GetValue(0)) {
    default:
    CASE Add(r[1], a, a, 8);  // refused alignment Add: the destination starts 4 bytes past
    CASE Abs(r, a[4], 8);  // refused alignment Abs: the source starts 16 bytes past
    CASE DataCopy(b, x, 9);  // refused alignment DataCopy: round 36 bytes down
    CASE Compare(mask, a, a, CMPMODE::LT, 32);  // refused alignment Compare: multiple of 256
    CASE DataCopy(b, x, {4096, 1, 0, 0});  // refused alignment DataCopy: 4096 pieces
    CASE DataCopyPad(b, x, {1, 6, 0, 0, 0}, {});  // refused alignment DataCopyPad: not a whole number of float
    CASE DataCopyPad(b, x, {1, 1 << 21, 0, 0, 0}, {});  // refused alignment DataCopyPad: longer than 2097151
    CASE DataCopyPad(b, x, {1, 4, 0, 0, 0}, {true, 9, 0, 0});  // refused alignment DataCopyPad: more than 32 bytes
    CASE DataCopy(b, x, 0);  // 310P3 refused alignment DataCopy: empty copy
    CASE Exp(r, a, -1);  // refused alignment Exp: negative
    CASE buffers[0].GetWithOffset<float>(8, 4);  // refused alignment Get: offset of 4 bytes
    CASE pipe.InitBuffer(buffers[5], 0);  // refused alignment InitBuffer: at least one byte
    CASE SetFlag<HardEvent::V_MTE2>(8);  // refused alignment SetFlag: event id 8
    CASE user.SetGlobalBuffer((__gm__ float*)(xAt + 2)); user.GetValue(0);  // refused alignment GetValue: byte 2 of x
    CASE Broadcast<float, 2, 0>(r, a, odd, oddRow, tmp);  // refused alignment Broadcast: 12 bytes
    CASE Broadcast<float, 2, 1>(r, a, odd, oddColumn, tmp);  // 310P3 refused alignment Broadcast: 16 bytes
    CASE Broadcast<float, 2, 1>(r, a, square, row, tmp);  // refused alignment Broadcast: does not become

    CASE pipe.InitBuffer(buffers[5], 185 * 1024);  // refused capacity InitBuffer: has 196608
    CASE pipe.InitBuffer(buffers[5], 185 * 1024);  // 310P3 gives x
    CASE pipe.InitBuffer(buffers[5], 180 * 1024);  // gives x
    CASE pipe.InitBuffer(buffers[5], 180 * 1024); Select(r, mask, a, a, TENSORS, N);  // refused capacity Select: above 188416
    CASE Select(b, mask, a, a, TENSORS, N); pipe.InitBuffer(buffers[5], 180 * 1024);  // refused capacity InitBuffer: Select overwrites
    CASE pipe.InitBuffer(buffers[5], 244 * 1024); Brcb(b, a, 1, {1, 8});  // 310P3 refused capacity Brcb: above 253952
    CASE pipe.InitBuffer(spare, 7, 32);  // refused capacity InitBuffer: VECIN has 9
    CASE pipe.InitBuffer(spare, 6, 32);  // gives x
    CASE for (int32_t i = 5; i < 62; i++) pipe.InitBuffer(buffers[i], 32);  // refused capacity InitBuffer: at most 64
    CASE { TPipe second; }  // refused capacity TPipe: second TPipe
    CASE Erf(r, a, mask, N);  // refused capacity Erf: needs 768 bytes of tmp, and tmp has 512
    CASE Tanh(h[N], h, buffers[4].Get<uint8_t>(1000), N);  // refused capacity Tanh: needs 1024 bytes
    CASE Power(r, a, 2.0f, buffers[4].Get<uint8_t>(1280), N);  // refused capacity Power: needs 1536 bytes
    CASE pipe.InitBuffer(buffers[5], 184 * 1024); Sin(r, a, N);  // refused capacity Sin: the unallocated UB

    CASE spare.AllocTensor<float>();  // refused queues AllocTensor: no InitBuffer
    CASE buffers[9].Get<float>();  // refused queues Get: no InitBuffer
    CASE pipe.InitBuffer(in, 1, 32);  // refused queues InitBuffer: before
    CASE out.AllocTensor<float>();  // refused queues AllocTensor: none of the queue's buffers is free
    CASE t = in.AllocTensor<float>(); in.EnQue(t); in.EnQue(a);  // refused queues EnQue: full
    CASE in.DeQue<float>();  // refused queues DeQue: empty
    CASE in.EnQue(r);  // refused queues EnQue: not from this queue
    CASE out.FreeTensor(a);  // refused queues FreeTensor: not from this queue
    CASE t = a[8]; in.FreeTensor(t);  // refused queues FreeTensor: a part
    CASE in.FreeTensor(a); in.FreeTensor(a);  // refused queues FreeTensor: after FreeTensor
    CASE in.AllocTensor<float>();  // refused queues AllocTensor: never freed
    CASE out.EnQue(r); Abs(r, a, N);  // refused queues Abs: while it is queued
    CASE in.FreeTensor(a); Abs(r, a, N);  // refused queues Abs: after FreeTensor
    CASE out.FreeTensor(r); t = out.AllocTensor<float>(); Abs(r, a, N);  // refused queues Abs: after FreeTensor
    CASE Abs(r, t, N);  // refused queues Abs: no buffer

    CASE DataCopy(b, x, N); Abs(r, b, N);  // refused order Abs: HardEvent::MTE2_V
    CASE DataCopy(b, x, N); WAIT(MTE2_V); Abs(r, b, N);  // gives abs
    CASE DataCopy(b, x, N); PipeBarrier<PIPE_ALL>(); Abs(r, b, N);  // gives abs
    CASE DataCopy(b, x, N); PipeBarrier<PIPE_V>(); Abs(r, b, N);  // refused order Abs: HardEvent::MTE2_V
    CASE WAIT(MTE2_V); DataCopy(b, x, N); Abs(r, b, N);  // refused order Abs: HardEvent::MTE2_V
    CASE t = in.AllocTensor<float>(); DataCopy(t, x, N); Abs(r, t, N);  // refused order Abs: HardEvent::MTE2_V
    CASE DataCopy(y, r, N);  // refused order DataCopy: HardEvent::V_MTE3
    CASE DataCopy(y, a, N);  // refused order DataCopy: HardEvent::MTE2_MTE3
    CASE DataCopy(a, x, N);  // refused order DataCopy: PipeBarrier<PIPE_MTE2>
    CASE PipeBarrier<PIPE_MTE2>(); DataCopy(a, x, N);  // refused order DataCopy: HardEvent::V_MTE2
    CASE WAIT(V_MTE3); DataCopy(y, r, N); Abs(r, a, N);  // refused order Abs: HardEvent::MTE3_V
    CASE WAIT(V_MTE3); DataCopy(y, r, 16); DataCopy(y[8], r, 16);  // refused order DataCopy: PipeBarrier<PIPE_MTE3>
    CASE WAIT(V_MTE3); if (isFirst) DataCopy(y[8], r, 16); PipeBarrier<PIPE_MTE3>();  // gives x
    CASE WAIT(V_MTE3); DataCopy(user, r, N); DataCopy(b, user, N);  // refused order DataCopy: HardEvent::MTE3_MTE2
    CASE WaitFlag<HardEvent::MTE2_V>(0);  // refused order WaitFlag: for ever
    CASE SetFlag<HardEvent::MTE2_V>(0); SetFlag<HardEvent::MTE2_V>(0);  // refused order SetFlag: still set
    CASE SetFlag<HardEvent::MTE2_V>(0);  // refused order SetFlag: without waiting

    CASE Abs(r, a, N + 1);  // refused bounds Abs: bytes 0 to 516 of a buffer of 512
    CASE DataCopyPad(b[N - 8], x, {1, 32, 0, 0, 0}, {true, 0, 1, 0});  // refused bounds DataCopyPad: bytes 480 to 544
    CASE a.GetValue(N);  // refused bounds GetValue: of a buffer of 512
    CASE buffers[0].Get<float>(N + 1);  // refused bounds Get: of a buffer of 512
    CASE DataCopy(b, x[N - 4], 8);  // refused bounds DataCopy: bytes 496 to 528 of x, which has 512
    CASE x.GetValue(-1);  // refused bounds GetValue: bytes -4 to 0 of x
    CASE user.GetValue(256);  // refused bounds GetValue: of the workspace
    CASE x.GetValue(1ull << 50);  // refused bounds GetValue: outside every tensor
    CASE DataCopy(b, unset, 8);  // refused bounds DataCopy: no SetGlobalBuffer
    CASE WAIT(V_MTE3); DataCopy(x, r, 8);  // refused bounds DataCopy: x, which is an input

    CASE WAIT(V_MTE3); if (!isFirst) DataCopy(y[16], r, 8);  // refused cores DataCopy: element 16 of y, which core 0 writes too
    CASE if (!isFirst) y.GetValue(3);  // refused cores GetValue: reads element 3 of y, which core 0 writes
    CASE if (isFirst) DataCopy(b, user, 8); else user.SetValue(1, 0);  // refused cores SetValue: which another core reads
    CASE user.SetValue(GetBlockIdx(), 0);  // refused cores SetValue: core 0 writes too
    CASE user.SetValue(GetBlockIdx() * 16, 0);  // gives x
    CASE stored = isFirst ? N - 8 : 0;  // ends cores: no core writes element 120 of y

    CASE b.GetValue(0);  // refused garbage GetValue: element 0
    CASE user.GetValue(0);  // refused garbage GetValue: never written
    CASE Add(r[8], a, b, 8); r.GetValue(7); r.GetValue(8);  // refused garbage GetValue: element 8
    CASE Add(r[8], a, b, 8);  // ends garbage: element 8 of y
    CASE DataCopyPad(b, x, {1, 20, 0, 0, 0}, {true, 0, 0, 0}); WAIT(MTE2_V); Exp(r, b, 8);  // ends garbage: element 5 of y
    CASE Abs(b, a, 3); CompareScalar(mask, b, 0.0f, CMPMODE::LT, 64); Select(r, mask, a, a, TENSORS, 8);  // ends garbage: element 3 of y
    CASE Abs(b, a, 3); CompareScalar(mask, b, 0.0f, CMPMODE::LT, 64); Select(r, mask, a, a, TENSORS, 3);  // gives x
    CASE Abs(b, a, N); Sigmoid(r, a, b.ReinterpretCast<uint8_t>(), N); Abs(r, b, N);  // ends garbage: element 0 of y
    CASE out.FreeTensor(r); r = out.AllocTensor<float>();  // ends garbage: element 0 of y

    CASE Add(bf, bf, bf, N);  // refused calls Add: does not take bfloat16_t
    CASE Div(ints, ints, ints, N);  // refused calls Div: does not take int32_t
    CASE Duplicate(mask, uint8_t(0), N);  // refused calls Duplicate: does not take uint8_t
    CASE Compare(mask, ints, ints, CMPMODE::LT, N);  // refused calls Compare: does not take int32_t
    CASE Compare(mask, ints, ints, CMPMODE::EQ, N);  // 310P3 refused calls Compare: does not take int32_t
    CASE Compare(ints, a, a, CMPMODE::EQ, N);  // refused calls Compare: the mask is int32_t
    CASE DataCopyPad(mask.ReinterpretCast<bool>(), truths, {1, 8, 0, 0, 0}, {});  // refused calls DataCopyPad: does not take bool
    CASE Cast(bf, a, NONE, N);  // refused calls Cast: float to bfloat16_t with CAST_NONE
    CASE Cast(r, h, RINT, N);  // refused calls Cast: half to float with CAST_RINT
    CASE Cast(r, mask, NONE, N);  // refused calls Cast: uint8_t to float
    CASE Cast(h, a, RINT, N);  // 310P3 refused calls Cast: float to half with CAST_RINT
    CASE Cast(r, a, RINT, N);  // 310P3 refused calls Cast: float to float
    CASE Cast(r, bf, NONE, N);  // 310P3 refused calls Cast: bfloat16_t to float
    CASE DataCopyPad(b, x, {1, 4, 0, 0, 0}, {});  // 310P3 refused calls DataCopyPad: Ascend310P3 does not have
    CASE ToBfloat16(1.0f);  // 310P3 refused calls ToBfloat16: does not have
    CASE KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);  // 310P3 refused calls KERNEL_TASK_TYPE_DEFAULT: does not have
    CASE Tanh(r, a, tmp, N);  // 310B1 refused calls Tanh: does not have
    CASE Brcb(r, a, 1, {1, 8});  // 310B1 refused calls Brcb: does not have
    CASE Broadcast<float, 2, 0>(r, a, square, row, tmp);  // 310B1 refused calls Broadcast: does not have
    CASE DataCopy(r, a, N);  // 310B1 refused calls DataCopy: UB to UB
    CASE PipeBarrier<PIPE_S>();  // refused calls PipeBarrier: PIPE_S
    CASE Adds(r, a, 1, N);  // refused calls Adds: the scalar is int32_t
    CASE Muls(h, h, 2.0f, N);  // refused calls Muls: the scalar is float, and the other operands are half
    CASE Duplicate(r, 0.5, N);  // refused calls Duplicate: the scalar is double
    CASE Select(r, mask, a, 0.0f, TENSORS, N);  // refused calls Select: the mode
    CASE Add(r[8], r, a, 16);  // refused calls Add: partly overlaps
    CASE Cast(h.ReinterpretCast<float>(), h, NONE, N);  // refused calls Cast: wider destination
    CASE Sin(r, r, tmp, N);  // refused calls Sin: the destination and a source overlap
    CASE Sigmoid(r, a, r.ReinterpretCast<uint8_t>(), N);  // refused calls Sigmoid: tmp and the destination overlap
    CASE Brcb(r, r, 1, {1, 8});  // refused calls Brcb: overlap

    CASE ASSERT(isFirst && "one core");  // refused assertion ASSERT: isFirst
    CASE ascendc_assert(data.small == 8, "small\n");  // refused assertion ASSERT: data.small == 8
    CASE Abs(r, a, N); *(volatile float*)xAt = 0;  // refused crash Abs: at or after this call
    CASE Abs(r, a, N); for (volatile int32_t i = 0; i == 0;) {}  // refused hang Abs: time limit

    CASE DataCopy(r, a, N);  // gives x
    CASE Maxs(b, a, 0.0f, N); Mins(r, a, 0.0f, N); Muls(r, r, data.slope, N); Add(r, b, r, N);  // gives leaky
    CASE if (TILING_KEY_IS(2)) { Abs(r, a, N); } else if (TILING_KEY_IS(3)) { LeakyRelu(r, a, 0.125f, N); }  // gives leaky
    CASE Relu(b, a, N); Duplicate(r, 1.0f, N); Min(b, b, r, N); Max(r, a, b, N);  // gives max_of_clipped
    CASE Sqrt(b, a, N); Ln(r, a, N); Div(r, r, b, N); Exp(r, r, N); Mul(r, r, a, N); Sub(r, r, b, N);  // gives chain
    CASE Sigmoid(r, a, tmp, N);  // gives sigmoid
    CASE Tanh(r, a, N);  // gives tanh
    CASE Erf(r, a, tmp, N);  // gives erf
    CASE Gelu(r, r, tmp, N);  // gives gelu_tanh
    CASE Sin(b, a, tmp, N); Cos(r, b, tmp, N);  // gives cos_of_sin
    CASE Power(r, 1.5f, a, tmp, N);  // gives power
    CASE Floor(r, a, tmp, N);  // 310B1 gives floor
    CASE Ceil(r, a, tmp, N);  // gives ceil
    CASE Round(r, a, tmp, N);  // gives rint
    CASE Reciprocal(r, a, N);  // gives rough_reciprocal
    CASE Cast(r, a, RINT, N);  // gives rint
    CASE Cast(r, a, RoundMode::CAST_FLOOR, N);  // gives floor
    CASE Cast(r, a, RoundMode::CAST_CEIL, N);  // gives ceil
    CASE Cast(r, a, RoundMode::CAST_ROUND, N);  // gives ties_away
    CASE Cast(h, a, NONE, N); Cast(r, h, NONE, N);  // gives half
    CASE Cast(h, a, NONE, N); Cast(r, h, NONE, N);  // 310P3 gives saturated_half
    CASE Cast(h, a, RoundMode::CAST_TRUNC, N); Cast(r, h, NONE, N);  // gives truncated_half
    CASE Cast(bf, a, RINT, N); Cast(r, bf, NONE, N);  // gives bfloat16
    CASE for (int32_t i = 0; i < N; i++) r.SetValue(i, ToFloat(ToBfloat16(a.GetValue(i))));  // gives bfloat16
    CASE Cast(ints, a, RoundMode::CAST_TRUNC, N); Cast(r, ints, NONE, N);  // gives int32
    CASE Cast(h, a, NONE, N); Cast(mask, h, RINT, N); Cast(h, mask, NONE, N); Cast(r, h, NONE, N);  // gives uint8
    CASE Compares(mask, a, 0.5f, CMPMODE::NE, N); Duplicate(b, 1.0f, N); Select(r, mask, b, 0.0f, SCALAR, N);  // gives not_half_nor_nan
    CASE Abs(b, a, N); Compare(mask, a, b, CMPMODE::GE, N); Cast(h, mask, NONE, 16); Cast(r, h, NONE, 16);  // gives packed_mask
    CASE Brcb(r, a, 2, {1, 8});  // gives columns
    CASE Broadcast<float, 2, 1>(r, a, square, column, tmp);  // gives columns
    CASE Broadcast<float, 2, 0>(r, a, square, row, tmp);  // gives rows
    CASE DataCopy(b, x, {2, 1, 2, 1}); WAIT(MTE2_V); DataCopy(r, b, {2, 1, 1, 0});  // gives strided
    CASE DataCopyPad(b, x, {2, 12, 4, 0, 0}, {true, 1, 1, 9.0f}); WAIT(MTE2_V); DataCopy(r, b, 16);  // gives padded
    CASE for (int32_t i = 0; i < 6; i++) r.SetValue(i, static_cast<int32_t>(data.tmp[i]));  // gives tmp_sizes
    CASE stored = 0; user.SetGlobalBuffer((__gm__ float*)tik2::ParamOffset<float>(yAt, 64)); WAIT(V_MTE3); DataCopy(user, r[GetBlockIdx() * 64], 64);  // gives x
    }

    out.EnQue<float>(r);
    r = out.DeQue<float>();
    if (stored) DataCopy(y, r, stored);
    out.FreeTensor(r);
    in.FreeTensor(a);
}
