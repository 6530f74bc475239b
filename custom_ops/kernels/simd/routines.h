// The vectorised inner loops. routines.cpp is compiled once per instruction set, and
// dispatch.cpp picks one table when the library loads. Nothing here checks its arguments.
#pragma once

#include <cstdint>

#include "dtype.h"

namespace opfuse::simd {

// Element i of x meets entry (i / run) % period of scale and bias.
struct ScaleJob {
  const void* x;
  void* y;  // may be x
  const void* scale;
  const void* bias;  // may be null
  bool widened;      // scale and bias are float32, whatever x is
  int64_t period;
  int64_t run;
  bool bypass_cache;
};

// The maximum of some logits and their sum of exp(logit - max). All -inf gives a sum of 0.
struct MaxSum {
  float max;
  float sum;
};

// An LM head is computed in tiles of logits[class][token], which stay in the L2 cache.
constexpr int64_t kTileTokens = 64;
constexpr int64_t kTileClasses = 384;
// Fewer tokens would leave most lanes idle, so they get dot products.
constexpr int64_t kMinLanes = 5;

struct Tile {
  float* logits;  // kTileClasses rows of kTileTokens, aligned to a cache line
  int64_t classes, tokens;
};

struct TypedRoutines {
  void (*widen)(const void* source, float* target, int64_t count);
  void (*narrow)(const float* source, void* target, int64_t count);
  void (*scale)(const ScaleJob& job, int64_t begin, int64_t end);
  MaxSum (*max_sum)(const void* logits, int64_t count);
  void (*softmax)(const void* logits, float* out, int64_t count, MaxSum row, bool bypass_cache);
  // Lays out one tile's tokens for `project`, in at most packed_size(tokens, depth) floats.
  void (*pack)(const void* input, int64_t tokens, int64_t depth, float* packed);
  // The same for a matrix that is stored transposed: `depth` rows, `stride` apart, of `lanes` values each.
  // Its tile must have kMinLanes tokens or more, of which those beyond `lanes` are zero.
  void (*pack_columns)(const void* matrix, int64_t stride, int64_t lanes, int64_t depth, float* packed);
  // logits = weight * input + bias. `weight` and `bias`, which may be null, start at the tile's first class.
  void (*project)(const Tile& tile, const float* packed, int64_t depth, const void* weight, const void* bias);
};

constexpr int64_t packed_size(int64_t tokens, int64_t depth) { return (tokens + 31) / 32 * 32 * depth; }

struct Routines {
  const char* name;
  // Adds a tile to its tokens' running maxima and sums, both kTileTokens long. The maxima skip NaN.
  void (*fold)(const Tile& tile, float* max, float* sum);
  // logits = exp(logits - max) * factor, with kTileTokens of each. Subnormal results, which are slow, become 0.
  void (*exponentiate)(const Tile& tile, const float* max, const float* factor);
  TypedRoutines float32, float16, bfloat16;
};

const Routines& best();
const TypedRoutines& routines_for(DType dtype);

// Outputs above this size would only push useful data out of the cache.
constexpr int64_t kBypassCacheBytes = 16 << 20;

}  // namespace opfuse::simd
