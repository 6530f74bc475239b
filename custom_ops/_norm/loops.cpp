#include "_norm/loops.h"

#include "_kernels/simd/vector.h"

namespace opfuse::simd {
namespace {

// Partial sums are carried over to a double this often, so that the error does not grow with a row's length.
constexpr int64_t kBlock = 64 * kLanes;
// Short rows wait for their square roots, unless several are under way at once.
constexpr int64_t kElementsAtOnce = 1024;

template <class T>
double sum_of_squares(const T* x, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count;) {
    const int64_t end = smaller(i + kBlock, count);
    Vec sums[4] = {};
    const auto add = [&](int which, Vec v) { sums[which] = fma(v, v, sums[which]); };
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      for (int which = 0; which < 4; ++which) add(which, load(x + i + which * kLanes));
    }
    for (; i + kLanes <= end; i += kLanes) add(0, load(x + i));
    if (i < end) add(1, load_first(x + i, end - i));
    total += sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    i = end;
  }
  return total;
}

template <class T, class Gamma>
void scale_row(const T* x, float rstd, const Gamma* gamma, T* y, int64_t count) {
  transform(y, count, false, [=](auto lanes) { return lanes(x) * rstd * lanes(gamma); });
}

template <class T>
void normalise(const NormJob& job, int64_t first_row, int64_t end_row) {
  const int64_t length = job.length, rows_at_once = kElementsAtOnce / length + 1;
  const double share = 1.0 / length;
  const T* x = static_cast<const T*>(job.addend ? job.sum : job.x);
  for (int64_t first = first_row; first < end_row; first += rows_at_once) {
    const int64_t end = smaller(first + rows_at_once, end_row), offset = first * length;
    if (job.addend) {
      const T *a = static_cast<const T*>(job.x) + offset, *b = static_cast<const T*>(job.addend) + offset;
      transform(static_cast<T*>(job.sum) + offset, (end - first) * length, false,
                [=](auto lanes) { return lanes(a) + lanes(b); });
    }
    for (int64_t row = first; row < end; ++row) {
      job.rstd[row] = 1 / __builtin_sqrtf(sum_of_squares(x + row * length, length) * share + job.epsilon);
    }
    for (int64_t row = first; row < end; ++row) {
      T* y = static_cast<T*>(job.y) + row * length;
      if (job.widened) {
        scale_row(x + row * length, job.rstd[row], static_cast<const float*>(job.gamma), y, length);
      } else {
        scale_row(x + row * length, job.rstd[row], static_cast<const T*>(job.gamma), y, length);
      }
    }
  }
}

template <class T>
constexpr NormLoops kLoops = {normalise<T>};

}  // namespace

OPFUSE_DEFINE_LOOPS(NormLoops, kLoops)

}  // namespace opfuse::simd
