set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
# Contraction would fuse Scale's multiply and add, and change its last bit.
add_compile_options(-Wall -Wextra -ffp-contract=off)

add_library(ort_glue OBJECT ort/op.cpp)

# The same source, once per instruction set. On Arm the baseline is NEON.
add_library(routines STATIC simd/dispatch.cpp simd/routines.cpp)
target_compile_definitions(routines PRIVATE OPFUSE_TABLE=kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(routines_avx2 OBJECT simd/routines.cpp)
  target_compile_definitions(routines_avx2 PRIVATE OPFUSE_TABLE=kAvx2)
  target_compile_options(routines_avx2 PRIVATE -mavx2 -mfma -mf16c)
  add_library(routines_avx512 OBJECT simd/routines.cpp)
  target_compile_definitions(routines_avx512 PRIVATE OPFUSE_TABLE=kAvx512 OPFUSE_AVX512)
  target_compile_options(routines_avx512 PRIVATE -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 header.
  target_compile_options(routines_avx512 PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  target_sources(routines PRIVATE $<TARGET_OBJECTS:routines_avx2> $<TARGET_OBJECTS:routines_avx512>)
  target_compile_definitions(routines PRIVATE OPFUSE_HAS_AVX)
endif()

file(GLOB operators CONFIGURE_DEPENDS ops/*.cpp)
add_library(opfuse_kernels MODULE library.cpp ${operators})
target_link_libraries(opfuse_kernels PRIVATE ort_glue routines)

add_library(opfuse_bridge MODULE bridge.cpp)
target_link_libraries(opfuse_bridge PRIVATE ort_glue)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # ONNX Runtime unloads a library with the last session that used it; ours keep state.
  target_link_options(opfuse_kernels PRIVATE -Wl,-z,nodelete)
  target_link_options(opfuse_bridge PRIVATE -Wl,-z,nodelete)
endif()

install(TARGETS opfuse_kernels opfuse_bridge DESTINATION opfuse/lib)
