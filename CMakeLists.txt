cmake_minimum_required(VERSION 3.18...3.31)
project(trireme LANGUAGES CXX)

find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)

set(CMAKE_CXX_STANDARD 17)
set(csrc python_models/trireme/kernels/cpu/csrc)
nanobind_add_module(_native NOMINSIZE ${csrc}/module.cpp ${csrc}/pool.cpp ${csrc}/exchange.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# variant.cpp is compiled once for each instruction set. The compiler may not fuse a multiply
# and an add on its own: it could do so in one tile shape and not in another, and a row's bits
# would then depend on its batch.
function(add_variant name)
  add_library(${name} OBJECT ${csrc}/variant.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE VARIANT=${name})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
  string(TOUPPER ${name} upper)
  target_compile_definitions(_native PRIVATE HAS_${upper})
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)  # VNNI is used only where it is found.
  add_variant(avx2 ${avx2})
  add_variant(avx512 ${avx512})
  check_cxx_compiler_flag(-mavx512bf16 COMPILER_HAS_BF16)
  if(COMPILER_HAS_BF16)
    add_variant(avx512_bf16 ${avx512} -mavx512bf16)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION trireme/kernels)
