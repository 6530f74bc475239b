// Stands in for the AVX-512 intrinsics that the loops use, so that their 16-lane build can be checked on a
// processor without them. Include it before any loops.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

using Floats = float __attribute__((vector_size(64)));
using Ints = uint32_t __attribute__((vector_size(64)));
using Shorts = uint16_t __attribute__((vector_size(32)));

template <class Vector, class Lane>
Vector each_lane(Lane lane) {
  Vector result;
  for (int i = 0; i < 16; ++i) result[i] = lane(i);
  return result;
}

template <class Vector>
void stream(void* target, Vector value) {
  if (reinterpret_cast<uintptr_t>(target) % sizeof value) std::abort();
  std::memcpy(target, &value, sizeof value);
}

inline Floats max(Floats a, Floats b) { return each_lane<Floats>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; }); }
inline Floats fma(Floats a, Floats b, Floats c) {
  return each_lane<Floats>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
inline Floats sqrt(Floats v) { return each_lane<Floats>([&](int i) { return std::sqrt(v[i]); }); }
inline uint16_t signs(__m512i v) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= Ints(v)[i] >> 31 << i;
  return mask;
}
inline Ints extend(__m256i v) { return each_lane<Ints>([&](int i) { return Shorts(v)[i]; }); }
inline Floats from_half(__m256i v) { return each_lane<Floats>([&](int i) { return _cvtsh_ss(Shorts(v)[i]); }); }
inline Shorts to_half(Floats v, int) { return each_lane<Shorts>([&](int i) { return _cvtss_sh(v[i], 0); }); }
inline Floats load_masked(uint16_t mask, const void* source) {
  return each_lane<Floats>([&](int i) { return mask >> i & 1 ? static_cast<const float*>(source)[i] : 0; });
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#define _mm512_max_ps emulated::max
#define _mm512_sqrt_ps emulated::sqrt
#define _mm512_movepi32_mask emulated::signs
#define _mm512_fmadd_ps emulated::fma
#define _mm512_cvtepu16_epi32 emulated::extend
#define _mm512_cvtph_ps emulated::from_half
#define _mm512_cvtps_ph emulated::to_half
#define _mm512_maskz_loadu_ps emulated::load_masked
#define _mm512_stream_ps emulated::stream
