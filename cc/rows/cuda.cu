// The embedding kernels that handle each slot by itself, on CUDA.
#include <cmath>

#include "cc/base/long_sum.h"
#include "cc/cuda/kernels.h"
#include "cc/cuda/team.h"
#include "cc/rows/cuda_tile.h"

namespace jaxlp::cuda {
namespace {

using namespace rows;

template <typename In, typename Out, int N>
__global__ void __launch_bounds__(kThreads) GatherRows(GatherArgs args) {
  const FlatTile tile(blockIdx.x, args.from.width / N);
  const uint32_t slots = args.slots;
  int32_t rows[kPacksPerThread];
  Pack<In, N> packs[kPacksPerThread];
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) rows[k] = args.from.Row(Min(tile[k].row, slots - 1));
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    packs[k] = Pack<In, N>::Filled(rows[k] == kBadId ? args.bad_value : 0);
    if (rows[k] >= 0) packs[k] = Pack<In, N>::Load(args.from.At<In>(rows[k]) + tile[k].pack * N);
  }
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    if (tile[k].row < slots)
      packs[k].template Cast<Out>().Store(static_cast<Out*>(args.out) + tile[k].index * N);
  }
}

struct Total {
  float value;
  __device__ void Merge(Total other) { value += other.value; }
};

template <typename Left, typename Right, int N>
__global__ void __launch_bounds__(kThreads) DotRows(DotArgs args, int lanes_log2) {
  const uint32_t lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1);
  const uint32_t slot = blockIdx.x * (kThreads >> lanes_log2) + (threadIdx.x >> lanes_log2);
  const bool exists = slot < static_cast<uint32_t>(args.slots);
  const int32_t a = exists ? args.left.Row(slot) : kPadding,
                b = exists ? args.right.Row(slot) : kPadding;
  const uint32_t width = a >= 0 && b >= 0 ? args.left.width : 0;
  Total total = {};
  float recent = 0;
#pragma unroll 2
  for (uint32_t column = lane * N; column < width; column += lanes * N) {
    const Floats<N> x = Pack<Left, N>::Load(args.left.At<Left>(a) + column).Widen();
    const Floats<N> y = Pack<Right, N>::Load(args.right.At<Right>(b) + column).Widen();
#pragma unroll
    for (int i = 0; i < N; ++i) recent = fmaf(x[i], y[i], recent);
    Carry(total.value, recent);
  }
  MergeInWarp(total, lanes);
  if (exists && lane == 0) args.out[slot] = total.value;
}

}  // namespace

void Run(Queue& queue, const GatherArgs& args) {
  WithTypesAndPackSize(
      args.from.dtype, args.out_dtype, args.from.width, [&](auto in, auto out, auto n) {
        constexpr int N = decltype(n)::value;
        const int64_t blocks =
            BlocksForPacks(int64_t{args.slots} * (args.from.width / N), kThreads);
        queue.Launch(GatherRows<decltype(in), decltype(out), N>, blocks, kThreads, args);
      });
}

void Run(Queue& queue, const DotArgs& args) {
  WithTypesAndPackSize(args.left.dtype, args.right.dtype, args.left.width,
                       [&](auto left, auto right, auto n) {
                         constexpr int N = decltype(n)::value;
                         const DotPlan plan = PlanDot(args.slots, args.left.width / N);
                         queue.Launch(DotRows<decltype(left), decltype(right), N>, plan.blocks,
                                      kThreads, args, plan.lanes_log2);
                       });
}

}  // namespace jaxlp::cuda
