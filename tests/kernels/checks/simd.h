#include "_kernels/simd/loops.h"
#include "checking.h"

void check_simd() {
  for (DType dtype : kFloatTypes) {
    for (int64_t count = 1; count < 40; ++count) {
      Buffer wide(DType::kFloat32, count), narrow(dtype, count), again(DType::kFloat32, count);
      loops_for<VectorLoops>(dtype).narrow(wide.wide.data(), narrow.data(), count);
      loops_for<VectorLoops>(dtype).widen(narrow.data(), again.wide.data(), count);
      for (int64_t i = 0; i < count; ++i) {
        expect(narrow[i] == rounded(wide[i], dtype) && again[i] == narrow[i], "conversion", dtype, count);
      }
    }
  }
  std::puts(loops_for<VectorLoops>(DType::kFloat32).instruction_set);
}
