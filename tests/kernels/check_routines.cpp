// Checks the vectorised routines against scalar double arithmetic, without ONNX Runtime, so that it
// can run under sanitizers and emulators. Buffers are exactly as long as they need to be.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "simd/routines.h"

using namespace opfuse;

namespace {

std::mt19937 generator(0);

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
  double operator[](int64_t i) const { return dtype == DType::kFloat32 ? wide[i] : decode(narrow[i], dtype); }
};

void check_every_16_bit_value(DType dtype) {
  Buffer x(dtype, 1 << 16), y(dtype, 1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) x.narrow[bits] = bits;
  for (float factor : {1.0f, 1.5f, 0.3f, 1e-3f, 777.0f}) {
    simd::routines_for(dtype).scale({x.data(), y.data(), &factor, nullptr, true, 1, 1 << 16, false}, 0, 1 << 16);
    for (int i = 0; i < 1 << 16; ++i) expect(same(y[i], rounded(float(x[i] * factor), dtype)), "rounding", dtype, i);
  }
}

void check_scale(DType dtype, int64_t period, int64_t run, bool bypass_cache, bool in_place) {
  const int64_t count = 3 * period * run, cut = count / 2;
  Buffer x(dtype, count), y = x, scale(dtype, period), bias(dtype, period);
  const simd::ScaleJob job{in_place ? y.data() : x.data(), y.data(), scale.data(), bias.data(),
                           false, period, run, bypass_cache};
  simd::routines_for(dtype).scale(job, cut, count);
  simd::routines_for(dtype).scale(job, 0, cut);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t entry = i / run % period;
    expect(y[i] == rounded(float(float(x[i] * scale[entry]) + bias[entry]), dtype), "scale", dtype, count);
  }
}

void check_softmax(DType dtype, int64_t count) {
  Buffer logits(dtype, count);
  double max = -INFINITY, sum = 0;
  for (int64_t i = 0; i < count; ++i) max = std::max(max, logits[i]);
  for (int64_t i = 0; i < count; ++i) sum += std::exp(logits[i] - max);
  const simd::MaxSum row = simd::routines_for(dtype).max_sum(logits.data(), count);
  expect(row.max == max && std::abs(row.sum / sum - 1) < 1e-6, "max_sum", dtype, count);
  for (bool bypass_cache : {false, true}) {
    std::vector<float> out(count);
    simd::routines_for(dtype).softmax(logits.data(), out.data(), count, row, bypass_cache);
    for (int64_t i = 0; i < count; ++i) {
      expect(std::abs(out[i] * sum / std::exp(logits[i] - max) - 1) < 4e-6, "softmax", dtype, count);
    }
  }
}

// Each of the other terms is too small to change a float32 1.
void check_confident_row() {
  const float low = -16.6667f;
  const auto is_exact = [low](float sum, int64_t count) { return std::abs(sum - 1 - (count - 1) * std::exp(low)) < 1.2e-6; };
  std::vector<float> row(simd::kTileClasses * simd::kTileTokens, low), maxima(simd::kTileTokens, -INFINITY), sums(simd::kTileTokens);
  row[0] = 0;
  expect(is_exact(simd::best().float32.max_sum(row.data(), 4099).sum, 4099), "a confident row", DType::kFloat32, 0);
  simd::best().fold({row.data(), simd::kTileClasses, 1}, maxima.data(), sums.data());
  expect(is_exact(sums[0], simd::kTileClasses), "a confident tile", DType::kFloat32, 0);
}

void check_head(DType dtype, int64_t tokens, int64_t depth, int64_t classes, bool biased) {
  Buffer input(dtype, tokens * depth), weight(dtype, classes * depth), bias(dtype, classes);
  std::vector<float> packed(simd::packed_size(tokens, depth)), logits(simd::kTileClasses * simd::kTileTokens);
  std::vector<float> maxima(simd::kTileTokens, -INFINITY), sums(simd::kTileTokens);
  const simd::Tile tile{logits.data(), classes, tokens};
  simd::routines_for(dtype).pack(input.data(), tokens, depth, packed.data());
  simd::routines_for(dtype).project(tile, packed.data(), depth, weight.data(), biased ? bias.data() : nullptr);
  for (int twice = 0; twice < 2; ++twice) simd::best().fold(tile, maxima.data(), sums.data());
  for (int64_t t = 0; t < tokens; ++t) {
    double max = -INFINITY, sum = 0;
    for (int64_t c = 0; c < classes; ++c) {
      double exact = biased ? bias[c] : 0, size = std::abs(exact);
      for (int64_t k = 0; k < depth; ++k) {
        const double term = input[t * depth + k] * weight[c * depth + k];
        exact += term;
        size += std::abs(term);
      }
      expect(std::abs(logits[c * simd::kTileTokens + t] - exact) <= 1e-6 * size, "project", dtype, tokens);
      max = std::max<double>(max, logits[c * simd::kTileTokens + t]);
    }
    for (int64_t c = 0; c < classes; ++c) sum += 2 * std::exp(logits[c * simd::kTileTokens + t] - max);
    expect(maxima[t] == max && std::abs(sums[t] / sum - 1) < 1e-6, "fold", dtype, tokens);
  }
}

// The gradient's products: a tile of rows by the columns of a matrix, and the softmax of a tile.
void check_columns(DType dtype, int64_t lanes, int64_t depth) {
  const int64_t rows = 7, stride = lanes + 3;
  Buffer left(DType::kFloat32, rows * depth), right(dtype, (depth - 1) * stride + lanes);
  std::vector<float> packed(simd::packed_size(lanes, depth)), out(simd::kTileClasses * simd::kTileTokens);
  const simd::Tile tile{out.data(), rows, std::max(lanes, simd::kMinLanes)};
  simd::routines_for(dtype).pack_columns(right.data(), stride, lanes, depth, packed.data());
  simd::best().float32.project(tile, packed.data(), depth, left.data(), nullptr);
  const std::vector<float> logits = out, maxima(simd::kTileTokens, 60), factors(simd::kTileTokens, -0.5f);
  simd::best().exponentiate(tile, maxima.data(), factors.data());
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t lane = 0, i = r * simd::kTileTokens; lane < lanes; ++lane, ++i) {
      double exact = 0;
      for (int64_t k = 0; k < depth; ++k) exact += left[r * depth + k] * right[k * stride + lane];
      expect(std::abs(logits[i] - exact) < 1e-5 * depth, "pack_columns", dtype, lanes);
      const double power = -0.5 * std::exp(double{logits[i] - 60});
      expect(logits[i] > 140 || std::abs(out[i] - power) <= 1e-6 * -power + 2e-38, "exponentiate", dtype, lanes);
    }
  }
}

}  // namespace

int main() {
  check_every_16_bit_value(DType::kFloat16);
  check_every_16_bit_value(DType::kBFloat16);
  check_confident_row();
  for (DType dtype : kFloatTypes) {
    for (int64_t period : {1, 2, 7, 8, 9, 31}) {
      for (int64_t run : {1, 3, 8, 13, 37}) {
        for (int mode = 0; mode < 3; ++mode) check_scale(dtype, period, run, mode == 1, mode == 2);
      }
    }
    for (int64_t count = 1; count < 70; ++count) check_softmax(dtype, count);
    for (int64_t count : {1023, 1024, 1025, 5003}) check_softmax(dtype, count);
    for (int64_t tokens : {1, 2, 3, 4, 5, 9, 17, 33}) {
      for (int64_t depth : {0, 1, 21, 512, 1031}) check_head(dtype, tokens, depth, 13, tokens % 2);
    }
    for (int64_t lanes : {1, 4, 8, 19, 33, 64}) check_columns(dtype, lanes, 21);
    check_head(dtype, simd::kTileTokens, 5, simd::kTileClasses, true);
  }
  std::printf("%s\n", simd::best().name);
}
