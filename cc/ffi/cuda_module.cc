#include "cc/ffi/cuda_backend.h"
#include "cc/ffi/module.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace jaxlp::ffi;
  DefineModule(module, kTargets<CudaBackend>);
  module.attr("variant") = JAXLP_CUDA_ARCHITECTURES;
}
