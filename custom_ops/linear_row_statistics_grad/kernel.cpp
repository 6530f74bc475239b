// An LM head's gradients from those of all its row statistics. The logits are worked out again, tile by tile.
#include <cstring>

#include "_statistics/head_gradient.h"
#include "row_statistics/tiles.h"

namespace opfuse {
namespace {

std::vector<Coefficients> read_rows(const Context& context, int64_t count, Vocabulary vocabulary) {
  size_t index = 2;
  const auto next = [&](const char* name) {
    const Tensor operand = context.input(index++);
    require(operand.present && operand.shape == Shape{count}, name, " has shape ", operand.shape, ", but input has ", count, " rows");
    return operand;
  };
  const Tensor target = next("target"), max = next("logits_max"), argmax = next("argmax"), total = next("of_total"),
               weighted = next("of_weighted"), sum = next("of_sum"), predicted = next("of_predicted"), largest = next("of_largest");
  std::vector<Coefficients> rows(count);
  for (int64_t i = 0; i < count; ++i) {
    rows[i] = {max.floats()[i], total.floats()[i], weighted.floats()[i], sum.floats()[i], predicted.floats()[i], largest.floats()[i],
               vocabulary.column_in_shard(label_at(target, i)), vocabulary.column_in_shard(label_at(argmax, i))};
  }
  return rows;
}

bool is_idle(const Coefficients& row) {
  return row.of_total == 0 && row.of_weighted == 0 && row.of_sum == 0 && row.of_predicted == 0 && row.of_largest == 0;
}

// The input with zeros in the rows that have no gradient, so that a NaN there cannot reach the weight's.
Tensor without_idle_rows(Tensor input, const std::vector<Coefficients>& rows, std::vector<char>& storage) {
  if (input.size() == 0 || std::none_of(rows.begin(), rows.end(), is_idle)) return input;
  const int64_t depth = input.shape[1], bytes = depth * byte_size(input.dtype);
  storage.resize(rows.size() * bytes);
  for (size_t row = 0; row < rows.size(); ++row) {
    if (!is_idle(rows[row])) std::memcpy(&storage[row * bytes], input.at(row * depth), bytes);
  }
  input.data = storage.data();
  return input;
}

void compute(Vocabulary vocabulary, simd::ScanOptions options, const Context& context) {
  const Tensor input = context.input(0), weight = context.input(1);
  const Head head(context, input, weight, context.input(10));
  options = with_class_weight(options, context.input(11), head.classes);
  const std::vector<Coefficients> rows = read_rows(context, head.tokens, vocabulary);
  std::vector<char> copy;
  write_gradients(context, without_idle_rows(input, rows, copy), weight, [&](int64_t token, int64_t column, float* storage) {
    const simd::Tile tile = head.project(token, column, storage);
    simd::all_statistics_loops().cap_tile(tile, options.cap);
    differentiate(tile, column, options, &rows[token]);
    return tile;
  });
}

Kernel make_kernel(const Attributes& attributes) {
  const Vocabulary vocabulary = Vocabulary::shard("LinearRowStatisticsGrad", attributes);
  const simd::ScanOptions options = read_options("LinearRowStatisticsGrad", attributes);
  return [=](const Context& context) { compute(vocabulary, options, context); };
}

const bool defined = [] {
  const Operand row{DType::kFloat32};
  for (DType t : kFloatTypes) {
    for (DType label : kLabelTypes) {
      define({"LinearRowStatisticsGrad",
              {{t}, {t}, {label}, row, {DType::kInt64}, row, row, row, row, row, {t, true}, {DType::kFloat32, true}},
              {{t, true}, {t, true}, {t, true}}, make_kernel});
    }
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
