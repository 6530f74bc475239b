// exp(x) = 2^n * 2^f, with n = round(x / ln 2) and |f| <= 1/2.
#pragma once

#include "_kernels/simd/vector.h"

namespace opfuse::simd {
namespace {

constexpr float kLog2e = 1.44269502f;
constexpr float kLog2eRest = 1.92596299e-8f;
// Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
constexpr float kRounder = 0x1.8p23f + 127;

// A minimax fit, exact at 0, with a relative error below 1e-7.
OPFUSE_INLINE Vec exp2_fraction(Vec f) {
  Vec p = fma(splat(0.00132647005f), f, splat(0.00967153441f));
  p = fma(p, f, splat(0.0555073395f));
  p = fma(p, f, splat(0.240222424f));
  p = fma(p, f, splat(0.693147004f));
  return fma(p, f, splat(1.0f));
}

OPFUSE_INLINE Vec power_of_two(Vec rounded) { return bit_cast<Vec>(bit_cast<Bits>(rounded) << 23); }

OPFUSE_INLINE Vec times_power_of_two(Vec x, Vec n) {
#if defined(OPFUSE_REAL_AVX512)
  return _mm512_scalef_ps(x, n);
#else
  // 2^n itself may not be a float, so it is applied in two halves.
  const Vec half = fma(n, splat(0.5f), splat(kRounder));
  const Vec rest = n - (half - kRounder) + kRounder;
  return x * power_of_two(half) * power_of_two(rest);
#endif
}

// 2^(i / 32)
alignas(64) constexpr float kPowers[32] = {
    1.0f, 1.0218972f, 1.04427373f, 1.06714046f, 1.09050775f, 1.1143868f, 1.13878858f, 1.1637249f, 1.18920708f,
    1.21524739f, 1.24185777f, 1.26905096f, 1.29683959f, 1.32523668f, 1.35425556f, 1.38390994f, 1.41421354f,
    1.44518077f, 1.47682619f, 1.50916445f, 1.54221082f, 1.5759809f, 1.61049032f, 1.64575553f, 1.68179286f,
    1.71861935f, 1.75625217f, 1.79470909f, 1.8340081f, 1.87416768f, 1.91520655f, 1.95714414f};

// total + exp(x), for x below 88 or NaN. Terms below 2^-126, and so -inf, add exactly nothing.
OPFUSE_INLINE Vec add_exp(Vec total, Vec x) {
#if defined(OPFUSE_REAL_AVX512)
  // Two registers hold a table, so n moves in steps of 1/32, and a parabola is within 6e-8 of 2^f.
  constexpr float kFineRounder = 0x1.8p18f;
  const __mmask16 counts = _mm512_cmp_ps_mask(x, splat(-87.3f), _CMP_NLT_UQ);
  const Vec rounded = fma(x, splat(kLog2e), splat(kFineRounder)), n = rounded - kFineRounder;
  const Vec f = fma(x, splat(kLog2e), -n);
  const Vec entry = _mm512_permutex2var_ps(load(kPowers), bit_cast<__m512i>(rounded), load(kPowers + kLanes));
  const Vec rest = fma(fma(splat(0.240226537f), f, splat(0.693157315f)), f, splat(1.0f));
  // scalef rounds its exponent down, which leaves out what the entry holds.
  return _mm512_mask3_fmadd_ps(rest, _mm512_maskz_scalef_ps(counts, entry, n), total, counts);
#else
  x = max(splat(-88.0f), x);
  const Vec rounded = fma(x, splat(kLog2e), splat(kRounder));
  const Vec f = fma(x, splat(kLog2e), kRounder - rounded);
  return fma(exp2_fraction(f), power_of_two(rounded), total);
#endif
}

// Kahan's sum: a lane that holds a row's 1 would otherwise swallow a long run of tiny terms.
struct Total {
  Vec sum = {}, excess = {};

  OPFUSE_INLINE void add(Vec term) {
    const Vec corrected = term - excess, next = sum + corrected;
    excess = (next - sum) - corrected;
    sum = next;
  }
};

// For any x. Subnormal results are kept, because label smoothing takes their logarithm.
OPFUSE_INLINE Vec exp(Vec x) {
#if defined(__AVX2__) && !defined(OPFUSE_AVX512)
  // Nearly always, every result is a normal number, and half the steps below can go.
  const Vec size = bit_cast<Vec>(bit_cast<Bits>(x) & 0x7fffffff);
  if (__builtin_expect(!_mm256_movemask_ps(bit_cast<Vec>(size > 87.0f)), 1)) {
    const Vec rounded = fma(x, splat(kLog2e), splat(kRounder));
    return exp2_fraction(fma(x, splat(kLog2eRest), fma(x, splat(kLog2e), kRounder - rounded))) * power_of_two(rounded);
  }
#endif
  x = min(splat(89.0f), max(splat(-105.0f), x));
  const Vec n = fma(x, splat(kLog2e), splat(kRounder)) - kRounder;
#if defined(__AVX2__) || defined(__aarch64__)
  const Vec f = fma(x, splat(kLog2eRest), fma(x, splat(kLog2e), -n));
#else
  // Without a fused multiply-add, ln 2 is split so that its product with n is exact.
  const Vec f = (x - n * 0.693359375f + n * 2.12194440e-4f) * kLog2e;
#endif
  return times_power_of_two(exp2_fraction(f), n);
}

}  // namespace
}  // namespace opfuse::simd
