// The loops that write part of a row of a gradient, or of its tangent.
#pragma once

#include "cc/loss/cpu_blocks.h"
#include "cc/loss/partial.h"

namespace jaxlp::cpu {
namespace {

using loss::SumSet;
using Cotangents = loss::Cotangents<Scalar>;

JAXLP_INLINE loss::Cotangents<M> InEachLane(const Cotangents& of_row) {
  loss::Cotangents<M> lanes = {M::Splat(of_row.max), M::Splat(of_row.s)};
  lanes.sums.Update(loss::kAllSums, [&](auto reducer, Vec) JAXLP_INLINE_LAMBDA {
    return M::Splat(of_row.sums[reducer.kSum]);
  });
  return lanes;
}

JAXLP_INLINE Cotangents InLane(const loss::Cotangents<M>& lanes, int lane) {
  Cotangents of_row = {lanes.max[lane], lanes.s[lane], {}, lanes.pivot_logit[lane]};
  of_row.sums.Update(loss::kAllSums, [&](auto reducer, float) JAXLP_INLINE_LAMBDA {
    return lanes.sums[reducer.kSum][lane];
  });
  return of_row;
}

template <typename Out>
JAXLP_INLINE void StoreOne(Out* to, float value) {
  const Stored<Out> rounded = Round(Out{}, M::Splat(value));
  memcpy(to, &rounded, sizeof(Out));
}

// Writes `usual(index, count)` for each vector of a span's classes, `of_pivot(index)` for its pivot
// and zeros elsewhere. `out` is at the span's first column, and may be what the functions read.
template <typename Out, typename Usual, typename OfPivot>
JAXLP_INLINE void WriteSpan(const Rows& rows, Span span, Out* out, Usual usual, OfPivot of_pivot) {
  const Span live = span.Live(rows);
  const int32_t pivot = rows.labels[span.row];
  const float at_pivot = live.Holds(pivot) ? of_pivot(pivot - span.begin) : 0;
  WriteVectors(out, live.length, usual);
  if (live.Holds(pivot)) StoreOne(out + (pivot - span.begin), at_pivot);
  if (live.length < span.length)
    memset(out + live.length, 0, (span.length - live.length) * sizeof(Out));
}

// The same shaper on one float.
template <template <typename> typename Shape>
JAXLP_INLINE Shape<Scalar> ScalarShaper(const Shape<M>&, const Rows& rows) {
  return Shape<Scalar>(rows);
}

// The gradient of the logits, but for the terms of picks. The pointers are at the span's first
// column, and `targets` is read only for a set that has their sums.
template <typename T, typename Out, typename Shape>
void WriteGradient(const Rows& rows, SumSet pulled, const Cotangents& cotangents, Span span,
                   const void* logits_data, const float* targets, void* gradient) {
  const T* logits = static_cast<const T*>(logits_data);
  const float* weights = span.Weights(rows);
  const Shape shape(rows);
  const loss::Cotangents<M> lanes = InEachLane(cotangents);
  const auto write = [&](SumSet set) JAXLP_INLINE_LAMBDA {
    const bool has_targets = (set & loss::kTargetSums) != 0;
    WriteSpan(
        rows, span, static_cast<Out*>(gradient),
        [&](int64_t i, auto count) JAXLP_INLINE_LAMBDA {
          Prefetch(logits + i, kPrefetchBytes);
          return lanes.OfLogit(set, shape,
                               {Load(logits + i, count), WeightsAt(weights, i, count),
                                has_targets ? Load(targets + i) : Vec{}});
        },
        [&](int64_t i) JAXLP_INLINE_LAMBDA {
          const loss::Column<float> column = {ElementAt(DTypeOf(T{}), logits, i),
                                              weights ? weights[i] : 1};
          return cotangents.OfSpecialLogit(set, ScalarShaper(shape, rows), column,
                                           /*is_pivot=*/true);
        });
  };
  pulled == loss::kPlainSums ? write(loss::kPlainSums) : write(pulled);
}

template <typename T, typename Out, typename Shape>
void WriteCurvature(const loss::CurvatureArgs& args, Span span) {
  const Rows& rows = args.primal.softmax.rows;
  const int64_t offset = rows.Offset(span.row) + span.begin;
  const T* logits = static_cast<const T*>(rows.logits) + offset;
  const T* tangent = static_cast<const T*>(args.tangent) + offset;
  const float* weights = span.Weights(rows);
  const Shape shape(rows);
  const SumSet set = loss::kPlainSums | (rows.smoothing ? loss::kSmoothingSums : 0);
  const auto primal = Cotangents::Read(args.primal.cotangents, rows, args.primal.max, span.row);
  const auto moved = Cotangents::Read(args.cotangent_tangents, rows, args.primal.max, span.row);
  const loss::Cotangents<M> primal_lanes = InEachLane(primal), moved_lanes = InEachLane(moved);
  WriteSpan(
      rows, span, static_cast<Out*>(args.primal.gradient.data) + offset,
      [&](int64_t i, auto count) JAXLP_INLINE_LAMBDA {
        Prefetch(logits + i, kPrefetchBytes);
        Prefetch(tangent + i, kPrefetchBytes);
        const loss::Column<Vec> column = {Load(logits + i, count), WeightsAt(weights, i, count),
                                          Vec{}, Load(tangent + i, count)};
        return primal_lanes.Curvature(set, shape, column, /*is_pivot=*/false, moved_lanes);
      },
      [&](int64_t i) JAXLP_INLINE_LAMBDA {
        const loss::Column<float> column = {ElementAt(DTypeOf(T{}), logits, i),
                                            weights ? weights[i] : 1, 0,
                                            ElementAt(DTypeOf(T{}), tangent, i)};
        return primal.Curvature(set, ScalarShaper(shape, rows), column, /*is_pivot=*/true, moved);
      });
}

// For at most a block.
template <typename Out>
void WriteTargetsGradient(const loss::GradientArgs& args, Span span) {
  const Rows& rows = args.softmax.rows;
  const Stream logits = Stream::OfLogits(rows, span);
  const Stream stored_targets =
      Stream::Of(args.softmax.targets_dtype, args.softmax.targets, rows, span);
  Floats u, targets;
  Shape(rows, logits, span.Live(rows).length, u, /*slopes=*/nullptr);
  Widen(stored_targets, span.Live(rows).length, targets);
  const float* weights = span.Weights(rows);
  const auto cotangents = Cotangents::Read(args.cotangents, rows, args.max, span.row);
  const loss::Cotangents<M> lanes = InEachLane(cotangents);
  WriteSpan(
      rows, span, static_cast<Out*>(args.gradient.data) + rows.Offset(span.row) + span.begin,
      [&](int64_t i, auto count) JAXLP_INLINE_LAMBDA {
        logits.PrefetchAfter(i);
        stored_targets.PrefetchAfter(i);
        return lanes.OfTarget(loss::kAllSums, loss::Unshaped<M>(rows),
                              {Load(u.at + i), WeightsAt(weights, i, count), Load(targets.at + i)},
                              /*is_pivot=*/false);
      },
      [&](int64_t i) JAXLP_INLINE_LAMBDA {
        return cotangents.OfTarget(loss::kAllSums, loss::Unshaped<Scalar>(rows),
                                   {u.at[i], weights ? weights[i] : 1}, /*is_pivot=*/true);
      });
}

// The gradient of at most a block, from what `SumsOfBlock` kept when the maximum was `shift`.
template <typename Out>
void WriteKeptGradient(const Rows& rows, const Cotangents& cotangents, Span span, const float* kept,
                       float shift, void* gradient) {
  const auto x = loss::Element<Scalar>::Of(shift, cotangents.max, cotangents.s);
  const Vec factor = M::Splat(cotangents.sums.Pull(loss::kPlainSums, x));
  WriteSpan(
      rows, span, static_cast<Out*>(gradient),
      [&](int64_t i, auto) JAXLP_INLINE_LAMBDA { return factor * Load(kept + i); },
      [&](int64_t i) JAXLP_INLINE_LAMBDA {
        const float logit =
            ElementAt(rows.dtype, rows.logits, rows.Offset(span.row) + span.begin + i);
        return cotangents.OfSpecialLogit(loss::kPlainSums, loss::Shaper<Scalar>(rows), {logit},
                                         /*is_pivot=*/true);
      });
}

}  // namespace
}  // namespace jaxlp::cpu
