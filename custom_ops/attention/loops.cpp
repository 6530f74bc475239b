#include "attention/loops.h"

#include "attention/few_queries.h"
#include "attention/many_queries.h"

namespace opfuse::simd {
namespace {

// Only the copying of blocks depends on the dtype, and each operand names its own.
template <class>
constexpr AttentionLoops kLoops = {summarise, key_magnitude, attend, attend_partly, merge};

}  // namespace

OPFUSE_DEFINE_LOOPS(AttentionLoops, kLoops)

}  // namespace opfuse::simd
