cmake_minimum_required(VERSION 3.18)
project(opfuse LANGUAGES NONE)

if(NOT IS_DIRECTORY "${PROJECT_SOURCE_DIR}/opfuse/passes")
  message(FATAL_ERROR "opfuse/passes must be a symbolic link: clone with `git -c core.symlinks=true clone`.")
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()

# The kernels use GCC's vector extensions, which MSVC lacks.
if(CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" AND NOT MSVC)
  add_subdirectory(custom_ops/_kernels)
else()
  message(WARNING "No GCC or Clang found: opfuse is installed without its kernels and will use the portable back end.")
endif()
