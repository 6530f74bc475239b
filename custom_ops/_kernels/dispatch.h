// Picks the build of some inner loops that suits this processor.
//
// A folder's loops.h declares a struct of function pointers. Its loops.cpp, which is compiled once per
// instruction set, fills that struct for each float dtype. No loop checks its arguments.
#pragma once

#include "_kernels/dtype.h"

namespace opfuse::simd {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// The widest that both the processor and the environment variable OPFUSE_ISA allow.
InstructionSet instruction_set();

// Whether the AVX-512 loops multiply bfloat16 matrices with the processor's dot products. It never changes.
bool uses_bfloat16_dots();

// Each build of a loops.cpp defines one of these, with OPFUSE_DEFINE_LOOPS.
template <class Loops, InstructionSet kSet>
const Loops& compiled_loops(DType dtype);

template <class Loops>
const Loops& loops_for(DType dtype) {
#if defined(OPFUSE_HAS_AVX)
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::kAvx512) return compiled_loops<Loops, InstructionSet::kAvx512>(dtype);
  if (set == InstructionSet::kAvx2) return compiled_loops<Loops, InstructionSet::kAvx2>(dtype);
#endif
  return compiled_loops<Loops, InstructionSet::kBaseline>(dtype);
}

}  // namespace opfuse::simd

// Ends a loops.cpp, inside opfuse::simd. `table<T>` is a constexpr Loops for elements of type T.
#define OPFUSE_DEFINE_LOOPS(Loops, table)                                                   \
  template <>                                                                               \
  const Loops& compiled_loops<Loops, InstructionSet::OPFUSE_INSTRUCTION_SET>(DType dtype) { \
    if (dtype == DType::kFloat32) return table<float>;                                      \
    return dtype == DType::kFloat16 ? table<Half> : table<BFloat>;                          \
  }
