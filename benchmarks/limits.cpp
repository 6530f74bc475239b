// What the hardware can do at best: a copy, a plain read, and fused multiply-adds that wait for nothing.
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Vec = float __attribute__((vector_size(kBytes), aligned(1)));
constexpr int kChains = 12;

extern "C" void copy(char* target, const char* source, int64_t bytes, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int part = 0; part < threads; ++part) {
    const int64_t begin = bytes * part / threads;
    std::memcpy(target + begin, source + begin, bytes * (part + 1) / threads - begin);
  }
}

extern "C" int64_t scan(const char* source, int64_t bytes, int threads) {
  constexpr int64_t kStreams = 4;  // one core reads several streams faster than one
  const int64_t part = bytes / kStreams / 64 * 64;
  int64_t all = 0;
#pragma omp parallel for num_threads(threads) reduction(| : all)
  for (int64_t offset = 0; offset < part; offset += 64) {
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      const char* line = source + stream * part + offset;
      __builtin_prefetch(line + 512);
      all |= *reinterpret_cast<const int64_t*>(line);  // one word brings in its whole cache line
    }
  }
  return all;
}

extern "C" float multiply_add(int64_t operations, int threads, float factor) {
  float all = 0;
#pragma omp parallel num_threads(threads) reduction(+ : all)
  {
    Vec chains[kChains];
    for (int i = 0; i < kChains; ++i) chains[i] = Vec{} + factor * i;
    for (int64_t left = operations / (2 * kChains * (kBytes / 4) * threads); left > 0; --left) {
#pragma GCC unroll 12
      for (Vec& chain : chains) chain = chain * factor + factor;
    }
    for (const Vec& chain : chains) all += chain[0] + chain[kBytes / 4 - 1];
  }
  return all;
}
