#include "elementwise/loops.h"

#include "elementwise/operands.h"

namespace opfuse::simd {
namespace {

// In elements.
constexpr int64_t kPrefetchDistance = 1024;

// Each step asks for a share of a later block's memory, which so arrives during the arithmetic.
OPFUSE_INLINE void prefetch_share(const Job& job, int64_t first) {
  for (int i = 0; i < job.stream_count; ++i) {
    const auto [data, width] = job.streams[i];
    for (int64_t byte = first * width; byte < (first + job.share) * width; byte += 64) prefetch(data, byte);
  }
}

void evaluate(const Job& job, int64_t begin, int64_t end, float* buffers) {
  const int64_t pitch = job.block + kBufferSlack;
  float *const spare = buffers, *const for_sources = spare + pitch, *const for_steps = for_sources + job.source_count * pitch;
  Span values[kMaxValues];
  for (int i = 0; i < job.literal_count; ++i) values[job.first_literal + i] = {job.literals[i].values, 0};
  int64_t held[kMaxInputs];
  for (int i = 0; i < job.source_count; ++i) held[i] = kNothingHeld;
  // The outputs that a step can write itself.
  float* direct[kMaxOutputs];
  Set is_direct = 0;
  for (int i = 0; i < job.target_count && !job.bypass_cache; ++i) {
    const Target& target = job.targets[i];
    direct[target.output] = static_cast<float*>(target.data);
    is_direct |= Set{target.dtype == DType::kFloat32 && !target.is_rounded} << target.output;
  }

  for (; begin < end; begin += job.block) {
    const int64_t count = smaller(job.block, end - begin), padded = (count + kStrip - 1) / kStrip * kStrip;
    if (count != padded) is_direct = 0;
    for (int i = 0; i < job.source_count; ++i) {
      values[job.sources[i].value] = fetch(job.sources[i], begin, count, for_sources + i * pitch, spare, held[i]);
    }
    Set written = 0;
    int64_t ahead = begin + kPrefetchDistance;
    for (const Instruction *step = job.instructions, *last = step + job.instruction_count; step < last; ++step) {
      if (!(step->needed_by & job.outputs)) continue;
      const int* operands = step->operands;
      const int64_t stride = values[operands[0]].stride | values[operands[1]].stride | values[operands[2]].stride;
      float* result = for_steps + step->buffer * pitch;
      if (step->output >= 0 && stride && is_direct >> step->output & 1) {
        result = direct[step->output] + begin;
        written |= 1u << step->output;
      }
      prefetch_share(job, ahead), ahead += job.share;
      kSteps[static_cast<int>(step->function)](values, operands, result, stride ? padded : kStrip);
      values[step->result] = {result, stride};
    }
    for (int i = 0; i < job.target_count; ++i) {
      const Target& target = job.targets[i];
      if (!(written >> target.output & 1)) put(target, values[target.value], begin, count, spare, job.bypass_cache);
    }
  }
  if (job.bypass_cache) finish_streaming();
}

// A job has its own dtypes.
template <class>
constexpr ElementwiseLoops kLoops = {evaluate};

}  // namespace

OPFUSE_DEFINE_LOOPS(ElementwiseLoops, kLoops)

}  // namespace opfuse::simd
