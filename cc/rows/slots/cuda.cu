// The embedding kernels that handle each slot by itself, on CUDA.
#include <cmath>

#include "cc/base/long_sum.h"
#include "cc/cuda/kernels.h"
#include "cc/rows/cuda_tile.h"
#include "cc/rows/math.h"

namespace jaxlp::cuda {
namespace {

using namespace rows;

template <typename In, int N>
__global__ void __launch_bounds__(kThreads) GatherRows(GatherArgs args, FlatRows packs) {
  const Side& from = args.from;
  const uint32_t slots = args.slots;
  Place places[kPacksPerThread];
  int32_t rows[kPacksPerThread];
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    places[k] = k == 0 ? packs.First(blockIdx.x) : packs.Next(places[k - 1]);
    rows[k] = from.RowInMatrix(__ldg(from.ids + Min(places[k].row, slots - 1)));
  }
  if (from.IsStack()) {
#pragma unroll
    for (int k = 0; k < kPacksPerThread; ++k) {
      if (rows[k] >= 0) rows[k] += from.FirstRow(Min(places[k].row, slots - 1));
    }
  }
  Pack<In, N> loaded[kPacksPerThread];
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    loaded[k] = Pack<In, N>::Filled(rows[k] == kBadId ? args.bad_value : 0);
    if (rows[k] >= 0) loaded[k] = LoadFrom<In, N>(from, rows[k], places[k].pack * N);
  }
  WithTypeOnDevice(args.out_dtype, [&](auto out) {
    using Out = decltype(out);
#pragma unroll
    for (int k = 0; k < kPacksPerThread; ++k) {
      if (places[k].row < slots)
        loaded[k].template Cast<Out>().Store(static_cast<Out*>(args.out) + places[k].index * N);
    }
  });
}

template <typename Left, int N>
__global__ void __launch_bounds__(kThreads) DotRows(DotArgs args, int lanes_log2) {
  const RowTeam team(lanes_log2);
  const uint32_t slot = team.index;
  const bool exists = slot < static_cast<uint32_t>(args.slots);
  const int32_t a = exists ? args.left.Row(slot) : kPadding;
  const int32_t b = exists ? args.right.Row(slot) : kPadding;
  const uint32_t width = a >= 0 && b >= 0 ? args.left.width : 0;
  float total = 0;
  WithTypeOnDevice(args.right.dtype, [&](auto right) {
    using Right = decltype(right);
    float recent = 0;
#pragma unroll(std::is_same_v<Left, AnyCode> ? 1 : 2)  // Two turns of that would spill.
    for (uint32_t column = team.lane * N; column < width; column += team.lanes * N) {
      const Floats<N> x = LoadFrom<Left, N>(args.left, a, column).Widen();
      const Floats<N> y = LoadFrom<Right, N>(args.right, b, column).Widen();
#pragma unroll
      for (int i = 0; i < N; ++i) recent = fmaf(x[i], y[i], recent);
      Carry(total, recent);
    }
  });
  total = team.Sum(total);
  if (exists && team.lane == 0) args.out[slot] = total;
}

template <typename In, int N>
__global__ void __launch_bounds__(kThreads) FindShrinks(ShrinkArgs args, int lanes_log2) {
  const RowTeam team(lanes_log2);
  const bool exists = team.index < static_cast<uint32_t>(args.slots);
  const int32_t row = exists ? args.from.Row(team.index) : kPadding;
  const uint32_t width = row >= 0 ? args.from.width : 0;
  const double squares = team.Sum(SumOfSquares([&](float unit) {
    float total = 0;
    float recent = 0;
#pragma unroll 2
    for (uint32_t column = team.lane * N; column < width; column += team.lanes * N) {
      const Floats<N> x = LoadFrom<In, N>(args.from, row, column).Widen();
#pragma unroll
      for (int i = 0; i < N; ++i) recent = fmaf(x[i] * unit, x[i] * unit, recent);
      Carry(total, recent);
    }
    return total;
  }));
  if (exists && team.lane == 0) args.out[team.index] = ShrinkOf(squares, args.max_norm);
}

}  // namespace

void Run(Queue& queue, const GatherArgs& args) {
  if (args.from.width == 0) return;
  const PackSizes sizes = PackSizes(args.from).And(args.out, SizeOf(args.out_dtype));
  WithSourceAndPackSize(args.from, sizes, [&](auto in, auto n) {
    constexpr int N = decltype(n)::value;
    const int32_t packs_per_row = args.from.width / N;
    const int64_t blocks = BlocksForPacks(int64_t{args.slots} * packs_per_row, kThreads);
    queue.Launch(GatherRows<decltype(in), N>, blocks, kThreads, args,
                 FlatRows(packs_per_row, kThreads));
  });
}

void Run(Queue& queue, const DotArgs& args) {
  WithSourceAndPackSize(args.left, PackSizes(args.left).And(args.right), [&](auto left, auto n) {
    constexpr int N = decltype(n)::value;
    const TeamPlan plan = PlanTeams(args.slots, args.left.width / N, /*packs_per_lane=*/2);
    queue.Launch(DotRows<decltype(left), N>, plan.blocks, kThreads, args, plan.lanes_log2);
  });
}

void Run(Queue& queue, const ShrinkArgs& args) {
  WithSourceAndPackSize(args.from, PackSizes(args.from), [&](auto in, auto n) {
    constexpr int N = decltype(n)::value;
    const TeamPlan plan = PlanTeams(args.slots, args.from.width / N, /*packs_per_lane=*/4);
    queue.Launch(FindShrinks<decltype(in), N>, plan.blocks, kThreads, args, plan.lanes_log2);
  });
}

}  // namespace jaxlp::cuda
