// Cross-entropy on CUDA. Memory is the limit, so each kernel touches each logit once.
#include "cc/base/long_sum.h"
#include "cc/cuda/arithmetic.h"
#include "cc/cuda/kernels.h"
#include "cc/cuda/team.h"
#include "cc/loss/math.h"
#include "cc/loss/plan.h"

namespace jaxlp::cuda {
namespace {

using namespace loss;
using M = Arithmetic;

// This allows 64 registers a thread. With fewer the loops spill, and lose a fifth of their speed.
constexpr int kBlocksPerCore = 4;
// The capped tangent alone needs more, on Blackwell.
template <typename Partial, typename Shape>
constexpr bool kIsCappedTangent =
    std::is_same_v<Partial, PartialTangent> && std::is_same_v<Shape, Shaper<M, Shaping::kCapped>>;

// The row that this thread works on, which may lie past the last, and its place in the row's team.
struct Seat {
  uint32_t row, split;
  Team team;

  __device__ explicit Seat(const RowPlan& plan) {
    const uint32_t lanes = 1u << plan.lanes_log2, group = blockIdx.x / plan.splits;
    split = blockIdx.x - group * plan.splits;
    row = group * (kThreads >> plan.lanes_log2) + (threadIdx.x >> plan.lanes_log2);
    team = {split * lanes + (threadIdx.x & (lanes - 1)), plan.splits * lanes};
  }
};

// Columns [begin, end) of a row.
struct Stretch {
  uint32_t begin, end;
};

__device__ float WeightOf(const float* weights, uint32_t column) {
  return weights ? __ldg(weights + column) : 1.0f;
}

// If the label is among the N columns from `column` on, calls `visit` with its index there. The
// index is a constant in each call, which keeps the caller's arrays in registers.
template <int N, typename Visitor>
__device__ __forceinline__ void AtLabel(int32_t label, uint32_t column, Visitor visit) {
  const uint32_t index = label - column;
  if (index >= N) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i == index) visit(i);
  }
}

template <typename T, typename Shape>
__device__ PartialStatistics<M> Scan(const StatisticsArgs& args, Shape shape, const Seat& seat,
                                     int32_t label, Stretch stretch) {
  const Rows& rows = args.rows;
  const T* logits = static_cast<const T*>(rows.logits) + rows.Offset(seat.row);
  const float* weights = rows.Weights(seat.row);
  PartialStatistics<M> partial;
  Walk<T, kLoadsInFlight>(
      seat.team, rows.Offset(seat.row), stretch.begin, stretch.end,
      [&](auto n, uint32_t column) { return Pack<T, decltype(n)::value>::Load(logits + column); },
      [&](auto pack, uint32_t column) {
        constexpr int N = decltype(pack)::kSize;
        Floats<N> z = pack.Widen();
        float top = -kInfinity;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          z[i] = shape(z[i]).z;
          top = fmaxf(top, z[i]);
        }
        if (args.find_argmax && top >= partial.max) {
          int first = 0;
#pragma unroll
          for (int i = N - 1; i >= 0; --i) first = z[i] == top ? i : first;
          partial.OfferArgmax(top, column + first);
        }
        partial.RaiseMax(top);
        const float shift = partial.Shift();
        if (rows.smoothing) {
          float gap = 0;
          float pack_weight = 0;
#pragma unroll
          for (int i = 0; i < N; ++i) {
            const float weight = WeightOf(weights, column + i);
            gap = AddWeighted<M>(gap, weight, shift - z[i]);
            pack_weight += weight;
          }
          partial.gap += gap;
          partial.weight += pack_weight;
        }
        AtLabel<N>(label, column, [&](int i) {
          args.sums.label_logit[seat.row] = z[i];
          z[i] = -kInfinity;
        });
        float rest = M::Exp(z[0] - shift);
#pragma unroll
        for (int i = 1; i < N; ++i) rest += M::Exp(z[i] - shift);
        partial.rest += rest;
      });
  return partial;
}

template <typename T, int N>
struct Dual {
  static constexpr int kSize = N;
  Pack<T, N> primal, tangent;
};

template <typename T, typename Shape>
__device__ PartialTangent Scan(const TangentArgs& args, Shape shape, const Seat& seat,
                               int32_t label, Stretch stretch) {
  const Rows& rows = args.rows;
  const T* logits = static_cast<const T*>(rows.logits) + rows.Offset(seat.row);
  const T* tangent = static_cast<const T*>(args.tangent) + rows.Offset(seat.row);
  const float* weights = rows.Weights(seat.row);
  const float max = args.max[seat.row];
  PartialTangent partial;
  Walk<T, kLoadsInFlight / 2>(
      seat.team, rows.Offset(seat.row), stretch.begin, stretch.end,
      [&](auto n, uint32_t column) {
        constexpr int N = decltype(n)::value;
        return Dual<T, N>{Pack<T, N>::Load(logits + column), Pack<T, N>::Load(tangent + column)};
      },
      [&](auto dual, uint32_t column) {
        constexpr int N = decltype(dual)::kSize;
        Floats<N> z = dual.primal.Widen(), dz = dual.tangent.Widen();
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const auto logit = shape(z[i]);
          dz[i] = logit.slope * UnlessMasked(z[i], dz[i]);
          z[i] = logit.z;
        }
        if (rows.smoothing) {
          float gap = 0;
#pragma unroll
          for (int i = 0; i < N; ++i) gap = fmaf(-WeightOf(weights, column + i), dz[i], gap);
          partial.gap += gap;
        }
        AtLabel<N>(label, column, [&](int i) {
          args.sums.label_logit[seat.row] = dz[i];
          dz[i] = 0;
        });
        float rest = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) rest = fmaf(M::Exp(z[i] - max), dz[i], rest);
        partial.rest += rest;
      });
  return partial;
}

// This thread's part of a row, in stretches that give it one short chain of packs each.
template <typename T, typename Partial, typename Args, typename Shape>
__device__ Partial ScanRow(const Args& args, Shape shape, const Seat& seat, int32_t label) {
  // The total waits here, since the scan needs all registers.
  __shared__ WordsOf<Partial> totals[kThreads];
  const uint32_t classes = args.rows.Classes();
  const uint32_t length = seat.team.size * kPackSize<T> * kLongestChain;
  for (uint32_t begin = 0;; begin += length) {
    const uint32_t end = Min(begin + length, classes);
    Partial partial = Scan<T>(args, shape, seat, label, {begin, end});
    if (begin > 0) partial.Merge(BitCast<Partial>(totals[threadIdx.x]));
    if (end == classes) return partial;
    totals[threadIdx.x] = BitCast<WordsOf<Partial>>(partial);
  }
}

template <typename T, typename Partial, typename Args, typename Shape>
__global__ void __launch_bounds__(kThreads, (kBlocksPerCore - kIsCappedTangent<Partial, Shape>))
    ReduceRows(Args args, Shape shape, RowPlan plan) {
  const Seat seat(plan);
  const bool exists = seat.row < static_cast<uint32_t>(args.rows.count);
  const int32_t label = exists ? args.rows.labels[seat.row] : kSkipRow;
  Partial partial;
  if (label != kSkipRow) partial = ScanRow<T, Partial>(args, shape, seat, label);
  MergeInBlock(partial, 1 << plan.lanes_log2);
  if (plan.splits > 1) {
    if (threadIdx.x == 0) static_cast<Partial*>(args.scratch)[blockIdx.x] = partial;
  } else if (exists && seat.team.rank == 0) {
    partial.Write(args, seat.row, label);
  }
}

// One warp a row.
template <typename Partial, typename Args>
__global__ void __launch_bounds__(kWarp) MergeSplits(Args args, int32_t splits) {
  const Partial* partials = static_cast<const Partial*>(args.scratch) + blockIdx.x * splits;
  Partial partial;
  for (int split = threadIdx.x; split < splits; split += kWarp) partial.Merge(partials[split]);
  MergeInWarp(partial, kWarp);
  if (threadIdx.x == 0) partial.Write(args, blockIdx.x, args.rows.labels[blockIdx.x]);
}

template <typename T, typename Out, typename Shape>
__global__ void __launch_bounds__(kThreads, kBlocksPerCore)
    WriteGradient(GradientArgs args, Shape shape, RowPlan plan) {
  const Rows& rows = args.rows;
  const Seat seat(plan);
  if (seat.row >= static_cast<uint32_t>(rows.count)) return;
  const int64_t offset = rows.Offset(seat.row);
  const T* logits = static_cast<const T*>(rows.logits) + offset;
  Out* gradient = static_cast<Out*>(args.gradient) + offset;
  const float* weights = rows.Weights(seat.row);
  const int32_t label = rows.labels[seat.row];
  const float max = args.max[seat.row];
  const float per_rest = args.cotangents.rest[seat.row];
  const float per_label = args.cotangents.label_logit[seat.row];
  const float per_gap = args.cotangents.gap[seat.row];
  const int32_t live = label == kSkipRow ? 0 : rows.Classes();

  Walk<Out, kLoadsInFlight * sizeof(Out) / sizeof(T)>(
      seat.team, offset, 0, live,
      [&](auto n, uint32_t column) { return Pack<T, decltype(n)::value>::Load(logits + column); },
      [&](auto pack, uint32_t column) {
        constexpr int N = decltype(pack)::kSize;
        Floats<N> x = pack.Widen(), slope, dz;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const auto logit = shape(x[i]);
          slope[i] = logit.slope;
          dz[i] = per_rest * M::Exp(logit.z - max);
        }
        AtLabel<N>(label, column, [&](int i) { dz[i] = per_label; });
        if (rows.smoothing) {
#pragma unroll
          for (int i = 0; i < N; ++i) dz[i] = fmaf(-per_gap, WeightOf(weights, column + i), dz[i]);
        }
#pragma unroll
        for (int i = 0; i < N; ++i) dz[i] *= slope[i];
        Pack<Out, N>::Round(dz).Store(gradient + column);
      });
  if (live == rows.width) return;
  Walk<Out, 1>(
      seat.team, offset, live, rows.width,
      [](auto n, uint32_t) { return Pack<Out, decltype(n)::value>{}; },
      [&](auto zeros, uint32_t column) { zeros.Store(gradient + column); });
}

template <typename Partial, typename Args>
void Reduce(Queue& queue, const Args& args) {
  const Rows& rows = args.rows;
  const RowPlan plan = PlanReduction(rows.count, int64_t{rows.classes} * SizeOf(rows.dtype));
  WithTypeAndShaper<M>(rows, [&](auto type, auto shape) {
    queue.Launch(ReduceRows<decltype(type), Partial, Args, decltype(shape)>, plan.blocks, kThreads,
                 args, shape, plan);
  });
  if (plan.splits > 1)
    queue.Launch(MergeSplits<Partial, Args>, rows.count, kWarp, args, plan.splits);
}

}  // namespace

void Run(Queue& queue, const StatisticsArgs& args) { Reduce<PartialStatistics<M>>(queue, args); }

void Run(Queue& queue, const TangentArgs& args) { Reduce<PartialTangent>(queue, args); }

void Run(Queue& queue, const GradientArgs& args) {
  const Rows& rows = args.rows;
  const RowPlan plan = PlanGradient(rows.count, int64_t{rows.width} * SizeOf(rows.dtype));
  WithTypesAndShaper<M>(args, [&](auto type, auto out, auto shape) {
    queue.Launch(WriteGradient<decltype(type), decltype(out), decltype(shape)>, plan.blocks,
                 kThreads, args, shape, plan);
  });
}

}  // namespace jaxlp::cuda
