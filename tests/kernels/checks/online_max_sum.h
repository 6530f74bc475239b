#include "checking.h"
#include "online_max_sum/loops.h"

void check_row(DType dtype, int64_t count) {
  Buffer logits(dtype, count);
  const ExactStatistics exact(logits, 0, count);
  const RowStatistics row = loops_for<OnlineMaxSumLoops>(dtype).scan_row(logits.data(), count);
  expect(row.max == exact.max && std::abs(row.sums.exp / exact.sum - 1) < 1e-6, "scan_row", dtype, count);
}

void check_confident_row() {
  std::vector<float> logits(4099, kUnlikely);
  logits[0] = 0;
  const RowStatistics row = loops_for<OnlineMaxSumLoops>(DType::kFloat32).scan_row(logits.data(), logits.size());
  expect(is_confident_sum(row.sums.exp, logits.size()), "a confident row", DType::kFloat32, 0);
}

void check_online_max_sum() {
  check_confident_row();
  for (DType dtype : kFloatTypes) {
    for (int64_t count = 1; count < 70; ++count) check_row(dtype, count);
    for (int64_t count : {1023, 1024, 1025, 5003}) check_row(dtype, count);
  }
}
