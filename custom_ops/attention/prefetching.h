// Rows that are needed soon. They arrive a few at a time, while the products keep the core busy.
#pragma once

#include "attention/blocks.h"

namespace opfuse::simd {
namespace {

class Upcoming {
 public:
  // If too many blocks wait, the oldest is dropped.
  void add(const Matrices& first, int64_t rows, int64_t columns) {
    if (end_ - next_ == kCapacity) ++next_;
    const int64_t bytes = columns * first.column_stride;
    blocks_[end_++ % kCapacity] = {reinterpret_cast<uintptr_t>(first.data), first.row_stride, bytes, first.row_stride ? rows : 1};
  }

  // A whole tile of a bias has to arrive during the tile before it. Otherwise this pace would only hold up the products.
  void hurry() { lines_at_once_ = 3 * kLanes / 2; }

  // Takes whole rows, so it may fetch a few lines more.
  OPFUSE_INLINE void fetch() {
    for (int64_t lines = lines_at_once_; lines > 0 && next_ != end_;) {
      Block& block = blocks_[next_ % kCapacity];
      for (uintptr_t line = block.row / 64 * 64; line < block.row + block.bytes; line += 64, --lines) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, /*into L2*/ 2);
      }
      block.row += block.stride;
      if (--block.rows <= 0) ++next_;
    }
  }

 private:
  struct Block {
    uintptr_t row;
    int64_t stride, bytes, rows;
  };
  static constexpr uint64_t kCapacity = 8;
  uint64_t next_ = 0, end_ = 0;
  int64_t lines_at_once_ = kLanes / 2;
  Block blocks_[kCapacity];
};

}  // namespace
}  // namespace opfuse::simd
