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
    LaunchWithShared(kernel, blocks, threads, /*shared_bytes=*/0, args...);
  }

  // Each block gets `shared_bytes` of `DynamicShared`, at most `SharedBytesPerCore()`.
  template <typename... Params, typename... Args>
  void LaunchWithShared(void (*kernel)(Params...), int64_t blocks, int threads, int shared_bytes,
                        const Args&... args) {
    if (shared_bytes > 0) AllowShared(kernel);
    if (blocks > kMaxBlocks) error_ = cudaErrorInvalidConfiguration;
    if (error_ != cudaSuccess || blocks == 0) return;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream_;
    error_ = cudaLaunchKernelEx(&config, kernel, args...);
  }

  void Zero(void* data, int64_t bytes) {
    if (error_ == cudaSuccess && bytes > 0) error_ = cudaMemsetAsync(data, 0, bytes, stream_);
  }

  // The two ranges must be apart.
  void Copy(const void* from, void* to, int64_t bytes) {
    if (error_ == cudaSuccess)
      error_ = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_);
  }

  // The dynamic shared memory that a core's blocks can have between them.
  int SharedBytesPerCore() {
    constexpr int kStaticAndSystemBytes = 16 << 10;
    int device = 0;
    int bytes = 0;
    if (error_ == cudaSuccess) error_ = cudaGetDevice(&device);
    if (error_ == cudaSuccess)
      error_ = cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
    return Max(bytes - kStaticAndSystemBytes, 0);
  }

  cudaError_t error() const { return error_; }

 private:
  // Always the same amount, since another host thread may be launching this kernel too.
  template <typename Kernel>
  void AllowShared(Kernel* kernel) {
    const int bytes = SharedBytesPerCore();
    if (error_ == cudaSuccess)
      error_ = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  }

  cudaStream_t stream_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace jaxlp::cuda
