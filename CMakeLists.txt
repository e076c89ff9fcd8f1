cmake_minimum_required(VERSION 3.24)
project(jaxlp LANGUAGES CXX)

option(JAXLP_TESTS "Build the emulator and the C++ tests instead of the product" OFF)
option(JAXLP_EMULATE_AVX512 "Build a CPU module for tests, whose AVX-512 runs on any x86-64" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # It would mix code for different instruction sets.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

function(ask_python result code)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(pybind11_DIR "import pybind11; print(pybind11.get_cmake_dir())")
ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
ask_python(JAXLIB_VERSION "import jaxlib.version; print(jaxlib.version.__version__)")
find_package(pybind11 CONFIG REQUIRED)

include_directories("${PROJECT_SOURCE_DIR}")
include_directories(SYSTEM "${JAXLIB_DIR}/include")
add_compile_definitions(JAXLP_JAXLIB_VERSION="${JAXLIB_VERSION}")
# Only explicit multiply-adds may fuse: a logit has to round the same way each time it is computed.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off>")

file(GLOB CPU_KERNELS CONFIGURE_DEPENDS cc/*/cpu*.cc)
list(FILTER CPU_KERNELS EXCLUDE REGEX "/ffi/[^/]*$")
file(GLOB CUDA_KERNELS CONFIGURE_DEPENDS cc/*/cuda*.cu)

include(cc/cuda/toolkit.cmake)
if(JAXLP_TESTS)
  include(cc/emulator/tests.cmake)
  return()
endif()

set(detect cc/cpu/detect.cc)
set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
set(avx512_bf16 ${avx512} -mavx512bf16)
if(JAXLP_EMULATE_AVX512)
  set(detect cc/emulator/avx512/detect.cc)
  # The folder's immintrin.h hides the compiler's. It checks its arguments with `assert`.
  set(avx512 "-I${PROJECT_SOURCE_DIR}/cc/emulator/avx512" -march=native -UNDEBUG)
  set(avx512_bf16 ${avx512})
  add_compile_options(-Wno-psabi) # No wide vector is passed from one compilation to another.
  set(PYTHON_MODULE_EXTENSION .so)
endif()

pybind11_add_module(_cpu cc/ffi/cpu_module.cc cc/cpu/isa.cc cc/cpu/threads.cc ${detect})
target_link_libraries(_cpu PRIVATE Threads::Threads)
install(TARGETS _cpu DESTINATION jaxlp)

function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT ${CPU_KERNELS})
  target_compile_definitions(cpu_${isa} PRIVATE JAXLP_ISA=JAXLP_${isa})
  # GCC 12 warns about its own intrinsics.
  target_compile_options(cpu_${isa} PRIVATE ${ARGN} "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  target_link_libraries(_cpu PRIVATE cpu_${isa})
endfunction()

add_cpu_kernels(BASELINE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(AVX2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(AVX512 ${avx512})
  add_cpu_kernels(AVX512_BF16 ${avx512_bf16})
endif()

if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  pybind11_add_module(_cuda cc/ffi/cuda_module.cc ${CUDA_KERNELS})
  # With the runtime linked in, the module imports where there is no driver.
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=true;--threads=0>")
  string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
  target_compile_definitions(_cuda PRIVATE JAXLP_CUDA_ARCHITECTURES="${architectures}")
  install(TARGETS _cuda DESTINATION jaxlp)
endif()
