// The softmax kernels for a group of short rows.
#pragma once

#include "cc/loss/cpu_row_group.h"
#include "cc/loss/softmax/cpu_gradient.h"
#include "cc/loss/softmax/cpu_sums.h"

namespace jaxlp::cpu {
namespace {

// What the gradient of a loss needs to know of each row.
struct ShortRowSums {
  loss::Sums<M> sums;
  Vec top, shift;  // The largest u, and the finite value that the sums are measured from.
  Ints argmax;
  Vec pivot_target;
  Vec rest_around_label, label_logit;
};

JAXLP_INLINE void WriteSums(const RowGroup& group, const loss::SumArrays<float>& arrays,
                            const loss::Sums<M>& sums, Vec pivot_logit, Vec pivot_target) {
  loss::Reducers<M>::ForEach(loss::kAllSums, [&](auto reducer) JAXLP_INLINE_LAMBDA {
    group.Write(arrays.of[reducer.kSum], sums[reducer.kSum]);
  });
  group.Write(arrays.pivot_logit, pivot_logit);
  group.Write(arrays.pivot_target, pivot_target);
}

// Writes all results but `picked`.
template <bool kTangent>
ShortRowSums SumShortRows(const RowGroup& group, const loss::SumsArgs& args,
                          const loss::TangentArgs* tangents) {
  const loss::Softmax& softmax = args.softmax;
  const Sources sources = Sources::Of(softmax, tangents, group.Flat());
  SumsBlock<kTangent> flat, block;
  Floats weights;
  flat.set = block.set = softmax.Wanted();
  flat.length = group.Flat().length;
  block.length = group.IsEmpty() ? 0 : group.Classes() * kLanes;
  block.weights = nullptr;
  if (block.length > 0) {
    flat.Convert(softmax.rows, sources, /*needs_slopes=*/false);
    group.ToColumns(flat.u, block.u);
    if (kTangent) group.ToColumns(flat.du, block.du);
    if (ReadsMass(block.set)) group.ToColumns(flat.mass, block.mass);
    if (ReadsMass(block.set) && kTangent) group.ToColumns(flat.d_mass, block.d_mass);
    if ((block.set & ~loss::kTopSums) != 0) block.weights = group.ReadWeights(weights);
    block.WeighMass();
  }

  Vec top = M::Splat(-kInfinity);
  Ints argmax = Ints{} + kMaxInt32;
  for (int i = 0; i < block.length; i += kLanes) {
    const Vec u = Load(block.u.at + i);
    if (softmax.around_top) argmax = u > top ? Ints{} + i / kLanes : argmax;
    top = Max(top, u);
  }
  const Vec s = group.RowScale(),
            label_logit = group.Gather(block.u.at, group.Labels(), -kInfinity);
  Vec shift = M::AtLeast(top, kLowest);
  if (kTangent && tangents->given_max) shift = Max(shift, group.Read(tangents->given_max));

  const bool around_top = softmax.around_top && !args.report_around_label;
  const Ints pivot = around_top ? argmax : group.Labels();
  const auto at_pivot = [&](bool exists, const Floats& values) JAXLP_INLINE_LAMBDA {
    return exists ? group.Gather(values.at, pivot, 0) : Vec{};
  };
  const loss::Logit<Vec> logit = {group.IsClass(pivot) ? (around_top ? top : label_logit) : Vec{}};
  const Vec mass = at_pivot(ReadsMass(block.set), block.mass);

  loss::Sums<M> sums, d_sums;
  const auto take = [&](SumSet set, const auto& values, const auto& slopes) JAXLP_INLINE_LAMBDA {
    sums.Update(set, [&](auto reducer, Vec) JAXLP_INLINE_LAMBDA { return values[reducer.kSum]; });
    d_sums.Update(set, [&](auto reducer, Vec) JAXLP_INLINE_LAMBDA { return slopes[reducer.kSum]; });
  };
  block.SumSmoothing(sources, shift, s, take);
  group.ForEachAt(pivot, [&](int, int index) JAXLP_INLINE_LAMBDA { block.LeaveOut(index); });
  block.SumOthers(sources, shift, s, /*kept=*/nullptr, take);

  group.Write(args.max, shift);
  group.Write(args.argmax, argmax);
  WriteSums(group, args.sums, sums, logit.u, mass);
  if (kTangent) {
    WriteSums(group, tangents->tangents, d_sums, logit.UnlessMasked(at_pivot(true, block.du)),
              at_pivot(ReadsMass(block.set), block.d_mass));
  }
  Vec rest = sums[loss::kRest];
  if (around_top) rest = loss::RestAroundLabel<M>(rest, top, label_logit, s);
  return {sums, top, shift, argmax, mass, rest, label_logit};
}

// The gradient of the logits, but for the terms of picks.
void PullShortRows(const RowGroup& group, const loss::Softmax& softmax, Ints pivots, SumSet pulled,
                   const loss::Cotangents<M>& given, loss::Gradient gradient) {
  const Rows& rows = softmax.rows;
  Floats columns, weights_columns, targets;
  if (group.IsEmpty()) return group.WriteColumns(columns, gradient);
  loss::Cotangents<M> cotangents = given;
  cotangents.sums.Update(~pulled, [](auto, Vec) { return Vec{}; });

  group.ReadColumns(rows.dtype, rows.logits, columns);
  const float* weights =
      (pulled & ~loss::kTopSums) != 0 ? group.ReadWeights(weights_columns) : nullptr;
  const loss::Column<Vec> pivot = {group.Gather(columns.at, pivots, 0),
                                   weights ? group.Gather(weights, pivots, 0) : M::Splat(1)};
  Vec at_pivot;
  PullLoop loop;
  loss::WithShaper<M>(rows, [&](auto shape) {
    at_pivot = cotangents.OfAnyLogit(pulled, shape, pivot, /*is_pivot=*/true);
    loop = PullLoop::For<float, float, decltype(shape)>(pulled);
  });
  if (loop.reads_targets)
    group.ReadColumns(softmax.targets_dtype, HasTargets(pulled) ? softmax.targets : nullptr,
                      targets);
  const int length = Max(group.Classes() * kLanes, kShortestWrite);
  const Stream ahead = Stream::OfLogits(rows, group.Flat());
  loop.run(rows, cotangents, {length, columns.at, weights, targets.at, ahead}, columns.at);
  group.ForEachAt(
      pivots, [&](int lane, int index) JAXLP_INLINE_LAMBDA { columns.at[index] = at_pivot[lane]; });
  group.WriteColumns(columns, gradient);
}

}  // namespace
}  // namespace jaxlp::cpu
