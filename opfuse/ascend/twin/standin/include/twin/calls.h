// The copies and the vector calls. A scalar keeps its own type here, so that the machine can refuse a wrong one.
#pragma once
#include "twin/tensors.h"

namespace twin {

template <class T> Operand operand(const AscendC::LocalTensor<T>& tensor) { return {&tensor.view, type_of<T>, 0}; }
template <class S> Operand operand(const S& scalar) { return {nullptr, type_of<S>, static_cast<double>(scalar)}; }

}  // namespace twin

namespace AscendC {

using RoundMode = twin::Rounding;
using CMPMODE = twin::Comparison;
using SELMODE = twin::Selection;

#define TWIN_UB(T) const LocalTensor<T>&
#define TWIN_GM(T) const GlobalTensor<T>&

struct DataCopyParams {
    uint16_t blockCount = 1, blockLen = 0, srcGap = 0, dstGap = 0;
    twin::Pieces pieces() const { return {blockCount, blockLen * 32, srcGap * 32, dstGap * 32}; }
};

struct DataCopyExtParams {
    uint16_t blockCount = 1;
    uint32_t blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
};

template <class T>
struct DataCopyPadExtParams {
    bool isPad = false;
    uint8_t leftPadding = 0, rightPadding = 0;
    T paddingValue = 0;
};

struct BrcbRepeatParams {
    uint16_t dstBlkStride = 1, dstRepStride = 8;
};

#define TWIN_COPIES(Amount, ...)                                                           \
    template <class T> void DataCopy(TWIN_UB(T) to, TWIN_GM(T) from, Amount n, TWIN_AT) {  \
        twin::copy(to.view, from.place, __VA_ARGS__, nullptr, at);                         \
    }                                                                                      \
    template <class T> void DataCopy(TWIN_GM(T) to, TWIN_UB(T) from, Amount n, TWIN_AT) {  \
        twin::copy(to.place, from.view, __VA_ARGS__, false, at);                           \
    }                                                                                      \
    template <class T> void DataCopy(TWIN_UB(T) to, TWIN_UB(T) from, Amount n, TWIN_AT) {  \
        twin::copy(to.view, from.view, __VA_ARGS__, at);                                   \
    }
TWIN_COPIES(uint32_t, {1, int64_t(n * sizeof(T)), 0, 0})
TWIN_COPIES(const DataCopyParams&, n.pieces())

template <class T>
void DataCopyPad(TWIN_UB(T) to, TWIN_GM(T) from, const DataCopyExtParams& n, const DataCopyPadExtParams<T>& pad,
                 TWIN_AT) {
    twin::Padding padding{pad.isPad, pad.leftPadding, pad.rightPadding, &pad.paddingValue};
    twin::copy(to.view, from.place, {n.blockCount, n.blockLen, n.srcStride, int64_t(n.dstStride) * 32}, &padding, at);
}

template <class T>
void DataCopyPad(TWIN_GM(T) to, TWIN_UB(T) from, const DataCopyExtParams& n, TWIN_AT) {
    twin::copy(to.place, from.view, {n.blockCount, n.blockLen, int64_t(n.srcStride) * 32, n.dstStride}, true, at);
}

template <class T, class S>
void Duplicate(TWIN_UB(T) to, S value, int32_t count, TWIN_AT) {
    twin::duplicate(to.view, twin::operand(value), count, at);
}

template <class T>
void Brcb(TWIN_UB(T) to, TWIN_UB(T) from, uint8_t repeats, const BrcbRepeatParams& strides, TWIN_AT) {
    twin::spread_blocks(to.view, from.view, repeats, strides.dstBlkStride, strides.dstRepStride, at);
}

template <class T, int32_t rank, int32_t axis>
void Broadcast(TWIN_UB(T) to, TWIN_UB(T) from, const uint32_t* toShape, const uint32_t* fromShape,
               TWIN_UB(uint8_t) tmp, TWIN_AT) {
    twin::broadcast(to.view, from.view, rank, axis, toShape, fromShape, &tmp.view, at);
}

template <class T, int32_t rank, int32_t axis>
void Broadcast(TWIN_UB(T) to, TWIN_UB(T) from, const uint32_t* toShape, const uint32_t* fromShape, TWIN_AT) {
    twin::broadcast(to.view, from.view, rank, axis, toShape, fromShape, nullptr, at);
}

#define TWIN_UNARY(Name)                                                                \
    template <class T> void Name(TWIN_UB(T) to, TWIN_UB(T) a, int32_t count, TWIN_AT) { \
        twin::basic(twin::Op::Name, to.view, a.view, nullptr, count, at);               \
    }
#define TWIN_BINARY(Name, Second)                                                                              \
    template <class T, class S = T> void Name(TWIN_UB(T) to, TWIN_UB(T) a, Second b, int32_t count, TWIN_AT) { \
        twin::Operand second = twin::operand(b);                                                               \
        twin::basic(twin::Op::Name, to.view, a.view, &second, count, at);                                      \
    }
#define TWIN_LIBRARY(Name)                                                                                      \
    template <class T> void Name(TWIN_UB(T) to, TWIN_UB(T) a, TWIN_UB(uint8_t) tmp, uint32_t count, TWIN_AT) {  \
        twin::library(twin::Op::Name, to.view, twin::operand(a), nullptr, &tmp.view, count, at);                \
    }                                                                                                           \
    template <class T> void Name(TWIN_UB(T) to, TWIN_UB(T) a, uint32_t count, TWIN_AT) {                        \
        twin::library(twin::Op::Name, to.view, twin::operand(a), nullptr, nullptr, count, at);                  \
    }

TWIN_UNARY(Abs) TWIN_UNARY(Sqrt) TWIN_UNARY(Exp) TWIN_UNARY(Ln) TWIN_UNARY(Relu)
TWIN_UNARY(Reciprocal) TWIN_UNARY(Rsqrt)
TWIN_BINARY(Add, TWIN_UB(T)) TWIN_BINARY(Sub, TWIN_UB(T)) TWIN_BINARY(Mul, TWIN_UB(T))
TWIN_BINARY(Div, TWIN_UB(T)) TWIN_BINARY(Max, TWIN_UB(T)) TWIN_BINARY(Min, TWIN_UB(T))
TWIN_BINARY(Adds, S) TWIN_BINARY(Muls, S) TWIN_BINARY(Maxs, S) TWIN_BINARY(Mins, S) TWIN_BINARY(LeakyRelu, S)
TWIN_LIBRARY(Sigmoid) TWIN_LIBRARY(Tanh) TWIN_LIBRARY(Erf) TWIN_LIBRARY(Gelu) TWIN_LIBRARY(Sin) TWIN_LIBRARY(Cos)
TWIN_LIBRARY(Floor) TWIN_LIBRARY(Ceil) TWIN_LIBRARY(Round)

template <class T, class A, class B>
void Power(TWIN_UB(T) to, const A& a, const B& b, TWIN_UB(uint8_t) tmp, uint32_t count, TWIN_AT) {
    twin::Operand exponent = twin::operand(b);
    twin::library(twin::Op::Power, to.view, twin::operand(a), &exponent, &tmp.view, count, at);
}

template <class T, class A, class B>
void Power(TWIN_UB(T) to, const A& a, const B& b, uint32_t count, TWIN_AT) {
    twin::Operand exponent = twin::operand(b);
    twin::library(twin::Op::Power, to.view, twin::operand(a), &exponent, nullptr, count, at);
}

template <class T, class M>
void Compare(TWIN_UB(M) mask, TWIN_UB(T) a, TWIN_UB(T) b, CMPMODE mode, uint32_t count, TWIN_AT) {
    twin::compare(mask.view, a.view, twin::operand(b), mode, count, at);
}

template <class T, class M, class S>
void CompareScalar(TWIN_UB(M) mask, TWIN_UB(T) a, S b, CMPMODE mode, uint32_t count, TWIN_AT) {
    twin::compare(mask.view, a.view, {nullptr, twin::type_of<S>, static_cast<double>(b)}, mode, count, at);
}

template <class T, class M, class S>
void Compares(TWIN_UB(M) mask, TWIN_UB(T) a, S b, CMPMODE mode, uint32_t count, TWIN_AT) {
    CompareScalar(mask, a, b, mode, count, at);
}

template <class T, class M, class B>
void Select(TWIN_UB(T) to, TWIN_UB(M) mask, TWIN_UB(T) a, const B& b, SELMODE mode, uint32_t count, TWIN_AT) {
    twin::select(to.view, mask.view, a.view, twin::operand(b), mode, count, at);
}

template <class T, class U>
void Cast(TWIN_UB(T) to, TWIN_UB(U) from, RoundMode mode, uint32_t count, TWIN_AT) {
    twin::cast(to.view, from.view, mode, count, at);
}

}  // namespace AscendC
