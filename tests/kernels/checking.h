// Shared by the files in checks/, which hold each folder's loops against scalar double arithmetic. They do without
// ONNX Runtime, so that they can run under sanitizers and emulators. Buffers are exactly as long as they need to be.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "_kernels/dispatch.h"

using namespace opfuse;
using namespace opfuse::simd;

std::mt19937 generator(0);

// In place of dispatch.cpp, so that one build is checked with them and without.
bool opfuse::simd::uses_bfloat16_dots() { return std::getenv("BFLOAT16_DOTS"); }

void expect(bool condition, const char* what, DType dtype, int64_t detail) {
  if (condition) return;
  std::printf("%s is wrong for dtype %d at %lld\n", what, int(dtype), static_cast<long long>(detail));
  std::exit(1);
}

// A 16-bit float's value, from the definition of its format.
double decode(uint16_t bits, DType dtype) {
  const int fraction_bits = dtype == DType::kFloat16 ? 10 : 7, bias = dtype == DType::kFloat16 ? 15 : 127;
  const int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
  const double magnitude = exponent == 2 * bias + 1
                               ? (fraction ? NAN : INFINITY)
                               : std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                            std::max(exponent, 1) - bias - fraction_bits);
  return bits >> 15 ? -magnitude : magnitude;
}

double rounded(double value, DType dtype) {
  if (dtype == DType::kFloat32 || !std::isfinite(value) || value == 0) return float(value);
  const bool half = dtype == DType::kFloat16;
  const int step = std::max(std::ilogb(value), half ? -14 : -126) - (half ? 10 : 7);
  const double result = std::ldexp(std::nearbyint(std::ldexp(value, -step)), step);
  return std::abs(result) >= std::ldexp(1, half ? 16 : 128) ? value * INFINITY : result;
}

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

struct Buffer {
  DType dtype;
  std::vector<float> wide;
  std::vector<uint16_t> narrow;

  Buffer(DType type, int64_t count) : dtype(type) {
    std::normal_distribution<float> normal(0, 3);
    if (type == DType::kFloat32) {
      wide.resize(count);
      for (float& value : wide) value = normal(generator);
      return;
    }
    narrow.resize(count);
    for (uint16_t& bits : narrow) {
      do bits = generator(); while (!(std::abs(decode(bits, type)) > 0.01 && std::abs(decode(bits, type)) < 9));
    }
  }
  void* data() { return dtype == DType::kFloat32 ? static_cast<void*>(wide.data()) : narrow.data(); }
  void set_bfloat16(int64_t i, float value) { std::memcpy(&narrow[i], reinterpret_cast<char*>(&value) + 2, 2); }
  double operator[](int64_t i) const { return dtype == DType::kFloat32 ? wide[i] : decode(narrow[i], dtype); }
};

struct ExactStatistics {
  double max = -INFINITY, sum = 0;

  // Of `count` logits that lie `stride` apart.
  ExactStatistics(const Buffer& logits, int64_t first, int64_t count, int64_t stride = 1) {
    for (int64_t i = 0; i < count; ++i) max = std::max(max, logits[first + i * stride]);
    for (int64_t i = 0; i < count; ++i) sum += std::exp(logits[first + i * stride] - max);
  }
};

// A confident row has one logit of 0. Each other is this, whose term is too small to change a float32 1.
constexpr float kUnlikely = -16.6667f;

bool is_confident_sum(float sum, int64_t count) { return std::abs(sum - 1 - (count - 1) * std::exp(kUnlikely)) < 1.2e-6; }
