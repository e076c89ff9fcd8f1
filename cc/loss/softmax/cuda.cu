// The softmax kernels that most programs run. Each reads the logits from memory once, in packs.
#include "cc/cuda/kernels.h"
#include "cc/loss/softmax/cuda_mixed.h"
#include "cc/loss/softmax/cuda_passes.h"

namespace jaxlp::cuda {
namespace {

// This allows 64 registers a thread. With fewer the loops spill, and lose a fifth of their speed.
constexpr int kBlocksPerCore = kMaxThreads / kThreads;

constexpr SumSet kFusedPulls = kPlainSums | Only(kGap);
using FusedCotangents = Cotangents<M, kFusedPulls>;

template <typename RowTotal>
__device__ __forceinline__ FusedCotangents Finish(const WithGradientArgs& args,
                                                  const RowTotal& total, int32_t row, bool writes) {
  const Rows& rows = args.primal.softmax.rows;
  const float label_logit = LabelLogit<M>(rows, row);
  if (writes) WriteRow(args.primal, row, total.partial, label_logit);
  if (!args.gradient.data) return {};
  auto cotangents = CotangentsOf<M, kFusedPulls>(args, row, total.partial, label_logit);
  if (!rows.smoothing) cotangents.sums[kGap] = 0;
  return cotangents;
}

// Writes the row's sums. If a gradient is wanted, the team's first warp returns its cotangents.
template <typename T, SumSet kBase>
__device__ __forceinline__ FusedCotangents FindSums(const WithGradientArgs& args,
                                                    const Shaper<M>& shaper, const Seat& seat,
                                                    const RowPlan& plan) {
  const Rows& rows = args.primal.softmax.rows;
  Total<kBase, false> total = {1};
  if (seat.IsKept(rows))
    total = Scan<T, kBase>(rows, shaper, seat, HeldRounds<T>(plan.held_rounds));
  const Seat unshared = Seat::Unshared(plan);
  if (!MergeTeam(total, rows, unshared, plan, args.primal.scratch)) return {};
  return Finish(args, total, unshared.row, /*writes=*/unshared.team.rank == 0);
}

// The sums, and then the gradient unless its data is null, as it is if blocks share rows.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    SoftmaxRows(WithGradientArgs args, Shaper<M> shaper, RowPlan plan) {
  const Rows& rows = args.primal.softmax.rows;
  WritePicks(args.primal, nullptr, Seat(plan));
  FusedCotangents cotangents = args.primal.softmax.around_top
                                   ? FindSums<T, kTopSums>(args, shaper, Seat(plan), plan)
                                   : FindSums<T, kPlainSums>(args, shaper, Seat(plan), plan);
  if (!args.gradient.data) return;

  const Seat seat = Seat::Unshared(plan);
  __shared__ InWords<FusedCotangents> of_team[kMaxThreads / kWarp];
  const bool spans_warps = seat.team.size > kWarp;
  const uint32_t team = threadIdx.x >> plan.lanes_log2;
  if (spans_warps && seat.team.rank == 0) of_team[team].Set(cotangents);
  __syncthreads();  // Until here, the label and the picks may still be read.
  if (spans_warps) cotangents = of_team[team].Get();
  WriteZeros<T>(rows, seat, args.gradient);
  if (!seat.IsKept(rows)) return;
  WriteClasses<T>(cotangents, rows, shaper, seat, HeldRounds<T>(plan.held_rounds), args.gradient);
}

// It needs more registers, and makes up for its fewer threads with more loads.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerCore - 1)
    TangentRows(TangentArgs args, Shaper<M> shaper, RowPlan plan) {
  const Rows& rows = args.primal.softmax.rows;
  const Seat seat(plan);
  Total<kPlainSums, true> total = {1};
  if (seat.IsKept(rows)) total = Scan<T>(args, shaper, seat);
  const bool has_total = MergeTeam(total, rows, seat, plan, args.primal.scratch);
  if (has_total && seat.team.rank == 0) total.Write(args, seat.row);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerCore)
    GradientRows(GradientArgs args, Shaper<M> shaper, RowPlan plan) {
  const Rows& rows = args.softmax.rows;
  const Seat seat(plan);
  WriteZeros<T>(rows, seat, args.gradient);
  if (!seat.IsKept(rows)) return;
  const auto cotangents = ReadCotangents<kTopSums | Only(kGap)>(args, args.cotangents, seat.row);
  WriteClasses(cotangents, rows, shaper, seat, HeldRounds<T>(0), args.gradient);
}

// Writes the picked elements again, with all their terms. One thread a pick.
__global__ void __launch_bounds__(kThreads) GradientOfPicks(GradientArgs args) {
  const Rows& rows = args.softmax.rows;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / args.softmax.picks_per_row;
  if (row >= rows.count || rows.Skips(row)) return;
  PullPicked<M>(args, row, index % args.softmax.picks_per_row, [&](int32_t column, float value) {
    Store<float>(args.gradient, rows.Offset(row) + column, Floats<1>{value});
  });
}

// Finishes a row that blocks shared. Its cotangents wait in the scratch for a second pass.
struct Handover {
  static constexpr int kArrays = 4;
  WithGradientArgs args;
  float *max, *rest, *gap, *pivot_logit;

  template <typename RowTotal>
  __device__ void operator()(const RowTotal& total, int32_t row) const {
    const FusedCotangents cotangents = Finish(args, total, row, /*writes=*/true);
    max[row] = cotangents.max;
    rest[row] = cotangents.sums[kRest];
    gap[row] = cotangents.sums[kGap];
    pivot_logit[row] = cotangents.pivot_logit;
  }

  GradientArgs SecondPass() const {
    GradientArgs second = {{args.primal.softmax.rows}, max};
    second.cotangents.of[kRest] = rest;
    second.cotangents.of[kGap] = gap;
    second.cotangents.pivot_logit = pivot_logit;
    second.gradient = args.gradient;
    return second;
  }
};

template <SumSet kBase>
void RunSoftmax(Queue& queue, const WithGradientArgs& args) {
  using RowTotal = Total<kBase, false>;
  const Rows& rows = args.primal.softmax.rows;
  const RowScratch scratch = args.primal.scratch;
  constexpr int kBytesInScratch = sizeof(RowTotal) + Handover::kArrays * sizeof(float);
  const Totals totals = {sizeof(RowTotal), scratch.bytes / kBytesInScratch};
  const RowPlan plan = args.gradient.data
                           ? PlanFused(ChosenTuning(), ExtentOf(rows, rows.width), totals,
                                       queue.SharedBytesPerCore())
                           : PlanReduction(ChosenTuning(), ExtentOf(rows, rows.classes), totals);
  const WithGradientArgs first_pass = plan.splits > 1 ? WithGradientArgs{args.primal} : args;
  WithType(rows.dtype, [&](auto type) {
    Launch(queue, SoftmaxRows<decltype(type)>, plan, first_pass, Shaper<M>(rows));
  });
  if (plan.splits == 1) return;

  float* spare = reinterpret_cast<float*>(static_cast<RowTotal*>(scratch.data) + plan.blocks);
  const auto array = [&](int index) { return spare + index * rows.count; };
  const Handover handover = {args, array(0), array(1), array(2), array(3)};
  LaunchMerge<RowTotal>(queue, handover, scratch, plan);
  if (args.gradient.data) Run(queue, handover.SecondPass());
}

}  // namespace

void Run(Queue& queue, const WithGradientArgs& args) {
  if (args.primal.softmax.targets) return RunMixed(queue, args);
  args.primal.softmax.around_top ? RunSoftmax<kTopSums>(queue, args)
                                 : RunSoftmax<kPlainSums>(queue, args);
}

void Run(Queue& queue, const SumsArgs& args) {
  args.softmax.targets ? RunMixed(queue, args) : Run(queue, WithGradientArgs{args});
}

void Run(Queue& queue, const TangentArgs& args) {
  if (args.primal.softmax.around_top) return RunMixed(queue, args);
  using RowTotal = Total<kPlainSums, true>;
  const Rows& rows = args.primal.softmax.rows;
  const RowScratch scratch = args.primal.scratch;
  Extent extent = ExtentOf(rows, rows.classes);
  extent.round_bytes = kTangentPacks * kPackBytes;
  const RowPlan plan = PlanReduction(ChosenTuning(), extent, TotalsIn<RowTotal>(scratch));
  WithType(rows.dtype, [&](auto type) {
    Launch(queue, TangentRows<decltype(type)>, plan, args, Shaper<M>(rows));
  });
  LaunchMerge<RowTotal>(queue, RowWriter<TangentArgs>{args}, scratch, plan);
}

void Run(Queue& queue, const GradientArgs& args) {
  const Rows& rows = args.softmax.rows;
  const bool pulls_picks = args.cotangents.picked && !args.of_targets;
  const void* gradient = args.gradient.data;
  // `GradientOfPicks` would read what the first launch has overwritten.
  if (pulls_picks && (gradient == rows.logits || gradient == args.softmax.targets))
    return RunMixedWithPicks(queue, args);
  if (args.softmax.targets) {
    RunMixed(queue, args);
  } else {
    const RowPlan plan = PlanGradient(ChosenTuning(), ExtentOf(rows, rows.width));
    WithType(rows.dtype, [&](auto type) {
      Launch(queue, GradientRows<decltype(type)>, plan, args, Shaper<M>(rows));
    });
  }
  if (!pulls_picks) return;
  const int64_t picks = int64_t{rows.count} * args.softmax.picks_per_row;
  queue.Launch(GradientOfPicks, CeilDiv(picks, kThreads), kThreads, args);
}

}  // namespace jaxlp::cuda
