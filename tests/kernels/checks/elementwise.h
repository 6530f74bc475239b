#include "checking.h"
#include "elementwise/loops.h"

namespace ew = opfuse::elementwise;

// One step, which reads `sources` and stores into `target`, in two tasks.
void run_step(ew::Function function, const std::vector<ew::Source>& sources, ew::Target target, int64_t size,
              bool bypass_cache = false) {
  const int count = sources.size();
  const ew::Instruction step{function, count, {0, 1 % count, 2 % count}, 0, 0, 1};
  ew::Job job{};
  job.instructions = &step, job.instruction_count = job.target_count = job.outputs = 1;
  job.size = size, job.block = 2 * ew::kStrip, job.bypass_cache = bypass_cache;
  for (ew::Source source : sources) source.value = job.source_count, job.sources[job.source_count++] = source;
  target.value = count, job.targets[0] = target;
  std::vector<float> buffers((count + 2) * (job.block + ew::kBufferSlack));
  const int64_t cut = size / 2 / job.block * job.block;
  loops_for<ElementwiseLoops>(DType::kFloat32).evaluate(job, cut, size, buffers.data());
  loops_for<ElementwiseLoops>(DType::kFloat32).evaluate(job, 0, cut, buffers.data());
}

ew::Source whole(const void* data, DType dtype, int64_t size) { return {data, dtype, false, 0, false, 1, size, {size}}; }

// For an output of [3, rows, width], an operand of [3, 1, width] or of [1, rows, 1].
void check_broadcast(DType dtype, int64_t rows, int64_t width, bool repeats_first) {
  const int64_t size = 3 * rows * width;
  Buffer x(dtype, size), other(dtype, repeats_first ? rows : 3 * width), y(dtype, size);
  const ew::Source spread{other.data(), dtype, false, 0, repeats_first, 3, repeats_first ? rows * width : size, {width, rows, 3}};
  run_step(ew::Function::kSub, {whole(x.data(), dtype, size), spread}, {y.data(), dtype, false, 0, 0}, size);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t entry = repeats_first ? i / width % rows : i / width / rows * width + i % width;
    expect(y[i] == rounded(float(x[i] - other[entry]), dtype), "a broadcast", dtype, size);
  }
}

void check_integers_and_streaming() {
  constexpr int kSize = 139;
  std::vector<int64_t> longs(kSize);
  std::vector<uint8_t> bytes(kSize), truths(kSize);
  for (int i = 0; i < kSize; ++i) longs[i] = 300 - 3 * i, bytes[i] = i;
  const std::vector<ew::Source> sources{whole(longs.data(), DType::kInt64, kSize), whole(bytes.data(), DType::kUInt8, kSize)};
  alignas(64) float sums[kSize];
  run_step(ew::Function::kAdd, sources, {sums, DType::kFloat32, false, 0, 0}, kSize, true);
  run_step(ew::Function::kLess, sources, {truths.data(), DType::kBool, false, 0, 0}, kSize);
  for (int i = 0; i < kSize; ++i) expect(sums[i] == 300 - 2 * i && truths[i] == (i > 75), "integers", DType::kInt64, i);
}

void check_function(ew::Function function, double (*exact)(double, double), double ulps = 4, float second = 1.5f) {
  std::vector<float> x{0.0f, -0.0f, INFINITY, -INFINITY, NAN, 0.5f, 1.5f, -2.5f, 1.0f, -1.0f};
  for (double a = 0x1p-149; a < 0x1p128; a *= a > 0.1 && a < 120 ? 1.01 : 1.7) x.push_back(a), x.push_back(-a);
  const int64_t size = x.size();
  std::vector<float> y(size);
  const ew::Source scalar{&second, DType::kFloat32, false, 0, true, 1, 1, {size}};
  run_step(function, {whole(x.data(), DType::kFloat32, size), scalar}, {y.data(), DType::kFloat32, false, 0, 0}, size);
  for (int64_t i = 0; i < size; ++i) {
    const double want = exact(x[i], second);
    const double last_place = std::ldexp(1, std::ilogb(std::max(0x1p-126, std::min(0x1p127, std::abs(want)))) - 23);
    expect(same(y[i], float(want)) || std::abs(y[i] - want) <= ulps * last_place, ew::kFunctions[int(function)].name,
           DType::kFloat32, i);
  }
}

void check_functions() {
  using F = ew::Function;
#define EXACT(formula) []([[maybe_unused]] double x, [[maybe_unused]] double y) -> double { return formula; }
  check_function(F::kExp, EXACT(std::exp(x)));
  check_function(F::kLog, EXACT(std::log(x)));
  check_function(F::kSin, EXACT(std::sin(x)));
  check_function(F::kCos, EXACT(std::cos(x)));
  for (float y : {1.5f, -7.0f, 3.0f, 0.0f, INFINITY}) check_function(F::kPow, EXACT(std::pow(x, y)), 4, y);
  check_function(F::kElu, EXACT(x < 0 ? y * std::expm1(x) : x));
  check_function(F::kSoftplus, EXACT(x > 50 ? x : std::log1p(std::exp(x))));
  check_function(F::kMish, EXACT(x * std::tanh(std::log1p(std::exp(x)))));
  check_function(F::kGelu, EXACT(x / 2 * std::erfc(-x * M_SQRT1_2)));
  check_function(F::kGeluTanh, EXACT(x / (1 + std::exp(-M_2_SQRTPI * M_SQRT2 * (x + 0.044715 * x * x * x)))));
  check_function(F::kSqrt, EXACT(std::sqrt(x)), 0);
  check_function(F::kRound, EXACT(std::rint(x)), 0);
  check_function(F::kFloor, EXACT(std::floor(x)), 0);
  check_function(F::kCeil, EXACT(std::ceil(x)), 0);
  check_function(F::kMax, EXACT(x < y ? y : x), 0);
  check_function(F::kToFloat16, EXACT(rounded(x, DType::kFloat16)), 0);
  check_function(F::kToBFloat16, EXACT(rounded(x, DType::kBFloat16)), 0);
#undef EXACT
}

void check_elementwise() {
  check_functions();
  check_integers_and_streaming();
  for (DType dtype : kFloatTypes) {
    for (int64_t rows : {2, 5, 40}) {
      for (int64_t width : {2, 3, 8, 17, 64, 150}) check_broadcast(dtype, rows, width, false), check_broadcast(dtype, rows, width, true);
    }
  }
}
