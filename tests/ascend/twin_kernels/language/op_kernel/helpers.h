#pragma once

namespace helpers {
inline int32_t Twice(int32_t x) { return 2 * x; }  // refused c++: Twice lacks __aicore__
constexpr int32_t Factorial(int32_t x) { return x ? x * Factorial(x - 1) : 1; }
struct Data {
    uint32_t count;
    float gain = 1.0f;
    static constexpr int32_t SIZES[2] = {1, 2};
};
}  // namespace helpers
