# Sets CMAKE_CUDA_COMPILER, or leaves it false, as the environment variable JAXLP_CUDA asks:
# unset for the machine's nvcc if it has one, "pypi" for the one in NVIDIA's wheels, "off" for none.
# Sets CMAKE_CUDA_ARCHITECTURES to those of CUDAARCHS, of the local cards, or of every card.

set(choice "$ENV{JAXLP_CUDA}")
set(minimum_nvcc 12.8) # The first that knows sm_100 and sm_120.
# The PTX is the oldest, so that the driver can compile it for any other card from Turing on.
set(oldest_card 75)
set(every_card ${oldest_card} 80-real 90-real 100-real 120-real)

# The entries of `every_card` that this machine's cards would run.
function(find_local_cards result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE answer RESULT_VARIABLE failed ERROR_QUIET)
  set(found "")
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${answer}")
  endif()
  foreach(capability IN LISTS capabilities)
    string(REPLACE "." "" card ${capability})
    math(EXPR generation "${card} / 10 * 10")
    if("${generation}-real" IN_LIST every_card)
      list(APPEND found ${generation}-real)
    elseif(card GREATER_EQUAL oldest_card)
      list(APPEND found ${oldest_card})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES found)
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

set(CMAKE_CUDA_ARCHITECTURES ${every_card})
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
elseif(JAXLP_LOCAL)
  find_local_cards(local_cards)
  if(local_cards)
    set(CMAKE_CUDA_ARCHITECTURES ${local_cards})
  elseif(choice STREQUAL "")
    set(choice off)
  endif()
endif()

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

if(JAXLP_NEEDS_CUDA AND NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "This needs CUDA: install nvcc ${minimum_nvcc} or later, or set JAXLP_CUDA=pypi")
endif()
