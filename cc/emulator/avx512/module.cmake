# A CPU module for tests, whose AVX-512 runs on any x86-64. It is built only on request.

# This folder's immintrin.h hides the compiler's, and checks its arguments with `assert`.
# No wide vector is passed from one compilation to another, so their ABI does not matter.
set(emulated "-I${CMAKE_CURRENT_LIST_DIR}" -march=native -O1 -UNDEBUG -Wno-psabi)
add_cpu_kernels(emulated_avx512 AVX512 ${emulated})
add_cpu_kernels(emulated_avx512_bf16 AVX512_BF16 ${emulated})

pybind11_add_module(emulated EXCLUDE_FROM_ALL cc/emulator/avx512/detect.cc)
target_link_libraries(emulated PRIVATE cpu_module baseline avx2 emulated_avx512 emulated_avx512_bf16)
set_target_properties(emulated PROPERTIES OUTPUT_NAME _cpu SUFFIX .so LIBRARY_OUTPUT_DIRECTORY emulated)
target_compile_options(emulated PRIVATE -Wno-psabi)
