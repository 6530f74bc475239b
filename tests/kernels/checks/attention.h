#include "attention/tasks.h"
#include "checking.h"

struct OneThread {
  template <class Body>
  void parallel_for(int64_t count, int64_t, const Body& body) const {
    if (count) body(0, count);
  }
};

// Two heads share the keys. With `masked`, there is a cap, a bias, a causal mask, and a mask that hides the first keys.
// With `infinite`, the second key and the last value start with an infinity.
void check_attention_of(DType dtype, int64_t queries, int64_t keys, int64_t size, int64_t value_size, bool masked,
                        bool infinite = false) {
  Buffer q(dtype, 2 * queries * size), k(dtype, keys * size), v(dtype, keys * value_size), bias(dtype, queries * keys);
  Buffer y(dtype, 2 * queries * value_size);
  if (infinite) k.set_bfloat16(size, INFINITY), v.set_bfloat16((keys - 1) * value_size, INFINITY);
  std::vector<char> seen(keys);
  for (int64_t j = 0; j < keys; ++j) seen[j] = j >= keys / 2;
  const auto matrices = [&](Buffer& buffer, int64_t head_stride, int64_t row_stride) {
    const int64_t bytes = byte_size(dtype);
    return Matrices{static_cast<char*>(buffer.data()), dtype, 0, head_stride * bytes, row_stride * bytes, bytes};
  };
  AttentionJob job{};
  job.query = matrices(q, size, 2 * size), job.key = matrices(k, 0, size), job.value = matrices(v, 0, value_size);
  job.output = matrices(y, queries * value_size, value_size);
  job.batch = 1, job.heads = job.heads_per_key = 2, job.queries = queries, job.keys = keys;
  job.head_size = size, job.value_size = value_size, job.scale = 0.03125f, job.mask_value = -INFINITY;
  if (masked) {
    job.terms[kBias].values = matrices(bias, 0, keys);
    job.terms[kMask].values = {seen.data(), DType::kBool, 0, 0, 0, 1};
    job.softcap = 4, job.causal = job.nan_to_zero = true, job.causal_offset = keys - queries;
  }
  attention::Tasks(job, OneThread()).run();

  const double tolerance = dtype == DType::kFloat32 ? 1e-5 : dtype == DType::kFloat16 ? 5e-3 : 4e-2;
  for (int64_t row = 0; row < 2 * queries; ++row) {
    const int64_t head = row / queries, i = row % queries;
    std::vector<double> weighted(value_size);
    double sum = 0;
    for (int64_t j = masked ? keys / 2 : 0; j < (masked ? i + 1 + keys - queries : keys); ++j) {
      double score = 0;
      for (int64_t d = 0; d < size; ++d) score += q[(2 * i + head) * size + d] * k[j * size + d] * job.scale;
      const double weight = std::exp(masked ? 4 * std::tanh(score / 4) + bias[i * keys + j] : score);
      for (int64_t d = 0; d < value_size; ++d) weighted[d] += weight * v[j * value_size + d];
      sum += weight;
    }
    for (int64_t d = 0; d < value_size; ++d) {
      const double got = y[row * value_size + d], want = sum ? weighted[d] / sum : 0;
      expect(std::abs(got - want) < tolerance || same(got, want), "attention", dtype, queries);
    }
  }
}

void check_attention() {
  for (int64_t keys : {16, 67}) check_attention_of(DType::kBFloat16, 9, keys, 5, 3, /*masked=*/false, /*infinite=*/true);
  for (bool masked : {false, true}) {
    for (DType dtype : kFloatTypes) {
      check_attention_of(dtype, 2, 150, 5, 3, masked);
      check_attention_of(dtype, 21, 7, 17, 9, masked);
    }
    check_attention_of(DType::kFloat32, 1, 200, 32, 80, masked);
    for (DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      check_attention_of(dtype, 110, 141, 4, 6, masked);
      check_attention_of(dtype, 64, 80, 16, 16, masked);  // read in place
    }
    check_attention_of(DType::kBFloat16, 40, 64, 3, 1, masked);
  }
}
