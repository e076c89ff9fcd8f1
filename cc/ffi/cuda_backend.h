#pragma once

#include "cc/cuda/kernels.h"
#include "cc/ffi/handlers.h"

namespace jaxlp::ffi {

struct CudaBackend {
  using Context = xla::PlatformStream<cudaStream_t>;
  static constexpr bool kFusesSlices = true;

  template <typename Args>
  static xla::Error Run(cudaStream_t stream, const std::vector<Move>& moves, const Args& args) {
    cuda::Queue queue(stream);
    for (const Move& move : moves) cuda::Run(queue, move);
    cuda::Run(queue, args);
    if (queue.error() == cudaSuccess) return xla::Error::Success();
    return xla::Error::Internal(std::string("jaxlp: CUDA launch failed: ") +
                                cudaGetErrorString(queue.error()));
  }
};

}  // namespace jaxlp::ffi
