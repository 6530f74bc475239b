#include "checking.h"
#include "rotary_position_embedding/loops.h"

void check_rotation(DType dtype, int64_t width, bool interleaved, bool shares_row, bool in_place) {
  const int64_t rows = 3, step = shares_row ? 0 : width, half = width / 2;
  Buffer x(dtype, rows * width), y = x, cos(dtype, width + (rows - 1) * step), sin(dtype, width + (rows - 1) * step);
  const RotaryLoops& loops = loops_for<RotaryLoops>(dtype);
  (interleaved ? loops.neighbours : loops.halves)(
      {in_place ? y.data() : x.data(), y.data(), cos.data(), sin.data(), rows, width, step});
  for (int64_t i = 0; i < rows * width; ++i) {
    const int64_t column = i % width, entry = i / width * step + column, distance = interleaved ? 1 : half;
    const bool is_first = interleaved ? column % 2 == 0 : column < half;
    const double turned = is_first ? -x[i + distance] : x[i - distance];
    const float exact = float(x[i] * cos[entry]) + float(turned * sin[entry]);
    expect(y[i] == rounded(exact, dtype), "a rotation", dtype, width);
  }
}

void check_rotary_position_embedding() {
  for (DType dtype : kFloatTypes) {
    for (int64_t width : {2, 6, 8, 16, 22, 32, 34, 64, 80}) {
      for (int flags = 0; flags < 8; ++flags) check_rotation(dtype, width, flags & 1, flags & 2, flags & 4);
    }
  }
}
