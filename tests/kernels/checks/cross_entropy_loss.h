#include "checking.h"
#include "cross_entropy_loss/loops.h"

void check_softmax(DType dtype, int64_t count) {
  Buffer logits(dtype, count);
  const ExactStatistics row(logits, 0, count);
  for (bool bypass_cache : {false, true}) {
    std::vector<float> out(count);
    loops_for<CrossEntropyLossLoops>(dtype).softmax(logits.data(), out.data(), count, row.max, row.sum, bypass_cache, 0);
    for (int64_t i = 0; i < count; ++i) {
      expect(std::abs(out[i] * row.sum / std::exp(logits[i] - row.max) - 1) < 4e-6, "softmax", dtype, count);
    }
  }
}

void check_cross_entropy_loss() {
  for (DType dtype : kFloatTypes) {
    for (int64_t count = 1; count < 70; ++count) check_softmax(dtype, count);
    for (int64_t count : {1023, 1024, 1025, 5003}) check_softmax(dtype, count);
  }
}
