// The softmax kernels that read arrays beside the logits: soft targets, tangents around the top and
// the curvature. One kernel serves all types.
#include "cc/cuda/kernels.h"
#include "cc/loss/softmax/cuda_mixed.h"
#include "cc/loss/softmax/cuda_mixed_passes.h"

namespace jaxlp::cuda {
namespace {

// Every thread of the block calls it. `results` are `args` or `*tangents`.
template <bool kTangent, typename Results>
__device__ __forceinline__ void FindSums(const SumsArgs& args, const TangentArgs* tangents,
                                         const Results& results, const Shaper<M>& shaper,
                                         const RowPlan& plan) {
  const Rows& rows = args.softmax.rows;
  const Seat seat(plan);
  WritePicks(args, tangents, seat);
  MixedTotal<kTangent> total = {1};
  if (seat.IsKept(rows)) total = Scan<kTangent>(args, tangents, shaper, seat);
  const bool has_total = MergeTeam(total, rows, seat, plan, args.scratch);
  if (has_total && seat.team.rank == 0) total.Write(results, seat.row);
}

// From the sums that have been written.
__device__ __forceinline__ Cotangents<M> CotangentsOfRow(const WithGradientArgs& args,
                                                         uint32_t row) {
  const Rows& rows = args.primal.softmax.rows;
  const SumArrays<float>& written = args.primal.sums;
  Sums<M> sums;
  sums[kRest] = written.of[kRest][row];
  sums[kTargetMass] = written.of[kTargetMass][row];
  const float top = args.primal.argmax[row] == kMaxInt32 ? -kInfinity : args.primal.max[row];
  auto cotangents = CotangentsOfTargets(FactorsAt(args.factors, row), rows.RowScale(row), top,
                                        written.pivot_target[row], sums);
  if (!rows.smoothing) cotangents.sums[kGap] = 0;
  return cotangents;
}

// The sums if it `finds_sums`, and then the gradient unless its data is null. A launch may do both
// only if no blocks share a row. The second pass finds the rows in L1 or L2.
__global__ void __launch_bounds__(kColumnThreads, 1)
    SoftTargetRows(WithGradientArgs args, bool finds_sums, Shaper<M> shaper, RowPlan plan) {
  const Softmax& softmax = args.primal.softmax;
  if (finds_sums) FindSums<false>(args.primal, nullptr, args.primal, shaper, plan);
  if (!args.gradient.data) return;
  __syncthreads();

  const Seat seat(plan);
  if (!seat.Exists(softmax.rows)) return;
  constexpr SumSet kPulled = kPlainSums | Only(kGap) | kTargetSums;
  const Cotangents<M> cotangents = CotangentsOfRow(args, seat.row);
  const auto of = [&](auto shape, float x, float weight, float target, bool is_pivot) {
    return cotangents.OfAnyLogit(kPulled, shape, {x, weight, target}, is_pivot);
  };
  MapClasses(softmax.rows, LikeTargets(softmax, softmax.targets, seat.row),
             args.primal.argmax[seat.row], args.gradient, shaper, seat, of, AmendNothing());
}

__global__ void __launch_bounds__(kThreads, 2)
    MixedTangent(TangentArgs args, Shaper<M> shaper, RowPlan plan) {
  FindSums<true>(args.primal, &args, args, shaper, plan);
}

template <bool kOfTargets, bool kPicks = false>
__global__ void __launch_bounds__(kThreads, kPicks ? 2 : 3)
    MixedGradient(GradientArgs args, Shaper<M> shaper, RowPlan plan) {
  const Softmax& softmax = args.softmax;
  const Seat seat(plan);
  if (!seat.Exists(softmax.rows)) return;
  const auto cotangents = ReadCotangents<kAllSums>(args, args.cotangents, seat.row);
  const auto of = [&](auto shape, float x, float weight, float target, bool is_pivot) {
    return kOfTargets ? cotangents.OfTarget(kAllSums, shape, {x, weight, target}, is_pivot)
                      : cotangents.OfAnyLogit(kAllSums, shape, {x, weight, target}, is_pivot);
  };
  const auto amend = [&](auto columns, ColumnValues& values) {
    if constexpr (kPicks) PullPicks(args, seat.row, columns, values);
  };
  MapClasses(softmax.rows, LikeTargets(softmax, softmax.targets, seat.row),
             softmax.rows.labels[seat.row], args.gradient, shaper, seat, of, amend);
}

__global__ void __launch_bounds__(kThreads, 3)
    CurvatureRows(CurvatureArgs args, Shaper<M> shaper, RowPlan plan) {
  constexpr SumSet kSet = kPlainSums | Only(kGap);
  const Rows& rows = args.primal.softmax.rows;
  const Seat seat(plan);
  if (!seat.Exists(rows)) return;
  const auto cotangents = ReadCotangents<kSet>(args.primal, args.primal.cotangents, seat.row);
  const auto moved = ReadCotangents<kSet>(args.primal, args.cotangent_tangents, seat.row);
  const auto of = [&](auto shape, float x, float weight, float dx, bool is_pivot) {
    return cotangents.Curvature(kSet, shape, {x, weight, /*target=*/0, dx}, is_pivot, moved);
  };
  MapClasses(rows, LikeLogits(rows, args.tangent, seat.row), rows.labels[seat.row],
             args.primal.gradient, shaper, seat, of, AmendNothing());
}

template <bool kTangent>
RowPlan PlanSums(const SumsArgs& args) {
  const Rows& rows = args.softmax.rows;
  return PlanReduction(ChosenTuning(), ColumnExtent(rows, rows.classes),
                       TotalsIn<MixedTotal<kTangent>>(args.scratch));
}

RowPlan PlanMap(const Rows& rows) {
  return PlanGradient(ChosenTuning(), ColumnExtent(rows, rows.width));
}

}  // namespace

void RunMixed(Queue& queue, const SumsArgs& args) {
  const RowPlan plan = PlanSums<false>(args);
  Launch(queue, SoftTargetRows, plan, WithGradientArgs{args}, /*finds_sums=*/true,
         Shaper<M>(args.softmax.rows));
  LaunchMerge<MixedTotal<false>>(queue, RowWriter<SumsArgs>{args}, args.scratch, plan);
}

void RunMixed(Queue& queue, const WithGradientArgs& args) {
  const Rows& rows = args.primal.softmax.rows;
  const RowPlan plan =
      PlanFusedColumns(ChosenTuning(), ColumnExtent(rows, rows.width, /*arrays=*/2),
                       TotalsIn<MixedTotal<false>>(args.primal.scratch));
  if (plan.splits == 1)
    return Launch(queue, SoftTargetRows, plan, args, /*finds_sums=*/true, Shaper<M>(rows));
  RunMixed(queue, args.primal);
  Launch(queue, SoftTargetRows, PlanMap(rows), args, /*finds_sums=*/false, Shaper<M>(rows));
}

void RunMixed(Queue& queue, const TangentArgs& args) {
  const RowPlan plan = PlanSums<true>(args.primal);
  Launch(queue, MixedTangent, plan, args, Shaper<M>(args.primal.softmax.rows));
  LaunchMerge<MixedTotal<true>>(queue, RowWriter<TangentArgs>{args}, args.primal.scratch, plan);
}

void RunMixed(Queue& queue, const GradientArgs& args) {
  const Rows& rows = args.softmax.rows;
  const auto kernel = args.of_targets ? MixedGradient<true> : MixedGradient<false>;
  Launch(queue, kernel, PlanMap(rows), args, Shaper<M>(rows));
}

void RunMixedWithPicks(Queue& queue, const GradientArgs& args) {
  const Rows& rows = args.softmax.rows;
  Launch(queue, MixedGradient</*kOfTargets=*/false, /*kPicks=*/true>, PlanMap(rows), args,
         Shaper<M>(rows));
}

void Run(Queue& queue, const CurvatureArgs& args) {
  const Rows& rows = args.primal.softmax.rows;
  Launch(queue, CurvatureRows, PlanMap(rows), args, Shaper<M>(rows));
}

}  // namespace jaxlp::cuda
