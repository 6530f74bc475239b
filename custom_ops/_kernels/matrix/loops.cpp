// Tokens lie on the lanes. Weights are then read in place, a row at a time,
// and a token's statistics need no step across lanes.
#include "_kernels/matrix/loops.h"

#include "_kernels/simd/pairs.h"

namespace opfuse::simd {
namespace {

// The block of logits that the registers hold: kRows classes by one panel of tokens.
// Twelve rows of two vectors need more loads and addresses, and are a fifth slower with AVX-512.
constexpr int kRows = 6, kPanelVectors = kRegisters >= 32 ? 4 : 2;
constexpr int kPanel = kPanelVectors * kLanes;
// How many lanes of the hidden size are taken at once. The padding keeps rows out of each other's cache sets.
constexpr int64_t kDepth = 768;
constexpr int64_t kRowStride = kDepth + 16;
constexpr int64_t kFewTokens = kMinLanes - 1;
constexpr int64_t kLine = 64;

static_assert(kTileClasses % kRows == 0 && kTileTokens % kPanel == 0 && packed_size(1, 1) % kPanel == 0);

template <class Lane, class T>
void pack(const void* data, int64_t tokens, int64_t depth, float* packed) {
  const T* input = static_cast<const T*>(data);
  if (tokens <= kFewTokens) return widen_row(input, packed, tokens * depth);
  for (int64_t first = 0; first < tokens; first += kPanel) {
    for (int64_t begin = 0; begin < depth; begin += 64 * Lane::kValues) {
      const int64_t count = smaller(64 * Lane::kValues, depth - begin), steps = lanes_for<Lane>(count);
      for (int64_t lane = 0; lane < kPanel; ++lane) {
        float row[64] = {};
        if (first + lane < tokens) Lane::copy_row(input + (first + lane) * depth + begin, row, count);
        for (int64_t k = 0; k < steps; ++k) packed[k * kPanel + lane] = row[k];
      }
      packed += steps * kPanel;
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
class Upcoming {
 public:
  Upcoming(uintptr_t first_row, int64_t row_bytes, int64_t rows, int64_t element_size) : element_size_(element_size) {
    for (int r = 0; r < kTurns; ++r) rows_[r] = first_row + smaller(r, rows - 1) * row_bytes;
  }

  // For every second k. The rows take turns, since a loop over them would make the product's own loop unpredictable.
  OPFUSE_INLINE void prefetch(uint64_t k) const {
    __builtin_prefetch(reinterpret_cast<const void*>(rows_[k / 2 % kTurns] + k * element_size_));
  }

 private:
  static constexpr int kTurns = kLine / 4 / 2;
  uintptr_t rows_[kTurns];
  const uint64_t element_size_;
};

// Where some rows of results go.
struct Target {
  float* data;
  int64_t stride, rows;
  bool adds;
};

// out[r][lane] (+)= the sum over k of rows[r][k] * panel[k][lane]. Inlining it makes GCC spill a sum.
template <class Lane, int kVectors>
__attribute__((noinline)) void multiply(const float* rows, int64_t stride, const float* panel, int64_t depth,
                                        const Target& out, const Upcoming& upcoming) {
  Vec sums[kRows][kVectors] = {};
  const auto step = [&]() __attribute__((always_inline)) {
    Vec tokens[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) tokens[v] = load(panel + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Vec weight = Lane::broadcast(rows + r * stride);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Lane::multiply_add(weight, tokens[v], sums[r][v]);
    }
    panel += kPanel, ++rows;
    asm("" : "+r"(rows));  // or GCC keeps an address for each row of each step, and runs out of registers
  };
  if (depth % 2) step();
  int64_t k = depth % 2;
  const auto run_to = [&](int64_t end) __attribute__((always_inline)) {
#pragma GCC unroll 1
    for (; k < end; k += 2) {
      upcoming.prefetch(k);
      step();
      step();
    }
  };
  // What is added to arrives a row at a time, since a burst would hold up the loads.
  for (int64_t r = 0; out.adds && r < kRows; ++r) {
    for (int byte = 0; byte < kVectors * kLanes * 4; byte += kLine) prefetch(out.data + smaller(r, out.rows - 1) * out.stride, byte);
    run_to(smaller(k + 16, depth));
  }
  run_to(depth);
  const auto [data, out_stride, out_rows, adds] = out;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    if (r == out_rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* target = data + r * out_stride + v * kLanes;
      store(target, adds ? load(target) + sums[r][v] : sums[r][v]);
    }
  }
}

template <class Lane, int kVectors = kPanelVectors>
OPFUSE_INLINE auto multiply_for(int64_t tokens) {
  if constexpr (kVectors > 1) {
    if (tokens <= (kVectors - 1) * kLanes) return multiply_for<Lane, kVectors - 1>(tokens);
  }
  return &multiply<Lane, kVectors>;
}

template <class Lane, class T>
void project_panels(const Tile& tile, int64_t out_stride, bool adds, const float* packed, int64_t depth, const T* weight) {
  alignas(kLine) float copy[kRows * kRowStride];
  const int64_t panels = (tile.tokens + kPanel - 1) / kPanel, rows_per_panel = (kRows + panels - 1) / panels;
  constexpr int64_t kValues = Lane::kValues, kLaneBytes = kValues * sizeof(T);
  const int64_t steps = lanes_for<Lane>(depth);
  // An odd row would share its last pair with the next. Rows a multiple of 2 KiB apart would push each other out of L1.
  const bool in_place = kLaneBytes == 4 && depth % kValues == 0 && (steps % 512 || panels == 1);
  for (int64_t begin = 0; begin < depth; begin += kDepth * kValues) {
    const int64_t count = smaller(kDepth * kValues, depth - begin);
    for (int64_t first = 0; first < tile.classes; first += kRows) {
      const float* rows = reinterpret_cast<const float*>(weight + first * depth + begin);
      int64_t stride = steps;
      if (!in_place || first + kRows > tile.classes) {
        rows = copy, stride = kRowStride;
        for (int r = 0; r < kRows; ++r) {
          Lane::copy_row(weight + smaller(first + r, tile.classes - 1) * depth + begin, copy + r * stride, count);
        }
      }
      // After the last rows come the first ones again, further along, or else the next tile's.
      const int64_t next = first + kRows < tile.classes ? (first + kRows) * depth + begin
                           : begin + count < depth      ? begin + count
                                                        : tile.classes * depth;
      for (int64_t token = 0, row = 0; token < tile.tokens; token += kPanel, row += rows_per_panel) {
        const Upcoming upcoming(reinterpret_cast<uintptr_t>(weight) + (next + row * depth) * sizeof(T), depth * sizeof(T),
                                smaller(rows_per_panel, kRows - row), kLaneBytes);
        const Target out{tile.logits + first * out_stride + token, out_stride, smaller(kRows, tile.classes - first), adds || begin};
        const float* panel = packed + token * steps + begin / kValues * kPanel;
        multiply_for<Lane>(tile.tokens - token)(rows, stride, panel, lanes_for<Lane>(count), out, upcoming);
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

template <class Lane, class T>
void project(const Tile& tile, const float* packed, int64_t depth, const void* weights, const void* biases) {
  const T *weight = static_cast<const T*>(weights), *bias = static_cast<const T*>(biases);
  switch (tile.tokens) {
    case 1: project_dots<1>(tile, packed, depth, weight); break;
    case 2: project_dots<2>(tile, packed, depth, weight); break;
    case 3: project_dots<3>(tile, packed, depth, weight); break;
    case kFewTokens: project_dots<kFewTokens>(tile, packed, depth, weight); break;
    default: project_panels<Lane>(tile, kTileTokens, /*adds=*/false, packed, depth, weight);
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
void accumulate(const Tile& tile, int64_t stride, const float* packed, int64_t depth, const void* weight) {
  project_panels<Singles>(tile, stride, /*adds=*/true, packed, depth, static_cast<const T*>(weight));
}

template <auto with_pairs, auto with_singles, class... Arguments>
void either(Arguments... arguments) {
  (has_pairs() ? with_pairs : with_singles)(arguments...);
}

template <class T>
constexpr MatrixLoops kLoops = {pack<Singles, T>, pack_columns<T>, project<Singles, T>, accumulate<T>};

template <>
constexpr MatrixLoops kLoops<BFloat> = {either<pack<Pairs, BFloat>, pack<Singles, BFloat>>, pack_columns<BFloat>,
                                        either<project<Pairs, BFloat>, project<Singles, BFloat>>, accumulate<BFloat>};

}  // namespace

OPFUSE_DEFINE_LOOPS(MatrixLoops, kLoops)

}  // namespace opfuse::simd
