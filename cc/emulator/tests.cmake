# The test build: the CUDA sources on the emulator, with and without sanitizers, and the C++ tests.

enable_language(CUDA)
include_directories(BEFORE cc/emulator/include)
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_source_files_properties(${CUDA_KERNELS} PROPERTIES LANGUAGE CXX)
# Fortified builds refuse to jump between stacks, and so do shadow stacks.
add_compile_options(-O1 -U_FORTIFY_SOURCE -fcf-protection=none -Wno-unknown-pragmas -Wno-sign-compare)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -g1)

function(add_emulator name)
  pybind11_add_module(${name} NO_EXTRAS cc/emulator/module.cc cc/emulator/simt.cc ${CUDA_KERNELS})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _cpu LIBRARY_OUTPUT_DIRECTORY ${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
endfunction()

add_emulator(emulator)
add_emulator(sanitized_emulator ${sanitizers})

function(add_sanitized_program name)
  add_executable(${name} ${ARGN})
  target_compile_options(${name} PRIVATE ${sanitizers})
  target_link_options(${name} PRIVATE ${sanitizers})
endfunction()

add_sanitized_program(planted_faults tests/cc/planted_faults.cc cc/emulator/simt.cc)
add_sanitized_program(plan_test tests/cc/plan_test.cc cc/emulator/simt.cc)
add_sanitized_program(threads_test tests/cc/threads_test.cc cc/cpu/threads.cc)
target_link_libraries(threads_test PRIVATE Threads::Threads)
