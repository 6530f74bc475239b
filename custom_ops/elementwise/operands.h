// Brings a block of each input to float32, and stores a block of each output.
#pragma once

#include "elementwise/steps.h"

namespace opfuse::simd {
namespace {

// These two write whole vectors, so they may run over the end.
OPFUSE_INLINE void fill(float* target, float value, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(target + i, splat(value));
}

template <class Lanes>
OPFUSE_INLINE void write_rows(float* target, int64_t rows, int64_t width, Lanes lanes) {
  if (width <= kLanes) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; ++row) store(target + row * width, lanes(row, 0));
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < width; column += kLanes) store(target + row * width + column, lanes(row, column));
  }
}

template <class T>
OPFUSE_INLINE void widen_floats(const void* data, int64_t offset, float* target, int64_t count) {
  const T* source = static_cast<const T*>(data) + offset;
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) store(target + i, load(source + i));
  if (i < count) store(target + i, count == 1 ? splat(load_one(source)) : load_first(source + i, count - i));
}

template <class T, bool kIsTruth = false>
OPFUSE_INLINE void widen_integers(const void* data, int64_t offset, float* __restrict target, int64_t count) {
  const T* source = static_cast<const T*>(data) + offset;
  for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(kIsTruth ? source[i] != 0 : source[i]);
}

void round_to_half(const float* source, float* target, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(target + i, rounded_to<Half>(load(source + i)));
}

// Consecutive elements of the input.
void widen(const Source& source, int64_t offset, float* target, int64_t count) {
  switch (source.dtype) {
    case DType::kFloat32: widen_floats<float>(source.data, offset, target, count); break;
    case DType::kFloat16: widen_floats<Half>(source.data, offset, target, count); break;
    case DType::kBFloat16: widen_floats<BFloat>(source.data, offset, target, count); break;
    case DType::kBool: widen_integers<uint8_t, true>(source.data, offset, target, count); break;
    case DType::kUInt8: widen_integers<uint8_t>(source.data, offset, target, count); break;
    case DType::kInt32: widen_integers<int32_t>(source.data, offset, target, count); break;
    case DType::kInt64: widen_integers<int64_t>(source.data, offset, target, count); break;
  }
  if (source.is_rounded) round_to_half(target, target, count);
}

// Where an element of the output lies in the input, and in the two innermost runs.
struct Place {
  int64_t offset, column, row;
};

OPFUSE_INLINE Place locate(const Source& source, int64_t index) {
  Place place{};
  bool repeats = source.repeats_first;
  for (int64_t axis = 0, stride = 1; axis < source.rank; ++axis, repeats = !repeats) {
    const int64_t run = source.runs[axis];
    int64_t position = index;
    if (index < run) index = 0; else position = index % run, index /= run;
    if (axis == 0) place.column = position;
    if (axis == 1) place.row = position;
    if (!repeats) place.offset += position * stride, stride *= run;
  }
  return place;
}

// Writes out what the input is for `count` elements of the output, as many rows at a time as it can.
void gather(const Source& source, int64_t begin, int64_t count, float* target, float* spare) {
  const int64_t width = source.runs[0];
  for (int64_t done = 0; done < count;) {
    const Place place = locate(source, begin + done);
    const int64_t left = count - done, length = smaller(width - place.column, left);
    const bool has_rows = length == width && source.rank > 1;
    const int64_t rows = has_rows ? smaller(source.runs[1] - place.row, left / width) : 1;
    float* row = target + done;
    if (source.repeats_first) {
      widen(source, place.offset, spare, rows);
      write_rows(row, rows, length, [spare](int64_t i, int64_t) { return splat(spare[i]); });
    } else if (rows == 1) {
      widen(source, place.offset, row, length);
    } else {
      widen(source, place.offset, spare, length);
      write_rows(row, rows, length, [spare](int64_t, int64_t column) { return load(spare + column); });
    }
    done += rows * length;
  }
}

// `held` says what the buffer holds from an earlier block: a place in the input's period, or the complement of an offset.
constexpr int64_t kNothingHeld = INT64_MIN;

OPFUSE_INLINE Span fetch(const Source& source, int64_t begin, int64_t count, float* buffer, float* spare, int64_t& held) {
  const Place place = locate(source, begin);
  const bool is_one_run = place.column + count <= source.runs[0];
  if (is_one_run && source.repeats_first) {
    if (held != ~place.offset) {
      widen(source, place.offset, spare, 1);
      fill(buffer, spare[0], kStrip);
      held = ~place.offset;
    }
    return {buffer, 0};
  }
  if (is_one_run && source.dtype == DType::kFloat32 && !source.is_rounded && count % kStrip == 0) {
    return {static_cast<const float*>(source.data) + place.offset, kStrip};
  }
  const int64_t phase = begin < source.period ? begin : begin % source.period;
  if (held != phase) {
    is_one_run ? widen(source, place.offset, buffer, count) : gather(source, begin, count, buffer, spare);
    // Whatever else lay in the last strip might be subnormal, or a huge angle, and slow to work on.
    if (count % kStrip) fill(buffer + count, buffer[0], kStrip);
    held = phase;
  }
  return {buffer, kStrip};
}

template <class T>
OPFUSE_INLINE void narrow_floats(const float* source, void* data, int64_t begin, int64_t count, bool bypass_cache) {
  T* target = static_cast<T*>(data) + begin;
  int64_t i = 0;
  if (bypass_cache) {
    for (; i + kLanes <= count; i += kLanes) stream(target + i, load(source + i));
  } else {
    for (; i + kLanes <= count; i += kLanes) store(target + i, load(source + i));
  }
  if (i < count) store(target + i, load(source + i), count - i);
}

void put(const Target& target, Span value, int64_t begin, int64_t count, float* spare, bool bypass_cache) {
  const float* source = value.data;
  if (!value.stride) fill(spare, source[0], count), source = spare;
  if (target.is_rounded) round_to_half(source, spare, count), source = spare;
  switch (target.dtype) {
    case DType::kFloat32: return narrow_floats<float>(source, target.data, begin, count, bypass_cache);
    case DType::kFloat16: return narrow_floats<Half>(source, target.data, begin, count, bypass_cache);
    case DType::kBFloat16: return narrow_floats<BFloat>(source, target.data, begin, count, bypass_cache);
    default:
      uint8_t* truths = static_cast<uint8_t*>(target.data) + begin;
      for (int64_t i = 0; i < count; ++i) truths[i] = source[i] != 0;
  }
}

}  // namespace
}  // namespace opfuse::simd
