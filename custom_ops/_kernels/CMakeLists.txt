set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
get_filename_component(custom_ops .. ABSOLUTE)
include_directories("${custom_ops}")
# Contraction would fuse Scale's multiply and add, and change its last bit.
add_compile_options(-Wall -Wextra -ffp-contract=off)

add_library(ort_glue OBJECT ort/op.cpp)

# Every folder's kernel.cpp registers its own operator.
file(GLOB kernels CONFIGURE_DEPENDS "${custom_ops}/*/kernel.cpp")
add_library(kernels OBJECT library.cpp dispatch.cpp ${kernels})
target_precompile_headers(kernels PRIVATE ort/op.h)

# Objects are linked in the order in which they are added, which is narrowest first: should two of them ever
# share an inline function, the linker keeps the first copy.
add_library(opfuse_kernels MODULE $<TARGET_OBJECTS:ort_glue> $<TARGET_OBJECTS:kernels>)

file(GLOB_RECURSE loops CONFIGURE_DEPENDS "${custom_ops}/loops.cpp")

# Compiles every loops.cpp for one instruction set, with the flags that follow its name.
function(add_loops instruction_set)
  add_library(loops_${instruction_set} OBJECT ${loops})
  target_compile_definitions(loops_${instruction_set} PRIVATE OPFUSE_INSTRUCTION_SET=${instruction_set})
  target_compile_options(loops_${instruction_set} PRIVATE ${ARGN})
  # Reading the processor's intrinsics takes longer than compiling most loops.
  target_precompile_headers(loops_${instruction_set} PRIVATE simd/vector.h)
  target_sources(opfuse_kernels PRIVATE $<TARGET_OBJECTS:loops_${instruction_set}>)
endfunction()

# On Arm the baseline is NEON.
add_loops(kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(kAvx2 -mavx2 -mfma -mf16c)
  add_loops(kAvx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -DOPFUSE_AVX512)
  # GCC 12 warns about its own AVX-512 header.
  target_compile_options(loops_kAvx512 PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  target_compile_definitions(kernels PRIVATE OPFUSE_HAS_AVX)

  # Older compilers and assemblers do not know the bfloat16 dot product.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[
    int main() { asm("vdpbf16ps %zmm2, %zmm1, %zmm0"); return __builtin_cpu_supports("avx512bf16"); }
  ]] OPFUSE_HAS_BFLOAT16_DOTS)
  if(OPFUSE_HAS_BFLOAT16_DOTS)
    set_property(TARGET kernels loops_kAvx512 APPEND PROPERTY COMPILE_DEFINITIONS OPFUSE_HAS_BFLOAT16_DOTS)
  endif()
endif()

add_library(opfuse_bridge MODULE bridge.cpp)
target_link_libraries(opfuse_bridge PRIVATE ort_glue)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # ONNX Runtime unloads a library with the last session that used it; ours keep state.
  target_link_options(opfuse_kernels PRIVATE -Wl,-z,nodelete)
  target_link_options(opfuse_bridge PRIVATE -Wl,-z,nodelete)
endif()

install(TARGETS opfuse_kernels opfuse_bridge DESTINATION opfuse/lib)
