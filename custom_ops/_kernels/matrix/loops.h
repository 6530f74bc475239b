// The matrix product, in an LM head's words: logits = weight [classes, depth] * input [tokens, depth].
#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

// It is computed in tiles of logits[class][token], which stay in the L2 cache.
constexpr int64_t kTileTokens = 64;
constexpr int64_t kTileClasses = 384;
// Fewer tokens would leave most lanes idle, so they get dot products.
constexpr int64_t kMinLanes = 5;

struct Tile {
  float* logits;  // kTileClasses rows of kTileTokens, aligned to a cache line
  int64_t classes, tokens;
};

struct MatrixLoops {
  // Lays out one tile's tokens for the same dtype's `project`, in at most packed_size(tokens, depth) floats.
  void (*pack)(const void* input, int64_t tokens, int64_t depth, float* packed);
  // The same for a matrix that is stored transposed: `depth` rows, `stride` apart, of `lanes` values each.
  // Its tile must have kMinLanes tokens or more, of which those beyond `lanes` are zero.
  // The result is float32 whatever the matrix's dtype: it suits `accumulate`, and float32's `project`.
  void (*pack_columns)(const void* matrix, int64_t stride, int64_t lanes, int64_t depth, float* packed);
  // logits = weight * input + bias. `weight` and `bias`, which may be null, start at the tile's first class.
  void (*project)(const Tile& tile, const float* packed, int64_t depth, const void* weight, const void* bias);
  // Adds weight * input to a larger matrix, whose rows lie `stride` apart. The tile has kTileTokens tokens.
  void (*accumulate)(const Tile& tile, int64_t stride, const float* packed, int64_t depth, const void* weight);
};

constexpr int64_t packed_size(int64_t tokens, int64_t depth) { return (tokens + kTileTokens - 1) / kTileTokens * kTileTokens * depth; }

}  // namespace opfuse::simd
