// What a lane of a matrix product's factors holds: one float32, or two bfloat16 that are neighbours along the depth.
// Either takes the room of a float, so one loop serves both. The sums are always float32.
#pragma once

#include "_kernels/dispatch.h"
#include "_kernels/simd/vector.h"

namespace opfuse::simd {
namespace {

struct Singles {
  static constexpr int kValues = 1;

  static OPFUSE_INLINE Vec broadcast(const float* source) { return splat(*source); }
  static OPFUSE_INLINE Vec multiply_add(Vec a, Vec b, Vec sums) { return fma(a, b, sums); }

  template <class T>
  static OPFUSE_INLINE void copy_row(const T* source, float* target, int64_t count) {
    widen_row(source, target, count);
  }
};

#if defined(OPFUSE_AVX512) && defined(OPFUSE_HAS_BFLOAT16_DOTS)

// The intrinsic would need a compiler flag, and so one more build of the loops. Tests put an emulation here.
#if !defined(OPFUSE_VDPBF16PS)
#define OPFUSE_VDPBF16PS(sums, a, b) asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#endif

// A pair may look like a subnormal float or a signalling NaN, so no float arithmetic may touch it.
struct Pairs {
  static constexpr int kValues = 2;

  static OPFUSE_INLINE Vec broadcast(const void* source) { return bit_cast<Vec>(Bits{} + read<uint32_t>(source)); }

  static OPFUSE_INLINE Vec multiply_add(Vec a, Vec b, Vec sums) {
    OPFUSE_VDPBF16PS(sums, a, b);
    return sums;
  }

  // An odd row ends in a zero.
  static OPFUSE_INLINE void copy_row(const BFloat* source, float* target, int64_t count) {
    if (count % 2) target[count / 2] = 0;
    __builtin_memcpy(target, source, count * sizeof(BFloat));
  }
};

#else
using Pairs = Singles;
#endif

OPFUSE_INLINE bool has_pairs() { return Pairs::kValues == 2 && uses_bfloat16_dots(); }

// How many lanes these many values fill.
template <class Lane>
OPFUSE_INLINE int64_t lanes_for(int64_t values) {
  return (values + Lane::kValues - 1) / Lane::kValues;
}

// Both must be exact in bfloat16.
OPFUSE_INLINE Vec pair_up(Vec first, Vec second) { return bit_cast<Vec>(bit_cast<Bits>(first) >> 16 | bit_cast<Bits>(second)); }

}  // namespace
}  // namespace opfuse::simd
