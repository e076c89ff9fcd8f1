// Threads that share a span of memory: walking it in aligned packs, and merging what they found.
#pragma once

#include "cc/base/in_words.h"
#include "cc/cuda/launch.h"
#include "cc/cuda/pack.h"

namespace jaxlp::cuda {

__device__ inline uint4* DynamicShared() {
#ifdef __CUDACC__
  extern __shared__ uint4 dynamic_shared[];
  return dynamic_shared;
#else
  return static_cast<uint4*>(emulator::DynamicShared());
#endif
}

struct Team {
  uint32_t rank, size;
};

template <int N>
using Count = std::integral_constant<int, N>;

// How many elements precede `data`, as far as its alignment is concerned.
JAXLP_INLINE uint32_t PhaseOf(const void* data, uint32_t element_bytes) {
  const uint32_t address = AddressOf(data);
  return element_bytes == 2 ? address / 2 : address / 4;
}

// Visits elements [begin, end) of a row of T whose first element has this `PhaseOf`.
// `use(load(Count<N>, i), i)` covers N elements from i on: a pack in the aligned body,
// and one element before and after it. kInFlight loads start before the first use.
template <typename T, int kInFlight, typename Load, typename Use>
__device__ __forceinline__ void Walk(Team team, uint32_t phase, uint32_t begin, uint32_t end,
                                     Load load, Use use) {
  constexpr int N = kPackSize<T>;
  // Large teams start on a cache line, so that no warp's access straddles one more than it needs.
  const uint32_t alignment = team.size >= 64 ? 8 * N : N;
  const uint32_t length = end - begin;
  const uint32_t head = Min(-(phase + begin) & (alignment - 1), length);
  const uint32_t body = (length - head) / N * N;
  const uint32_t body_end = begin + head + body;
  const uint32_t stride = team.size * N;

#pragma unroll 1
  for (uint32_t first = begin + head + team.rank * N; first < body_end;
       first += kInFlight * stride) {
    decltype(load(Count<N>{}, 0)) loaded[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * stride < body_end) loaded[k] = load(Count<N>{}, first + k * stride);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * stride < body_end) use(loaded[k], first + k * stride);
    }
  }
#pragma unroll 1
  for (uint32_t edge = team.rank; edge < length - body; edge += team.size) {
    const uint32_t i = begin + (edge < head ? edge : edge + body);
    use(load(Count<1>{}, i), i);
  }
}

// Merges `value` over each group of `lanes` neighbours in a warp. All of them get the result.
template <typename T>
__device__ __forceinline__ void MergeInWarp(T& value, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    auto other = BitCast<InWords<T>>(value);
#pragma unroll
    for (uint32_t& word : other.words) word = __shfl_xor_sync(kWholeWarp, word, distance);
    value.Merge(other.Get());
  }
}

// The same for groups of up to a block, into the first warp of each. Every thread of the block
// calls it, with a barrier between two calls.
template <typename T>
__device__ __forceinline__ void MergeInBlock(T& value, int lanes) {
  __shared__ InWords<T> of_warp[kMaxThreads / kWarp];
  MergeInWarp(value, Min(lanes, kWarp));
  if (lanes <= kWarp) return;
  const int warp = threadIdx.x / kWarp, warps = lanes / kWarp;
  if (threadIdx.x % kWarp == 0) of_warp[warp].Set(value);
  __syncthreads();
  if ((warp & (warps - 1)) != 0) return;
  value = of_warp[warp + (threadIdx.x & (warps - 1))].Get();
  MergeInWarp(value, warps);
}

}  // namespace jaxlp::cuda
