// Moves blocks between the operands and float32 working memory.
#pragma once

#include "_kernels/simd/pairs.h"
#include "_kernels/simd/transpose.h"
#include "attention/loops.h"

namespace opfuse::simd {
namespace {

OPFUSE_INLINE int64_t whole_vectors(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

// One matrix of a stack, from some row and column on.
OPFUSE_INLINE Matrices corner(Matrices of, int64_t batch, int64_t head, int64_t row, int64_t column = 0) {
  of.data += batch * of.batch_stride + head * of.head_stride + row * of.row_stride + column * of.column_stride;
  return of;
}

template <class T>
void read_floats(const Matrices& from, int64_t rows, int64_t columns, float* to, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, to += stride) {
    const T* source = reinterpret_cast<const T*>(from.data + row * from.row_stride);
    int64_t i = 0;
    if (from.column_stride == 0) {
      const Vec all = splat(load_one(source));
      for (; i < columns; i += kLanes) store(to + i, first_lanes(smaller(columns - i, kLanes)) ? all : Vec{});
    }
    for (; i + kLanes <= columns; i += kLanes) store(to + i, load(source + i));
    if (i < columns) store(to + i, load_first(source + i, columns - i));
  }
}

void read_mask(const Matrices& from, int64_t rows, int64_t columns, float* to, int64_t stride) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const auto as_bias = [](Bytes seen) { return __builtin_convertvector(seen, Ints) != 0 ? Vec{} : splat(-kInfinity); };
  for (int64_t row = 0; row < rows; ++row, to += stride) {
    const char* source = from.data + row * from.row_stride;
    int64_t i = 0;
    for (; from.column_stride && i + kLanes <= columns; i += kLanes) store(to + i, as_bias(read<Bytes>(source + i)));
    for (; i < whole_vectors(columns); ++i) to[i] = i >= columns || source[i * from.column_stride] ? 0 : -kInfinity;
  }
}

// Each row is filled up to whole vectors with zeros.
void read_rows(const Matrices& from, int64_t rows, int64_t columns, float* to, int64_t stride) {
  if (columns == 0) return;
  if (from.dtype == DType::kFloat32) return read_floats<float>(from, rows, columns, to, stride);
  if (from.dtype == DType::kFloat16) return read_floats<Half>(from, rows, columns, to, stride);
  if (from.dtype == DType::kBFloat16) return read_floats<BFloat>(from, rows, columns, to, stride);
  read_mask(from, rows, columns, to, stride);
}

// The same, and rows of zeros follow up to a whole number of vectors.
void read_block(const Matrices& from, int64_t rows, int64_t columns, float* to, int64_t stride) {
  read_rows(from, rows, columns, to, stride);
  for (int64_t row = rows; row < whole_vectors(rows); ++row) {
    for (int64_t i = 0; i < columns; i += kLanes) store(to + row * stride + i, Vec{});
  }
}

struct FloatRows {
  const float* data;
  int64_t stride;
};

// A block that is padded as by read_block. It is copied only if it must be.
FloatRows as_floats(const Matrices& from, int64_t rows, int64_t columns, float* buffer) {
  if (from.dtype == DType::kFloat32 && rows % kLanes == 0 && columns % kLanes == 0) {
    return {reinterpret_cast<const float*>(from.data), from.row_stride / 4};
  }
  read_block(from, rows, columns, buffer, padded_row(columns));
  return {buffer, padded_row(columns)};
}

// The same for bfloat16, with neighbours in a row as pairs.
template <class Lane>
FloatRows as_pairs(const Matrices& from, int64_t rows, int64_t columns, float* buffer) {
  if (rows % kLanes == 0 && columns % 2 == 0) return {reinterpret_cast<const float*>(from.data), from.row_stride / 4};
  const int64_t stride = padded_row(columns);
  for (int64_t row = 0; row < rows && columns; ++row) {
    Lane::copy_row(reinterpret_cast<const BFloat*>(from.data + row * from.row_stride), buffer + row * stride, columns);
  }
  __builtin_memset(buffer + rows * stride, 0, (whole_vectors(rows) - rows) * stride * sizeof(float));
  return {buffer, stride};
}

// Row i of a padded block of bfloat16 values becomes the pairs of its rows 2i and 2i + 1.
OPFUSE_INLINE void pair_rows(float* block, int64_t stride, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += 2) {
    const float* first = block + row * stride;
    for (int64_t i = 0; i < columns; i += kLanes) store(block + row / 2 * stride + i, pair_up(load(first + i), load(first + stride + i)));
  }
}

template <class T>
void write_floats(const float* from, float factor, int64_t count, void* to) {
  transform(static_cast<T*>(to), count, false, [=](auto lanes) { return lanes(from) * factor; });
}

void write_row(const float* from, float factor, int64_t count, const Matrices& to) {
  if (to.dtype == DType::kFloat32) return write_floats<float>(from, factor, count, to.data);
  if (to.dtype == DType::kFloat16) return write_floats<Half>(from, factor, count, to.data);
  write_floats<BFloat>(from, factor, count, to.data);
}

// to[j][i] = from[i][j]. Both sides are padded to whole vectors.
void transpose_block(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                     int64_t to_stride) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) square[k] = load(from + (i + k) * from_stride + j);
      transpose(square);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) store(to + (j + k) * to_stride + i, square[k]);
    }
  }
}

}  // namespace
}  // namespace opfuse::simd
