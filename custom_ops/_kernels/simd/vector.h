// A float vector as wide as the instruction set being compiled for, with loads and stores
// for each tensor dtype.
//
// Everything that a loops.cpp defines or includes has internal linkage and avoids the C++ standard library:
// the linker would otherwise be free to hand an AVX2 copy of a function to baseline code.
#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define OPFUSE_INLINE inline __attribute__((always_inline))

// Tests emulate 16 lanes without the instructions, and -march=native gives the instructions to narrower builds too.
#if defined(OPFUSE_AVX512) && defined(__AVX512DQ__)
#define OPFUSE_REAL_AVX512
#endif

namespace opfuse::simd {
namespace {

#if defined(OPFUSE_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
constexpr char kName[] = "avx512";
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
constexpr char kName[] = "avx2";
#elif defined(__SSE2__)
constexpr int kLanes = 4, kRegisters = 16;
constexpr char kName[] = "sse2";
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
constexpr char kName[] = "neon";
#else
constexpr int kLanes = 4, kRegisters = 16;
constexpr char kName[] = "generic";
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

constexpr float kInfinity = __builtin_inff();

template <class To, class From>
OPFUSE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
OPFUSE_INLINE T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

OPFUSE_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The address may lie past the end of the data.
OPFUSE_INLINE void prefetch(const void* data, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + bytes_ahead));
}

// For a long scan, to be called for each kLines cache lines that it reads. It fetches the next four pages
// side by side, since memory gives one core several streams faster than one.
template <int kLines = 1>
OPFUSE_INLINE void prefetch_in_streams(const void* position, int64_t bytes_ahead = 0) {
  constexpr uintptr_t kLine = 64, kPage = 4096, kStreams = 4, kWindow = kStreams * kPage;
  static_assert(kStreams % kLines == 0);
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(position) + bytes_ahead + kWindow;
  const uintptr_t turn = ahead % kWindow / (kLines * kLine) * kLines;
  const uintptr_t first = ahead / kWindow * kWindow + turn % kStreams * kPage + turn / kStreams * kLine;
  for (int line = 0; line < kLines; ++line) __builtin_prefetch(reinterpret_cast<const void*>(first + line * kPage));
}

// Subtracting zero keeps the sign of -0, which adding it would lose.
OPFUSE_INLINE Vec splat(float value) { return value - Vec{}; }

// Both return b when either is NaN.
OPFUSE_INLINE Vec max(Vec a, Vec b) {
#if defined(OPFUSE_AVX512)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__SSE2__)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

OPFUSE_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

// The build turns contraction off, so this is the only place where a product is not rounded.
OPFUSE_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(OPFUSE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

OPFUSE_INLINE Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

template <int kDistance = kLanes / 2, class Combine>
OPFUSE_INLINE float reduce(Vec v, Combine combine) {
#if defined(__clang__)
  Vec other;
  for (int lane = 0; lane < kLanes; ++lane) other[lane] = v[lane ^ kDistance];
#else
  const Vec other = __builtin_shuffle(v, lane_numbers() ^ kDistance);
#endif
  if constexpr (kDistance == 1) {
    return combine(v, other)[0];
  } else {
    return reduce<kDistance / 2>(combine(v, other), combine);
  }
}

OPFUSE_INLINE float sum_of_lanes(Vec v) { return reduce(v, [](Vec a, Vec b) { return a + b; }); }
OPFUSE_INLINE float max_of_lanes(Vec v) { return reduce(v, [](Vec a, Vec b) { return max(a, b); }); }

// All ones in the first `count` lanes.
OPFUSE_INLINE Ints first_lanes(int64_t count) { return lane_numbers() < static_cast<int32_t>(count); }

OPFUSE_INLINE Bits extend(const void* source) {
#if defined(OPFUSE_AVX512)
  return bit_cast<Bits>(_mm512_cvtepu16_epi32(read<__m256i>(source)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_cvtepu16_epi32(read<__m128i>(source)));
#else
  return __builtin_convertvector(read<Shorts>(source), Bits);
#endif
}

OPFUSE_INLINE Vec load(const float* source) { return read<Vec>(source); }
OPFUSE_INLINE Vec load(const BFloat* source) { return bit_cast<Vec>(extend(source) << 16); }

OPFUSE_INLINE Vec load(const Half* source) {
#if defined(OPFUSE_AVX512)
  return _mm512_cvtph_ps(read<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(source));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(source));
#else
  const Bits half = extend(source);
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = bit_cast<Bits>(__builtin_convertvector(bit_cast<Ints>(magnitude), Vec) * 0x1p-24f);
  const Bits wide = magnitude >= 0x7c00 ? normal | 0x7f800000 : magnitude < 0x400 ? subnormal : normal;
  return bit_cast<Vec>(wide | (half & 0x8000) << 16);
#endif
}

// Rounds to the target's dtype, to nearest even. The pointer only selects the overload.
OPFUSE_INLINE Vec narrow(Vec v, const float*) { return v; }

OPFUSE_INLINE Shorts narrow(Vec v, const BFloat*) {
  const Bits bits = bit_cast<Bits>(v);
  const Bits rounded = v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Shorts);
}

OPFUSE_INLINE Shorts narrow(Vec v, const Half*) {
#if defined(OPFUSE_AVX512)
  return bit_cast<Shorts>(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<Shorts>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<Shorts>(vcvt_f16_f32(v));
#else
  const Bits magnitude = bit_cast<Bits>(v) & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // At 0.5 a float's last place is worth 2^-24, the step between subnormal halves.
  const Bits subnormal = bit_cast<Bits>(bit_cast<Vec>(magnitude) + 0.5f) - 0x3f000000;
  const Bits beyond = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits half = magnitude >= 143u << 23 ? beyond : magnitude < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector(half | (bit_cast<Bits>(v) >> 16 & 0x8000), Shorts);
#endif
}

// Stores the first `count` lanes.
template <class T>
OPFUSE_INLINE void store(T* target, Vec v, int64_t count = kLanes) {
  const auto packed = narrow(v, target);
  __builtin_memcpy(static_cast<void*>(target), &packed, count * sizeof(T));
}

// Loads fewer than kLanes values without reading past them. The other lanes are zero.
template <class T>
OPFUSE_INLINE Vec load_first(const T* source, int64_t count) {
#if defined(OPFUSE_AVX512)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(source, bit_cast<__m256i>(first_lanes(count)));
#endif
  T padded[kLanes] = {};
  __builtin_memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <class T>
OPFUSE_INLINE float load_one(const T* source) {
  if constexpr (sizeof(T) == 4) {
    return read<float>(source);
  } else {
    const Shorts first = {read<uint16_t>(source)};
    return load(reinterpret_cast<const T*>(&first))[0];
  }
}

// A store that bypasses the cache where the processor has one. `target` must be aligned to
// kLanes elements, and finish_streaming() must follow before another thread reads it.
template <class T>
OPFUSE_INLINE void stream(T* target, Vec v) {
#if defined(OPFUSE_AVX512)
  if constexpr (sizeof(T) == 4) {
    _mm512_stream_ps(target, v);
  } else {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(target), bit_cast<__m256i>(narrow(v, target)));
  }
  return;
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    _mm256_stream_ps(target, v);
  } else {
    _mm_stream_si128(reinterpret_cast<__m128i*>(target), bit_cast<__m128i>(narrow(v, target)));
  }
  return;
#elif defined(__SSE2__)
  if constexpr (sizeof(T) == 4) return _mm_stream_ps(target, v);
#endif
  store(target, v);
}

OPFUSE_INLINE void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// target[i] = compute(lanes)[i], where lanes(p) loads the vector of p that starts at i.
// `target` may be one of the arrays that compute reads. `bypass_cache` also prefetches them, from `bytes_ahead` on.
template <class T, class Compute>
OPFUSE_INLINE void transform(T* target, int64_t count, bool bypass_cache, Compute compute, int64_t bytes_ahead = 0) {
  const auto at = [&](int64_t i) { return compute([i](auto* source) { return load(source + i); }); };
  const auto first = [&](int64_t n) {
    store(target, compute([n](auto* source) { return load_first(source, n); }), n);
  };
  if (count < kLanes) return first(count);
  // The last vector overlaps the one before it, so it is read before anything is written.
  const Vec last = at(count - kLanes);
  int64_t i = 0;
  if (bypass_cache) {
    i = -reinterpret_cast<uintptr_t>(target) / sizeof(T) % kLanes;
    if (i) first(i);
    // A load waits for a recent store that has the same place in its page, and allocators often put a target
    // a few lines further into its page than its source. Storing in runs makes it wait once a run, and not once a vector.
    constexpr int kRun = 8;
    for (; i + kRun * kLanes <= count; i += kRun * kLanes) {
      Vec results[kRun];
#pragma GCC unroll 8
      for (int k = 0; k < kRun; ++k) {
        results[k] = compute([=](auto* source) {
          if (k * kLanes * sizeof *source % 64 == 0) prefetch_in_streams(source + i + k * kLanes, bytes_ahead);
          return load(source + i + k * kLanes);
        });
      }
#pragma GCC unroll 8
      for (int k = 0; k < kRun; ++k) stream(target + i + k * kLanes, results[k]);
    }
    for (; i + kLanes <= count; i += kLanes) stream(target + i, at(i));
  } else {
#pragma GCC unroll 4
    for (; i + kLanes <= count; i += kLanes) store(target + i, at(i));
  }
  if (i < count) store(target + count - kLanes, last);
}

template <class T>
OPFUSE_INLINE void widen_row(const T* source, float* target, int64_t count) {
  if (count) transform(target, count, false, [=](auto lanes) { return lanes(source); });
}

}  // namespace
}  // namespace opfuse::simd
