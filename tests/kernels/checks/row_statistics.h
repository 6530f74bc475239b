#include "checking.h"
#include "row_statistics/loops.h"

constexpr Cap kCaps[] = {{1, 0}, {-0.5f, 0}, {1.5f, 8}};

double exactly_capped(double raw, Cap cap) {
  return cap.softcap ? cap.softcap * std::tanh(raw * cap.scale / cap.softcap) : raw * cap.scale;
}

// Class weights for `count` logits that start at column 3.
std::vector<float> some_weights(int64_t count) {
  std::vector<float> weights = Buffer(DType::kFloat32, 3 + count).wide;
  for (float& weight : weights) weight = std::abs(weight);
  return weights;
}

// Whether these are the statistics of `count` logits that lie `stride` apart, and start at column 3.
bool are_all_statistics(const AllStatistics& row, const Buffer& raw, int64_t first, int64_t count, int64_t stride,
                        const ScanOptions& options) {
  std::vector<double> z(count);
  for (int64_t i = 0; i < count; ++i) z[i] = exactly_capped(raw[first + i * stride], options.cap);
  const int64_t argmax = std::max_element(z.begin(), z.end()) - z.begin();
  AllSums<double> sums = {};
  for (int64_t i = 0; i < count; ++i) {
    const double s = z[i] - z[argmax], weight = options.class_weight ? options.class_weight[3 + i] : 1;
    sums = {sums.exp + std::exp(s), sums.weighted + std::exp(s) * s, sums.logits + weight * s, sums.weights + weight};
  }
  const auto is_near = [](double got, double want) { return std::abs(got - want) <= 1e-5 * (1 + std::abs(want)); };
  return row.argmax == 3 + argmax && !row.holds_nan && is_near(row.max, z[argmax]) && is_near(row.sums.exp, sums.exp) &&
         is_near(row.sums.weighted, sums.weighted) && is_near(row.sums.logits, sums.logits) &&
         is_near(row.sums.weights, sums.weights);
}

void check_all_of_a_row(DType dtype, int64_t count, Cap cap) {
  Buffer raw(dtype, count);
  const std::vector<float> weights = some_weights(count);
  const ScanOptions options{cap, true, count % 2 ? weights.data() : nullptr};
  const AllStatistics row = all_statistics_loops(dtype).scan_row(raw.data(), 3, count, options);
  expect(are_all_statistics(row, raw, 0, count, 1, options), "scan_row of all statistics", dtype, count);
  expect(all_statistics_loops().cap_one(raw[row.argmax - 3], cap) == row.max, "cap_one", dtype, count);
}

void check_all_of_two_tiles(int64_t classes, int64_t tokens, Cap cap) {
  const Buffer raw(DType::kFloat32, 2 * classes * kTileTokens);
  const std::vector<float> weights = some_weights(2 * classes);
  const ScanOptions options{cap, true, weights.data()};
  std::vector<float> z = raw.wide;
  std::vector<AllStatistics> parts(2 * tokens);
  for (int64_t i : {0, 1}) {
    all_statistics_loops().scan_tile({&z[i * classes * kTileTokens], classes, tokens}, 3 + i * classes, options, &parts[i * tokens]);
  }
  for (int64_t t = 0; t < tokens; ++t) {
    const AllStatistics row = all_statistics_loops().merge(&parts[t], 2, tokens);
    expect(are_all_statistics(row, raw, t, 2 * classes, kTileTokens, options), "scan_tile", DType::kFloat32, tokens);
    expect(z[(row.argmax - 3) * kTileTokens + t] == row.max, "the tile after scan_tile", DType::kFloat32, tokens);
  }
}

void check_differentiate(int64_t tokens, Cap cap) {
  const int64_t classes = 9;
  const Buffer raw(DType::kFloat32, classes * kTileTokens);
  const std::vector<float> weights = some_weights(classes);
  TileCoefficients of = {};
  for (int64_t t = 0; t < tokens; ++t) {
    of.shift[t] = 9, of.of_power[t] = 2, of.of_weighted[t] = -0.5f, of.of_sum[t] = 0.25f;
    of.of_predicted[t] = -1, of.of_largest[t] = 3, of.target[t] = t % 10 - 1, of.argmax[t] = t % 4;
  }
  std::vector<float> out = raw.wide;
  all_statistics_loops().cap_tile({out.data(), classes, tokens}, cap);
  all_statistics_loops().differentiate({out.data(), classes, tokens}, 3, {cap, true, weights.data()}, of);
  for (int64_t c = 0; c < classes; ++c) {
    for (int64_t t = 0; t < tokens; ++t) {
      const double z = exactly_capped(raw[c * kTileTokens + t], cap), s = z - 9;
      const double of_z = std::exp(s) * (2 - 0.5 * s) + 0.25 * weights[3 + c] - (c == of.target[t]) + 3 * (c == of.argmax[t]);
      const double want = of_z * cap.scale * (cap.softcap ? 1 - std::pow(z / cap.softcap, 2) : 1);
      expect(std::abs(out[c * kTileTokens + t] - want) < 1e-5 * (1 + std::abs(want)), "differentiate", DType::kFloat32, tokens);
    }
  }
}

void check_row_statistics() {
  for (Cap cap : kCaps) {
    for (DType dtype : kFloatTypes) {
      for (int64_t count : {1, 3, 4, 7, 8, 15, 16, 17, 33, 131, 2048, 2049}) check_all_of_a_row(dtype, count, cap);
    }
    for (int64_t tokens : {1, 4, 5, 17, 64}) check_all_of_two_tiles(13, tokens, cap), check_differentiate(tokens, cap);
    for (int64_t tokens : {1, 5}) check_all_of_two_tiles(kTileClasses, tokens, cap);
  }
}
