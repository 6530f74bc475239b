#include "row_statistics/loops.h"

#include "row_statistics/sums.h"

namespace opfuse::simd {
namespace {

// A block of a row comes from memory once, and its later passes find it in L1.
constexpr int64_t kBlock = 2048;

// The bytes that the next block will read.
struct Upcoming {
  const void* data;
  int64_t bytes_per_vector;
};

// Turns `raw` into `z`, which has room for whole vectors and may be the same. Its statistics take `so_far`
// for their maximum if that is larger, and then have no argmax.
AllStatistics scan_block(const float* raw, float* z, int64_t first, int64_t count, const ScanOptions& options,
                         float so_far, Upcoming upcoming) {
  const Capper capped(options.cap);
  const int64_t whole = count / kLanes, rest = count % kLanes;
  Vec best[2] = {splat(so_far), splat(so_far)};
  Ints is_nan = {};
  const auto keep = [&](int64_t i, Vec logits) __attribute__((always_inline)) {
    store(z + i * kLanes, logits);
    const Vec larger = max(logits, best[0]);
    best[0] = best[1], best[1] = larger;
    is_nan |= logits != logits;
  };
  for (int64_t i = 0; i < whole; ++i) keep(i, capped(load(raw + i * kLanes)));
  if (rest) keep(whole, first_lanes(rest) ? capped(load_first(raw + whole * kLanes, rest)) : splat(-kInfinity));
  const float highest = max_of_lanes(max(best[0], best[1])), shift = shift_for(highest);

  int64_t argmax = 0;
  if (highest > so_far) {
    while (!any(load(z + argmax) == highest)) argmax += kLanes;
    while (z[argmax] != highest) ++argmax;
  }

  const Weights weights(options.class_weight, first);
  AllSums<Vec> sums = sum_up(whole, options.entropy_skips_masked, [&](int64_t i) {
    prefetch(upcoming.data, i * upcoming.bytes_per_vector);
    return Terms{load(z + i * kLanes) - shift, load(weights.at(i * kLanes))};
  });
  AllSums<Vec> last = {};
  if (rest) {
    const Terms terms{load(z + whole * kLanes) - shift, load_first(weights.at(whole * kLanes), rest)};
    last = sum_up(1, options.entropy_skips_masked, [&](int64_t) { return terms; });
  }
  const auto total = [rest](Vec most, Vec tail) { return sum_of_lanes(most + (first_lanes(rest) ? tail : Vec{})); };
  return {first + argmax, highest, any(is_nan), z[0] != z[0],
          {total(sums.exp, last.exp), total(sums.weighted, last.weighted), total(sums.logits, last.logits),
           total(sums.weights, last.weights)}};
}

template <class T>
AllStatistics scan_row(const void* data, int64_t first, int64_t count, const ScanOptions& options) {
  alignas(64) float z[kBlock];
  const auto block_at = [&](int64_t begin, float so_far) {
    const T* raw = static_cast<const T*>(data) + begin;
    const int64_t size = smaller(kBlock, count - begin);
    if constexpr (sizeof(T) == 2) widen_row(raw, z, size);
    return scan_block(sizeof(T) == 2 ? z : reinterpret_cast<const float*>(raw), z, first + begin, size, options, so_far,
                      {raw + size, kLanes * sizeof(T)});
  };
  Row row(block_at(0, -kInfinity));
  for (int64_t begin = kBlock; begin < count; begin += kBlock) row.add(block_at(begin, row.max()));
  return row.statistics();
}

// So few tokens would leave most lanes idle, so each is scanned as a row.
void scan_columns(const Tile& tile, int64_t first, const ScanOptions& options, AllStatistics* rows) {
  alignas(64) float z[kTileClasses];
  for (int64_t token = 0; token < tile.tokens; ++token) {
    for (int64_t c = 0; c < tile.classes; ++c) z[c] = tile.logits[c * kTileTokens + token];
    rows[token] = scan_block(z, z, first, tile.classes, options, -kInfinity, {z, 0});
    for (int64_t c = 0; c < tile.classes; ++c) tile.logits[c * kTileTokens + token] = z[c];
  }
}

float cap_one(float raw, Cap cap) { return Capper(cap)(splat(raw))[0]; }

void cap_tile(const Tile& tile, Cap cap) {
  if (cap.scale == 1 && !cap.softcap) return;
  const Capper capped(cap);
  const auto [logits, classes, tokens] = tile;
  for (float* row = logits; row < logits + classes * kTileTokens; row += kTileTokens) {
    for (int64_t token = 0; token < tokens; token += kLanes) store(row + token, capped(load(row + token)));
  }
}

void scan_tile(const Tile& tile, int64_t first, const ScanOptions& options, AllStatistics* rows) {
  if (tile.tokens < kMinLanes) return scan_columns(tile, first, options, rows);
  cap_tile(tile, options.cap);
  const Weights weights(options.class_weight, first);
  for (int64_t token = 0; token < tile.tokens; token += kLanes) {
    const auto at = [z = tile.logits + token](int64_t c) { return load(z + c * kTileTokens); };
    Vec highest = splat(-kInfinity);
    Ints argmax = {}, column = {}, is_nan = {};
    for (int64_t c = 0; c < tile.classes; ++c, column += 1) {
      const Vec logits = at(c);
      argmax = logits > highest ? column : argmax;
      highest = max(logits, highest);
      is_nan |= logits != logits;
    }
    const Vec shift = max(highest, splat(shift_for(-kInfinity))), leading = at(0);
    const AllSums<Vec> sums = sum_up(tile.classes, options.entropy_skips_masked,
                                     [&](int64_t c) { return Terms{at(c) - shift, splat(*weights.at(c))}; });
    for (int64_t i = 0; i < smaller(kLanes, tile.tokens - token); ++i) {
      rows[token + i] = {first + argmax[i], highest[i], is_nan[i] != 0, leading[i] != leading[i],
                         {sums.exp[i], sums.weighted[i], sums.logits[i], sums.weights[i]}};
    }
  }
}

AllStatistics merge(const AllStatistics* parts, int64_t count, int64_t stride) {
  Row row(*parts);
  for (int64_t i = 1; i < count; ++i) row.add(parts[i * stride]);
  return row.statistics();
}

void differentiate(const Tile& tile, int64_t first, const ScanOptions& options, const TileCoefficients& tokens) {
  const auto [scale, softcap] = options.cap;
  const float inverse = softcap ? 1 / softcap : 0;
  const Weights weights(options.class_weight, first);
  for (int64_t token = 0; token < tile.tokens; token += kLanes) {
    const auto of = [token](const float* all) { return load(all + token); };
    const Vec shift = of(tokens.shift), of_power = of(tokens.of_power), of_weighted = of(tokens.of_weighted),
              of_sum = of(tokens.of_sum), of_predicted = of(tokens.of_predicted), of_largest = of(tokens.of_largest),
              target = of(tokens.target), argmax = of(tokens.argmax);
    const Ints is_idle = magnitude(of_power) + magnitude(of_weighted) + magnitude(of_sum) + magnitude(of_predicted) +
                             magnitude(of_largest) == 0;
    Vec column = {};
    float* entry = tile.logits + token;
    for (int64_t c = 0, classes = tile.classes; c < classes; ++c, column += 1, entry += kTileTokens) {
      // The limit keeps -inf from meeting its exponential, which is 0.
      const Vec z = load(entry), shifted = max(splat(-200.0f), z - shift);
      Vec result = fma(exp(shifted), fma(of_weighted, shifted, of_power), of_sum * *weights.at(c));
      result += (column == target ? of_predicted : Vec{}) + (column == argmax ? of_largest : Vec{});
      if (softcap) result *= ((softcap - z) * inverse) * ((softcap + z) * inverse);
      result *= scale;
      // Subnormal numbers would slow the products that follow.
      store(entry, is_idle | (magnitude(result) < __FLT_MIN__) ? Vec{} : result);
    }
  }
}

template <class T>
constexpr AllStatisticsLoops kLoops = {scan_row<T>, scan_tile, merge, cap_one, cap_tile, differentiate};

}  // namespace

OPFUSE_DEFINE_LOOPS(AllStatisticsLoops, kLoops)

}  // namespace opfuse::simd
