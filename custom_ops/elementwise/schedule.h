// A program as the loops run it. It is made once, when the model loads, and holds for any shapes.
#pragma once

#include <utility>

#include "elementwise/loops.h"
#include "elementwise/program.h"

namespace opfuse::elementwise {

struct Schedule {
  struct Output {
    int value;
    DType dtype;
    Set sources;
  };

  std::vector<Strip> literals;
  std::vector<Instruction> instructions;
  size_t input_count = 0, output_count = 0, buffer_count = 0;
  DType inputs[kMaxInputs] = {};
  Output outputs[kMaxOutputs] = {};

  explicit Schedule(const Program& program) {
    const std::vector<Value>& values = program.values;
    const int count = static_cast<int>(values.size());
    // Each value's last reader. Outputs are stored after every step.
    std::vector<int> last_use(count, -1), output_of(count, -1), numbers(count), buffers(count, -1), free_buffers;
    std::vector<Set> needed_by(count);
    for (int i = 0; i < static_cast<int>(program.outputs.size()); ++i) {
      const auto [value, dtype] = program.outputs[i];
      needed_by[value] |= Set{1} << i;
      last_use[value] = count;
      if (dtype == DType::kFloat32) output_of[value] = i;
    }
    for (int i = count - 1; i >= 0; --i) {
      if (!needed_by[i]) continue;
      for (int operand : values[i].operands) {
        needed_by[operand] |= needed_by[i];
        last_use[operand] = std::max(last_use[operand], i);
      }
    }

    int next = 0;
    for (const Port& port : program.inputs) inputs[input_count++] = port.dtype, numbers[port.value] = next++;
    for (int i = 0; i < count; ++i) {
      if (values[i].role != Value::kLiteral) continue;
      std::fill_n(literals.emplace_back().values, kStrip, values[i].literal);
      numbers[i] = next++;
    }
    for (int i = 0; i < count; ++i) {
      if (values[i].role != Value::kStep || !needed_by[i]) continue;
      if (free_buffers.empty()) free_buffers.push_back(buffer_count++);
      buffers[i] = free_buffers.back(), numbers[i] = next++;
      free_buffers.pop_back();
      const std::vector<int>& operands = values[i].operands;
      const auto operand = [&](size_t k) { return numbers[operands[k < operands.size() ? k : 0]]; };
      Instruction& step = instructions.emplace_back(Instruction{
          values[i].function, numbers[i], {operand(0), operand(1), operand(2)}, buffers[i], output_of[i], needed_by[i]});
      // The loop of Pow would give the same bits, but its cost would mislead the pacing.
      if (step.function == Function::kPow && values[operands[1]].literal == 2) {
        step.function = Function::kMul, step.operands[1] = step.operands[0];
      }
      // Not before now: a result would overwrite the one strip of an operand that is the same throughout the block.
      for (int each : operands) {
        if (last_use[each] == i && buffers[each] >= 0) free_buffers.push_back(std::exchange(buffers[each], -1));
      }
    }
    for (const auto [value, dtype] : program.outputs) outputs[output_count++] = {numbers[value], dtype, values[value].sources};
  }
};

}  // namespace opfuse::elementwise
