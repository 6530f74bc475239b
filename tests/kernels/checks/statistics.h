#include "_statistics/loops.h"
#include "checking.h"

Buffer random_tile(int64_t classes, float spread) {
  Buffer logits(DType::kFloat32, classes * kTileTokens);
  for (float& logit : logits.wide) logit *= spread;
  return logits;
}

// Each token's statistics over `count` tiles, which follow one another in `logits`.
std::vector<RowStatistics> folded(float* logits, int64_t count, int64_t classes, int64_t tokens) {
  TileStatistics running;
  statistics_loops().start(running);
  for (int64_t i = 0; i < count; ++i) statistics_loops().fold({logits + i * classes * kTileTokens, classes, tokens}, running);
  std::vector<RowStatistics> rows(tokens);
  statistics_loops().finish(running, tokens, rows.data());
  return rows;
}

// Two tiles give the same whether they are folded in turn, or apart and then merged.
void check_two_tiles(int64_t classes, int64_t tokens, float spread) {
  Buffer logits = random_tile(2 * classes, spread);
  float *first = logits.wide.data(), *second = first + classes * kTileTokens;
  const auto in_turn = folded(first, 2, classes, tokens);
  auto parts = folded(first, 1, classes, tokens);
  for (const RowStatistics& row : folded(second, 1, classes, tokens)) parts.push_back(row);
  for (int64_t t = 0; t < tokens; ++t) {
    const ExactStatistics exact(logits, t, 2 * classes, kTileTokens);
    const auto is_exact = [&](RowStatistics row) { return row.max == exact.max && std::abs(row.sums.exp / exact.sum - 1) < 1e-6; };
    expect(is_exact(in_turn[t]), "fold", DType::kFloat32, tokens);
    expect(is_exact(statistics_loops().merge(&parts[t], 2, tokens)), "merge", DType::kFloat32, tokens);
  }
}

void check_confident_tile() {
  std::vector<float> logits(kTileClasses * kTileTokens, kUnlikely);
  logits[0] = 0;
  const RowStatistics row = folded(logits.data(), 1, kTileClasses, 1)[0];
  expect(is_confident_sum(row.sums.exp, kTileClasses), "a confident tile", DType::kFloat32, 0);
}

void check_exponentiate(int64_t tokens) {
  const int64_t classes = 21;
  const Buffer logits = random_tile(classes, 14);
  std::vector<float> out = logits.wide;
  const std::vector<float> maxima(kTileTokens, 60), factors(kTileTokens, -0.5f);
  statistics_loops().exponentiate({out.data(), classes, tokens}, maxima.data(), factors.data());
  for (int64_t c = 0; c < classes; ++c) {
    for (int64_t i = c * kTileTokens; i < c * kTileTokens + tokens; ++i) {
      const double power = -0.5 * std::exp(double{logits.wide[i] - 60});
      expect(logits[i] > 140 || std::abs(out[i] - power) <= 1e-6 * -power + 2e-38, "exponentiate", DType::kFloat32, tokens);
    }
  }
}

void check_statistics() {
  check_confident_tile();
  for (int64_t tokens : {1, 2, 3, 4, 5, 8, 9, 17, 19, 33, 64}) {
    for (float spread : {0.0f, 1.0f, 14.0f, 100.0f}) check_two_tiles(13, tokens, spread);
    check_exponentiate(tokens);
  }
  check_two_tiles(kTileClasses, kTileTokens, 7);
}
