#include "_statistics/loops.h"

#include "_statistics/sums.h"

namespace opfuse::simd {
namespace {

RowStatistics merge(const RowStatistics* parts, int64_t count, int64_t stride) {
  if (count == 1) return *parts;
  float highest = -kInfinity;
  for (int64_t i = 0; i < count; ++i) {
    const float part = parts[i * stride].max;
    if (part > highest || __builtin_isnan(part)) highest = part;
  }
  Sums<double> sums = {};
  for (int64_t i = 0; i < count; ++i) {
    const RowStatistics& part = parts[i * stride];
    sums = add_part(sums, sums_as<double>(part.sums), double{part.max} - shift_for(highest));
  }
  return {highest, sums_as<float>(sums)};
}

void start(TileStatistics& running) {
  for (float& highest : running.max) highest = -kInfinity;
  running.sums = {};
}

void fold(const Tile& tile, TileStatistics& running) {
  for (int64_t token = 0; token < tile.tokens; token += kLanes) {
    const auto at = [&](int64_t c) { return load(tile.logits + c * kTileTokens + token); };
    // Four chains, so that no step waits for the one before it.
    const auto over_classes = [&](int64_t c, int64_t end, auto& chains, auto combine) {
      for (; c + 4 <= end; c += 4) {
        for (int i = 0; i < 4; ++i) chains[i] = combine(chains[i], at(c + i));
      }
      for (; c < end; ++c) chains[0] = combine(chains[0], at(c));
    };
    const Vec before = load(running.max + token);
    Vec best[4] = {before, before, before, before};
    over_classes(0, tile.classes, best, [](Vec so_far, Vec logit) { return max(logit, so_far); });
    const Vec highest = max(max(best[0], best[1]), max(best[2], best[3]));
    const Vec shift = max(highest, splat(shift_for(-kInfinity)));
    Totals totals;
    for (int64_t c = 0; c < tile.classes; c += 32) {
      Sums<Vec> parts[4] = {};
      over_classes(c, smaller(c + 32, tile.classes), parts,
                   [shift](const Sums<Vec>& part, Vec logit) { return add_logits(part, logit - shift); });
      totals.add((parts[0] + parts[1]) + (parts[2] + parts[3]));
    }
    const Sums<Vec> earlier = map_sums<Vec>([token](const float* sums) { return load(sums + token); }, running.sums);
    const Sums<Vec> merged = add_part(totals.sums(), earlier, before - shift);
    store(running.max + token, highest);
    for_each_sum([token](float* sums, Vec sum) { store(sums + token, sum); }, running.sums, merged);
  }
}

void finish(const TileStatistics& running, int64_t tokens, RowStatistics* rows) {
  for (int64_t token = 0; token < tokens; ++token) {
    const Sums<float> sums = map_sums<float>([token](const float* all) { return all[token]; }, running.sums);
    const bool held_nan = __builtin_isnan(sums.exp) && running.max[token] != kInfinity;
    rows[token] = {held_nan ? __builtin_nanf("") : running.max[token], sums};
  }
}

void exponentiate(const Tile& tile, const float* maxima, const float* factors) {
  for (int64_t c = 0; c < tile.classes; ++c) {
    for (int64_t token = 0; token < tile.tokens; token += kLanes) {
      float* logits = tile.logits + c * kTileTokens + token;
      const Vec result = exp(load(logits) - load(maxima + token)) * load(factors + token);
      store(logits, bit_cast<Vec>(bit_cast<Bits>(result) & 0x7fffffff) < __FLT_MIN__ ? Vec{} : result);
    }
  }
}

template <class T>
constexpr StatisticsLoops kLoops = {merge, start, fold, finish, exponentiate};

}  // namespace

OPFUSE_DEFINE_LOOPS(StatisticsLoops, kLoops)

}  // namespace opfuse::simd
