#pragma once

#include <cuda_runtime.h>

#include "cc/cuda/geometry.h"

namespace jaxlp::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffffu;

// Queues work on a stream. After a failure it queues nothing more and keeps that error.
class Queue {
 public:
  explicit Queue(cudaStream_t stream) : stream_(stream) {}

  template <typename... Params, typename... Args>
  void Launch(void (*kernel)(Params...), int64_t blocks, int threads, const Args&... args) {
    if (blocks > kMaxBlocks) error_ = cudaErrorInvalidConfiguration;
    if (error_ != cudaSuccess || blocks == 0) return;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(threads);
    config.stream = stream_;
    error_ = cudaLaunchKernelEx(&config, kernel, args...);
  }

  void Zero(void* data, int64_t bytes) {
    if (error_ == cudaSuccess && bytes > 0) error_ = cudaMemsetAsync(data, 0, bytes, stream_);
  }

  cudaError_t error() const { return error_; }

 private:
  cudaStream_t stream_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace jaxlp::cuda
