cmake_minimum_required(VERSION 3.24)
project(l1sel LANGUAGES CXX)

# The kernels are written in GNU vector extensions, and GCC on Windows misaligns vectors on the stack.
if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "On Windows l1sel needs Clang, not ${CMAKE_CXX_COMPILER_ID}. Add \"C++ Clang "
                      "tools for Windows\" to Visual Studio, and give pip -Ccmake.args=-TClangCL")
elseif(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "l1sel needs GCC or Clang, not ${CMAKE_CXX_COMPILER_ID}. Set CXX to either.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move code between instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
include_directories(csrc)

pybind11_add_module(_core csrc/bindings/core.cpp csrc/cpu/solve.cpp csrc/cpu/team.cpp)
target_link_libraries(_core PRIVATE Threads::Threads)
install(TARGETS _core DESTINATION l1sel)

# One source, compiled once for each instruction set. -fopenmp-simd needs no OpenMP runtime.
function(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE L1SEL_ISA=${name})
  set(flags ${ARGN} -Wall -Wno-psabi -fopenmp-simd -fno-math-errno -fno-trapping-math
            -ffp-contract=fast)
  if(MSVC)  # clang-cl, which takes Clang's own flags behind a prefix
    list(TRANSFORM flags PREPEND /clang:)
  endif()
  target_compile_options(kernels_${name} PRIVATE ${flags})
  target_link_libraries(_core PRIVATE kernels_${name})
endfunction()

# The portable objects come first, so that the linker keeps their copy of any shared function.
add_kernels(portable)
# The compiler knows its target; CMAKE_SYSTEM_PROCESSOR may be the host's.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" L1SEL_X86)
if(L1SEL_X86)
  target_compile_definitions(_core PRIVATE L1SEL_X86)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512)
endif()

# The CUDA module takes as long to build as all the rest, so by default it is built only for GPUs
# that are present. Its runtime is static, so it imports without one.
set(L1SEL_CUDA AUTO CACHE STRING "Build l1sel._cuda: ON, OFF, or AUTO if nvcc and a GPU are found")
if(L1SEL_CUDA)
  include(CheckLanguage)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE gpu_list ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${gpu_list}")
  list(TRANSFORM capabilities REPLACE "\\." "")
  list(FILTER capabilities EXCLUDE REGEX "^[1-7].$")  # the kernels need Ampere
  list(REMOVE_DUPLICATES capabilities)
endif()
if(L1SEL_CUDA STREQUAL "AUTO")
  # On Windows nvcc needs Microsoft's compiler, which cannot build the rest.
  if((capabilities OR DEFINED CMAKE_CUDA_ARCHITECTURES) AND NOT WIN32)
    check_language(CUDA)
  endif()
  set(L1SEL_CUDA "${CMAKE_CUDA_COMPILER}")
endif()
if(L1SEL_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    check_language(CUDA)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
    foreach(code IN LISTS capabilities)
      if(known MATCHES "sm_${code}")
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${code}-real)
      else()  # newer than nvcc: its driver compiles the PTX
        list(APPEND CMAKE_CUDA_ARCHITECTURES 80-virtual)
      endif()
    endforeach()
    if(NOT capabilities)
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    endif()
  endif()
  enable_language(CUDA)
  pybind11_add_module(_cuda csrc/bindings/cuda.cpp csrc/cuda/kernels.cu)
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
  install(TARGETS _cuda DESTINATION l1sel)
endif()
