#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

// y = activation(gate) * linear. `activated` gets activation(gate), unless it is null. y may be one of the inputs.
using GateLoop = void (*)(const void* gate, const void* linear, void* y, void* activated, int64_t count);

struct GateLoops {
  GateLoop silu, erf_gelu, tanh_gelu;
};

}  // namespace opfuse::simd
