# Sets CMAKE_CUDA_COMPILER, or leaves it false, as the environment variable JAXLP_CUDA asks:
# unset for the machine's nvcc if it has one, "pypi" for the one in NVIDIA's wheels, "off" for none.

set(choice "$ENV{JAXLP_CUDA}")
set(minimum_nvcc 12.8) # The first that knows sm_100 and sm_120.

if(choice STREQUAL "pypi")
  ask_python(toolkit "
import nvidia, pathlib
print(next(p for d in nvidia.__path__ if (p := pathlib.Path(d, 'cu13')).joinpath('bin/nvcc').exists()))")
  set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc")
  string(APPEND CMAKE_CUDA_FLAGS " -L${toolkit}/lib")
elseif(choice STREQUAL "off")
  set(CMAKE_CUDA_COMPILER "")
elseif(choice STREQUAL "")
  find_program(nvcc NAMES $ENV{CUDACXX} nvcc PATHS /usr/local/cuda/bin NO_CACHE)
  set(CMAKE_CUDA_COMPILER "")
  if(nvcc)
    execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
    string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
    if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL minimum_nvcc)
      set(CMAKE_CUDA_COMPILER "${nvcc}")
    else()
      message(WARNING "${nvcc} is older than ${minimum_nvcc}, so jaxlp is built without CUDA. "
                      "Set JAXLP_CUDA=pypi to build with a compiler from PyPI.")
    endif()
  endif()
else()
  message(FATAL_ERROR "JAXLP_CUDA is '${choice}'; it must be 'pypi', 'off' or unset")
endif()

if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
else()
  # The PTX is the oldest, so that the driver can compile it for any other card from Turing on.
  set(CMAKE_CUDA_ARCHITECTURES 75 80-real 90-real 100-real 120-real)
endif()
