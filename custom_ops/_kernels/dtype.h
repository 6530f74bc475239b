#pragma once

#include <cstdint>

namespace opfuse {

// Numbered as in ONNX's TensorProto.DataType.
enum class DType : int { kFloat32 = 1, kUInt8 = 2, kInt32 = 6, kInt64 = 7, kBool = 9, kFloat16 = 10, kBFloat16 = 16 };

constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr DType kLabelTypes[] = {DType::kInt64, DType::kInt32};

constexpr int64_t byte_size(DType type) {
  if (type == DType::kUInt8 || type == DType::kBool) return 1;
  return type == DType::kInt64 ? 8 : type == DType::kFloat32 || type == DType::kInt32 ? 4 : 2;
}

}  // namespace opfuse
