#include "_kernels/matrix/loops.h"
#include "checking.h"

// With `infinite`, the second token and the second class start with an infinity, which must not reach the first.
void check_head(DType dtype, int64_t tokens, int64_t depth, int64_t classes, bool biased, bool infinite = false) {
  Buffer input(dtype, tokens * depth), weight(dtype, classes * depth), bias(dtype, classes);
  if (infinite) input.set_bfloat16(depth, INFINITY), weight.set_bfloat16(depth, -INFINITY);
  std::vector<float> packed(packed_size(tokens, depth)), logits(kTileClasses * kTileTokens);
  const Tile tile{logits.data(), classes, tokens};
  loops_for<MatrixLoops>(dtype).pack(input.data(), tokens, depth, packed.data());
  loops_for<MatrixLoops>(dtype).project(tile, packed.data(), depth, weight.data(), biased ? bias.data() : nullptr);
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t c = 0; c < classes; ++c) {
      double exact = biased ? bias[c] : 0, size = std::abs(exact);
      for (int64_t k = 0; k < depth; ++k) {
        const double term = input[t * depth + k] * weight[c * depth + k];
        exact += term;
        size += std::abs(term);
      }
      const float got = logits[c * kTileTokens + t];
      expect(std::isfinite(exact) ? std::abs(got - exact) <= 1e-6 * size : same(got, exact), "project", dtype, tokens);
    }
  }
}

// The logit of kMinLanes equal tokens and one class, in bfloat16.
float logit_of(std::vector<float> token, std::vector<float> row) {
  const int64_t depth = row.size();
  Buffer input(DType::kBFloat16, kMinLanes * depth), weight(DType::kBFloat16, depth);
  for (int64_t i = 0; i < kMinLanes * depth; ++i) input.set_bfloat16(i, token[i % depth]);
  for (int64_t k = 0; k < depth; ++k) weight.set_bfloat16(k, row[k]);
  std::vector<float> packed(packed_size(kMinLanes, depth)), logits(kTileClasses * kTileTokens);
  const MatrixLoops& loops = loops_for<MatrixLoops>(DType::kBFloat16);
  loops.pack(input.data(), kMinLanes, depth, packed.data());
  loops.project({logits.data(), 1, kMinLanes}, packed.data(), depth, weight.data(), nullptr);
  return logits[0];
}

void check_pairs() {
  for (int64_t depth : {1, 21, 22, 1538, 1539}) check_head(DType::kBFloat16, 7, depth, 13, false, /*infinite=*/true);
  // Only the dot products take a subnormal as zero, so this also shows that they ran.
  expect(logit_of({0x1p-130f}, {0x1p100f}) == (uses_bfloat16_dots() ? 0 : 0x1p-30f), "a subnormal", DType::kBFloat16, 0);
  // As floats, these pairs are a subnormal and a signalling NaN.
  expect(logit_of({3, 0}, {5, 0}) == 15, "a pair", DType::kBFloat16, 0);
  expect(logit_of({3, INFINITY}, {5, INFINITY}) == INFINITY, "a pair", DType::kBFloat16, 1);
}

// The gradient's products: a tile of rows by the columns of a matrix.
void check_columns(DType dtype, int64_t lanes, int64_t depth) {
  const int64_t rows = 7, stride = lanes + 3;
  Buffer left(DType::kFloat32, rows * depth), right(dtype, (depth - 1) * stride + lanes);
  std::vector<float> packed(packed_size(lanes, depth)), out(kTileClasses * kTileTokens);
  const Tile tile{out.data(), rows, std::max(lanes, kMinLanes)};
  loops_for<MatrixLoops>(dtype).pack_columns(right.data(), stride, lanes, depth, packed.data());
  loops_for<MatrixLoops>(DType::kFloat32).project(tile, packed.data(), depth, left.data(), nullptr);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t lane = 0, i = r * kTileTokens; lane < lanes; ++lane, ++i) {
      double exact = 0;
      for (int64_t k = 0; k < depth; ++k) exact += left[r * depth + k] * right[k * stride + lane];
      expect(std::abs(out[i] - exact) < 1e-5 * depth, "pack_columns", dtype, lanes);
    }
  }
}

void check_accumulate(int64_t rows, int64_t depth) {
  const int64_t stride = kTileTokens + 3;
  Buffer left(DType::kFloat32, rows * depth), right(DType::kFloat32, depth * kTileTokens);
  const Buffer before(DType::kFloat32, (rows - 1) * stride + kTileTokens);
  std::vector<float> packed(packed_size(kTileTokens, depth)), sums = before.wide;
  const MatrixLoops& loops = loops_for<MatrixLoops>(DType::kFloat32);
  loops.pack_columns(right.data(), kTileTokens, kTileTokens, depth, packed.data());
  loops.accumulate({sums.data(), rows, kTileTokens}, stride, packed.data(), depth, left.data());
  for (int64_t i = 0; i < int64_t(sums.size()); ++i) {
    double exact = before[i];
    for (int64_t k = 0; k < depth && i % stride < kTileTokens; ++k) exact += left[i / stride * depth + k] * right[k * kTileTokens + i % stride];
    expect(std::abs(sums[i] - exact) < 1e-5 * depth, "accumulate", DType::kFloat32, rows);
  }
}

void check_matrix() {
  check_pairs();
  for (int64_t depth : {1, 20, 131, 771}) check_accumulate(7, depth);
  for (DType dtype : kFloatTypes) {
    for (int64_t tokens : {1, 2, 3, 4, 5, 9, 17, 33, 50}) {
      for (int64_t depth : {0, 1, 21, 512, 1031}) check_head(dtype, tokens, depth, 13, tokens % 2);
    }
    for (int64_t lanes : {1, 4, 8, 19, 33, 64}) check_columns(dtype, lanes, 21);
    check_head(dtype, kTileTokens, 5, kTileClasses, true);
  }
}
