// Each product is rounded before the sum, so float32 results equal those of Mul, Mul and Add bit for bit.
#include "rotary_position_embedding/loops.h"

#include "_kernels/simd/vector.h"

namespace opfuse::simd {
namespace {

struct Pairs {
  Vec first, second;
};

template <class T>
void rotate_halves(const T* x, const T* cos, const T* sin, T* y, int64_t width) {
  const int64_t half = width / 2;
  const auto rotated = [=](auto lanes) {
    const Vec a = lanes(x), b = lanes(x + half);
    return Pairs{a * lanes(cos) - b * lanes(sin), b * lanes(cos + half) + a * lanes(sin + half)};
  };
  const auto at = [&](int64_t i) { return rotated([i](const T* source) { return load(source + i); }); };
  const auto write = [=](int64_t i, Pairs pairs, int64_t count) {
    store(y + i, pairs.first, count);
    store(y + half + i, pairs.second, count);
  };
  if (half < kLanes) return write(0, rotated([half](const T* source) { return load_first(source, half); }), half);
  // The last vectors may overlap those before them, so they are read before anything is written.
  const Pairs last = at(half - kLanes);
  for (int64_t i = 0; i < half - kLanes; i += kLanes) write(i, at(i), kLanes);
  write(half - kLanes, last, kLanes);
}

// Each pair of lanes (a, b) becomes (-b, a).
OPFUSE_INLINE Vec turned(Vec v) {
  using Words = uint64_t __attribute__((vector_size(sizeof(Vec))));
  const Words pairs = bit_cast<Words>(v);
  return bit_cast<Vec>((pairs << 32 | pairs >> 32) ^ 0x80000000);
}

template <class T>
void rotate_neighbours(const T* x, const T* cos, const T* sin, T* y, int64_t width) {
  transform(y, width, false, [=](auto lanes) {
    const Vec v = lanes(x);
    return v * lanes(cos) + turned(v) * lanes(sin);
  });
}

template <class T, auto rotate>
void each_row(const RotaryJob& job) {
  const T *x = static_cast<const T*>(job.x), *cos = static_cast<const T*>(job.cos), *sin = static_cast<const T*>(job.sin);
  T* y = static_cast<T*>(job.y);
  const int64_t rows = job.rows, width = job.width, step = job.table_step;
  for (int64_t row = 0; row < rows; ++row) {
    rotate(x + row * width, cos + row * step, sin + row * step, y + row * width, width);
  }
}

template <class T>
constexpr RotaryLoops kLoops = {each_row<T, rotate_halves<T>>, each_row<T, rotate_neighbours<T>>};

}  // namespace

OPFUSE_DEFINE_LOOPS(RotaryLoops, kLoops)

}  // namespace opfuse::simd
