// Tokens lie on the lanes. Weights are then read in place, a row at a time,
// and a token's statistics need no step across lanes.
#include "_kernels/matrix/loops.h"

#include "_kernels/simd/vector.h"

namespace opfuse::simd {
namespace {

// The block of logits that the registers hold: kRows classes by one panel of tokens.
constexpr int kRows = kRegisters >= 32 ? 12 : 6;
constexpr int kPanel = 2 * kLanes;
// How much of the hidden size is taken at once. The padding keeps rows out of each other's cache sets.
constexpr int64_t kDepth = 768;
constexpr int64_t kRowStride = kDepth + 16;
constexpr int64_t kFewTokens = kMinLanes - 1;
constexpr int64_t kLine = 64;

static_assert(kTileClasses % kRows == 0 && kTileTokens % kPanel == 0 && packed_size(1, 1) % kPanel == 0);

template <class T>
void pack(const void* data, int64_t tokens, int64_t depth, float* packed) {
  const T* input = static_cast<const T*>(data);
  if (tokens <= kFewTokens) return widen_row(input, packed, tokens * depth);
  for (int64_t first = 0; first < tokens; first += kPanel, packed += kPanel * depth) {
    for (int64_t begin = 0; begin < depth; begin += 64) {
      const int64_t count = smaller(64, depth - begin);
      for (int64_t lane = 0; lane < kPanel; ++lane) {
        float row[64] = {};
        if (first + lane < tokens) widen_row(input + (first + lane) * depth + begin, row, count);
        for (int64_t k = 0; k < count; ++k) packed[(begin + k) * kPanel + lane] = row[k];
      }
    }
  }
}

template <class T>
void pack_columns(const void* data, int64_t stride, int64_t lanes, int64_t depth, float* packed) {
  const int64_t padded = (lanes + kPanel - 1) / kPanel * kPanel;
  for (int64_t k = 0; k < depth; ++k) {
    const T* row = static_cast<const T*>(data) + k * stride;
    for (int64_t lane = 0; lane < padded; lane += kLanes) {
      const int64_t left = lanes - lane;
      store(packed + lane / kPanel * kPanel * depth + k * kPanel + lane % kPanel,
            left >= kLanes ? load(row + lane) : left > 0 ? load_first(row + lane, left) : Vec{});
    }
  }
}

// Weights that are needed soon. They arrive while the present ones keep the core busy.
struct Upcoming {
  uintptr_t first_row, row_stride, element_size;
  int64_t rows;

  OPFUSE_INLINE void prefetch(int64_t k) const {
    for (int64_t r = 0; r < rows; ++r) {
      __builtin_prefetch(reinterpret_cast<const void*>(first_row + r * row_stride + k * element_size));
    }
  }
};

// out[r][lane] (+)= the sum over k of rows[r][k] * panel[k][lane]. Inlining it makes GCC spill a sum.
template <int kVectors>
__attribute__((noinline)) void multiply(const float* rows, int64_t stride, const float* panel, int64_t depth,
                                        float* out, bool add, const Upcoming& upcoming) {
  Vec sums[kRows][kVectors] = {};
  for (int64_t k = 0; k < depth;) {
    upcoming.prefetch(k);
#pragma GCC unroll 1
    for (const int64_t end = smaller(k + kLine / 4, depth); k < end; ++k) {
      Vec tokens[kVectors];
      for (int v = 0; v < kVectors; ++v) tokens[v] = load(panel + k * kPanel + v * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Vec weight = splat(rows[r * stride + k]);
        for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(weight, tokens[v], sums[r][v]);
      }
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      float* target = out + r * kTileTokens + v * kLanes;
      store(target, add ? load(target) + sums[r][v] : sums[r][v]);
    }
  }
}

template <class T>
void project_panels(const Tile& tile, const float* packed, int64_t depth, const T* weight) {
  alignas(kLine) float copy[kRows * kRowStride];
  const int64_t panels = (tile.tokens + kPanel - 1) / kPanel, rows_per_panel = (kRows + panels - 1) / panels;
  // Rows that lie a multiple of 2 KiB apart would push each other out of L1.
  const bool in_place = sizeof(T) == 4 && (depth % 512 || panels == 1);
  for (int64_t begin = 0; begin < depth; begin += kDepth) {
    const int64_t count = smaller(kDepth, depth - begin);
    for (int64_t first = 0; first < tile.classes; first += kRows) {
      const float* rows = reinterpret_cast<const float*>(weight + first * depth + begin);
      int64_t stride = depth;
      if (!in_place || first + kRows > tile.classes) {
        rows = copy, stride = kRowStride;
        for (int r = 0; r < kRows; ++r) {
          widen_row(weight + smaller(first + r, tile.classes - 1) * depth + begin, copy + r * stride, count);
        }
      }
      // After the last rows come the first ones again, further along, or else the next tile's.
      const int64_t next = first + kRows < tile.classes ? (first + kRows) * depth + begin
                           : begin + count < depth      ? begin + count
                                                        : tile.classes * depth;
      for (int64_t token = 0, row = 0; token < tile.tokens; token += kPanel, row += rows_per_panel) {
        const Upcoming upcoming{reinterpret_cast<uintptr_t>(weight) + (next + row * depth) * sizeof(T),
                                depth * sizeof(T), sizeof(T), smaller(rows_per_panel, kRows - row)};
        const auto routine = tile.tokens - token > kLanes ? multiply<2> : multiply<1>;
        routine(rows, stride, packed + token * depth + begin * kPanel, count,
                tile.logits + first * kTileTokens + token, begin, upcoming);
      }
    }
  }
}

template <int kTokens, class T>
void project_dots(const Tile& tile, const float* input, int64_t depth, const T* weight) {
  constexpr int kAtOnce = kTokens < 4 ? 4 : 3;
  static_assert(kTileClasses % kAtOnce == 0);
  // Rows from distant parts of the tile make long separate streams, which memory delivers fastest.
  const int64_t part = (tile.classes + kAtOnce - 1) / kAtOnce;
  for (int64_t first = 0; first < part; ++first) {
    const T* rows[kAtOnce];
    for (int r = 0; r < kAtOnce; ++r) rows[r] = weight + smaller(first + r * part, tile.classes - 1) * depth;
    Vec sums[kAtOnce][kTokens] = {};
    const auto step = [&](auto lanes) __attribute__((always_inline)) {
      for (int r = 0; r < kAtOnce; ++r) {
        const Vec row = lanes(rows[r]);
        for (int t = 0; t < kTokens; ++t) sums[r][t] = fma(row, lanes(input + t * depth), sums[r][t]);
      }
    };
    int64_t k = 0;
    for (; k + kLanes <= depth; k += kLanes) {
      for (const T* row : rows) prefetch(row + k, 512);
      step([k](auto* source) { return load(source + k); });
    }
    if (k < depth) step([&](auto* source) { return load_first(source + k, depth - k); });
    for (int r = 0; r < kAtOnce; ++r) {
      Vec logits = {};
      for (int t = 0; t < kTokens; ++t) logits[t] = sum_of_lanes(sums[r][t]);
      store(tile.logits + (first + r * part) * kTileTokens, logits);
    }
  }
}

template <class T>
void project(const Tile& tile, const float* packed, int64_t depth, const void* weights, const void* biases) {
  const T *weight = static_cast<const T*>(weights), *bias = static_cast<const T*>(biases);
  switch (tile.tokens) {
    case 1: project_dots<1>(tile, packed, depth, weight); break;
    case 2: project_dots<2>(tile, packed, depth, weight); break;
    case 3: project_dots<3>(tile, packed, depth, weight); break;
    case kFewTokens: project_dots<kFewTokens>(tile, packed, depth, weight); break;
    default: project_panels(tile, packed, depth, weight);
  }
  if (!bias && depth) return;
  for (int64_t c = 0; c < tile.classes; ++c) {
    const Vec shift = splat(bias ? load_one(bias + c) : 0.0f);
    for (int64_t token = 0; token < tile.tokens; token += kLanes) {
      float* logits = tile.logits + c * kTileTokens + token;
      store(logits, depth ? load(logits) + shift : shift);
    }
  }
}

template <class T>
constexpr MatrixLoops kLoops = {pack<T>, pack_columns<T>, project<T>};

}  // namespace

OPFUSE_DEFINE_LOOPS(MatrixLoops, kLoops)

}  // namespace opfuse::simd
