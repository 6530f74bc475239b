// Stands in for vdpbf16ps, on a processor without it. Include it before any loops.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace emulated {

// Intel's pseudocode: two float32 FMAs, of the upper halves first. They round to nearest even, and take subnormal
// operands and results as zero, whatever MXCSR says. Only the payload of a NaN may differ.
__attribute__((noinline, no_sanitize("address", "undefined"))) inline void vdpbf16ps(__m512& sums, __m512 a, __m512 b) {
  using Words = uint32_t __attribute__((vector_size(64)));
  const unsigned before = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  asm volatile("" : "+m"(sums));  // keeps the arithmetic between the two settings
  sums = _mm512_fmadd_ps(__m512(Words(a) & 0xffff0000), __m512(Words(b) & 0xffff0000), sums);
  sums = _mm512_fmadd_ps(__m512(Words(a) << 16), __m512(Words(b) << 16), sums);
  asm volatile("" : "+m"(sums));
  _mm_setcsr(before);
}

}  // namespace emulated

#define OPFUSE_VDPBF16PS emulated::vdpbf16ps
