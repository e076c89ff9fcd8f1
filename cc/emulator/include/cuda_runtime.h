// Stands in for CUDA's header of this name, so that a host compiler builds the kernels unchanged.
// The types, and the conversions of 16-bit floats, still come from the real toolkit.
#pragma once

#include <cuda_runtime_api.h>
#include <vector_types.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "cc/emulator/simt.h"

#undef __global__
#undef __device__
#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#define __global__
#define __device__
#define __shared__ static  // Blocks run one at a time, and each sees what the last one left.
#define __forceinline__ inline
#define __launch_bounds__(...)

inline const auto& threadIdx = jaxlp::emulator::position.thread;
inline const auto& blockIdx = jaxlp::emulator::position.block;
inline const auto& blockDim = jaxlp::emulator::position.threads;
inline const auto& gridDim = jaxlp::emulator::position.blocks;

inline int __syncthreads_count(bool vote, int line = __builtin_LINE()) {
  return jaxlp::emulator::MeetBlock(vote, line);
}
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_count(false, line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  jaxlp::emulator::MeetWarp(mask, 0, line);
}

inline uint32_t __shfl_xor_sync(unsigned mask, uint32_t value, int distance,
                                int line = __builtin_LINE()) {
  return jaxlp::emulator::MeetWarp(mask, value, line)[(threadIdx.x ^ distance) % 32];
}

inline uint32_t __shfl_up_sync(unsigned mask, uint32_t value, unsigned distance,
                               int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return jaxlp::emulator::MeetWarp(mask, value, line)[lane < distance ? lane : lane - distance];
}

inline uint32_t __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint32_t* votes = jaxlp::emulator::MeetWarp(mask, vote, line);
  uint32_t lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}

inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline int32_t atomicAdd(int32_t* target, int32_t value) { return (*target += value) - value; }
inline uint32_t atomicAdd(uint32_t* target, uint32_t value) { return (*target += value) - value; }

inline uint32_t atomicMax(uint32_t* target, uint32_t value) {
  return std::exchange(*target, std::max(*target, value));
}

template <typename T>
T __ldca(const T* from) {
  jaxlp::emulator::CheckAlignment(from, sizeof(T));
  ++jaxlp::emulator::loads;
  T value;
  memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
T __ldg(const T* from) {
  const T value = __ldca(from);
  jaxlp::emulator::NoteAccess(jaxlp::emulator::Access::kReadOnlyLoad, from, sizeof(T));
  return value;
}

template <typename T>
void __stwb(T* to, T value) {
  jaxlp::emulator::CheckAlignment(to, sizeof(T));
  jaxlp::emulator::NoteAccess(jaxlp::emulator::Access::kStore, to, sizeof(T));
  memcpy(to, &value, sizeof(T));
}

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  ++jaxlp::emulator::launches;
  memset(data, value, bytes);
  return cudaSuccess;
}

// CUDA leaves a copy between overlapping ranges undefined.
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  const auto [low, high] =
      std::minmax({static_cast<const char*>(to), static_cast<const char*>(from)});
  if (low + bytes > high) return cudaErrorInvalidValue;
  ++jaxlp::emulator::launches;
  memcpy(to, from, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

// The device has a Hopper card's shared memory.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = 228 << 10;
  const bool is_known = attribute == cudaDevAttrMaxSharedMemoryPerMultiprocessor;
  return is_known ? cudaSuccess : cudaErrorInvalidValue;
}

namespace jaxlp::emulator {
// The kernels that may have more than 48 KiB of dynamic shared memory, and how much.
inline std::map<void*, size_t> allowed_shared;
inline std::mutex allowed_shared_mutex;

inline size_t AllowedShared(void* kernel) {
  const std::lock_guard<std::mutex> lock(allowed_shared_mutex);
  return allowed_shared.try_emplace(kernel, 48 << 10).first->second;
}
}  // namespace jaxlp::emulator

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorInvalidValue;
  const std::lock_guard<std::mutex> lock(jaxlp::emulator::allowed_shared_mutex);
  jaxlp::emulator::allowed_shared[reinterpret_cast<void*>(kernel)] = value;
  return cudaSuccess;
}

template <typename... Params, typename... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  if (config->dynamicSmemBytes > jaxlp::emulator::AllowedShared(reinterpret_cast<void*>(kernel)))
    return cudaErrorInvalidConfiguration;
  const bool ran = jaxlp::emulator::RunGrid(config->gridDim.x, config->blockDim.x,
                                            config->dynamicSmemBytes, [&] { kernel(args...); });
  return ran ? cudaSuccess : cudaErrorLaunchFailure;
}

inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidValue) return "invalid argument";
  return error == cudaErrorLaunchFailure ? jaxlp::emulator::LastFault() : "invalid configuration";
}
