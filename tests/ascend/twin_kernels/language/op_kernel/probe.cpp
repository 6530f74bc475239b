// The lines without a comment must pass. A comment or a string may say new, virtual or double.
#include <cstdint>
#include <cstdio>  // refused c++: <cstdio>
#include <cstdlib>  // refused c++: <cstdlib>
#include <typeinfo>  // refused c++: <typeinfo>
#include "kernel_operator.h"
#include "helpers.h"

using namespace AscendC;

constexpr float HALF_PI = 3.14159265 / 2;
constexpr uint32_t TILE = 64;
const int32_t TABLE[] = {1, 2};
enum class Kind : int32_t { A, B };
int32_t counter = 0;  // refused scalars: mutable globals
namespace {
float table[2] = {1.0f, 2.0f};  // refused scalars: mutable globals
}

template <typename T, int32_t depth = 1>
class Kernel {
public:
    __aicore__ inline Kernel() : size{1}, other(2) {}
    Kernel(const Kernel&) = delete;
    __aicore__ virtual void Run() {}  // refused c++: virtual
    void Forgotten() {}  // refused c++: Forgotten lacks __aicore__
    __aicore__ inline void Ping(int32_t n) { if (n) this->Pong(n - 1); }  // refused c++: recursion, as in Ping, Pong
    __aicore__ inline void Pong(int32_t n) { Ping(n); }
    __aicore__ inline void EnQue(LocalTensor<T> tensor) { queue.EnQue(tensor); }
    __aicore__ inline void Abs(LocalTensor<T> tensor) { AscendC::Abs(tensor, tensor, 1); }
    __aicore__ inline void Exp(LocalTensor<T> tensor) { Exp(tensor, tensor, 1); }

private:
    static int32_t shared;  // refused scalars: mutable globals
    int32_t size = 0, other;
    TQue<TPosition::VECIN, depth> queue;
};

__aicore__ inline int32_t Sum(int32_t n) { return n ? n + Sum(n - 1) : 0; }  // refused c++: recursion, as in Sum

extern "C" __global__ __aicore__ void probe(GM_ADDR x, GM_ADDR line, GM_ADDR y)
{
    helpers::Data data{};
    half h = 0.5, g = half(-1.5f);
    bfloat16_t b = 1.0f;
    float f = -0.5, e = static_cast<float>(h) * 2.0f;
    uint32_t u = sizeof(float) * TILE;
    int32_t i = static_cast<int32_t>(f);
    ASSERT(u && "no new double");
    f = static_cast<float>(i) + static_cast<float>(TILE) + static_cast<float>(static_cast<int32_t>(u));
    u = static_cast<uint32_t>(static_cast<int32_t>(f));
    static constexpr int32_t LIMIT = 3;
    static int32_t calls;  // refused scalars: static variable
    h = h + g;  // refused scalars: arithmetic on a half
    f = b * 2;  // refused scalars: arithmetic on a half or bfloat16_t
    h = -g;  // refused scalars: arithmetic on a half
    f = f * 0.5;  // refused scalars: double
    f = (f + e) * 1e-3;  // refused scalars: double
    i = 0.5 * i;  // refused scalars: double
    double d;  // refused scalars: double
    f = static_cast<float>(data.count);  // refused scalars: unsigned
    f = (float)u;  // refused scalars: unsigned
    f = float(u + 1);  // refused scalars: unsigned
    f = f / u;  // refused scalars: unsigned
    u = static_cast<uint32_t>(data.gain * 2);  // refused scalars: unsigned
    u = f;  // refused scalars: unsigned
    int32_t* p = new int32_t;  // refused c++: dynamic memory
    malloc(4);  // refused c++: dynamic memory
    std::abs(i);  // refused c++: standard library
    if (TILING_KEY_IS(LIMIT)) {}  // refused c++: literal
    if (TILING_KEY_IS(1)) {} else {}  // refused c++: bare else
    typeid(i);  // refused c++: type information
    printf("%d", i);  // refused c++: input or output
}

#ifndef __CCE_KT_TEST__
void launch(uint8_t* x) { probe<<<8, nullptr, nullptr>>>(x, x, x); }
#endif
