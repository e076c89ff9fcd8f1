// The loops that write part of a row of a gradient, or of its tangent.
#pragma once

#include "cc/loss/cpu_blocks.h"
#include "cc/loss/partial.h"

namespace jaxlp::cpu {
namespace {

using loss::SumSet;
using Cotangents = loss::Cotangents<Scalar>;

JAXLP_INLINE constexpr bool HasTargets(SumSet set) { return (set & loss::kTargetSums) != 0; }

JAXLP_INLINE loss::Cotangents<M> InEachLane(const Cotangents& of_row) {
  loss::Cotangents<M> lanes = {M::Splat(of_row.max), M::Splat(of_row.s)};
  lanes.sums.Update(loss::kAllSums, [&](auto reducer, Vec) JAXLP_INLINE_LAMBDA {
    return M::Splat(of_row.sums[reducer.kSum]);
  });
  return lanes;
}

// What the gradient of some consecutive elements is made from.
struct Elements {
  int length;
  const void* logits;
  const float* weights;         // Null for ones.
  const float* targets;         // Whole vectors, for a set that has their sums.
  Stream ahead, targets_ahead;  // What to prefetch.
};

// Treats no element as the pivot. The gradient may take the logits' place.
template <typename T, typename Out, typename Shape>
void PullVectors(const Rows& rows, SumSet pulled, const loss::Cotangents<M>& of_lanes,
                 const Elements& elements, void* gradient) {
  // Copies, which the compiler knows that the stores do not change.
  const loss::Cotangents<M> cotangents = of_lanes;
  const T* logits = static_cast<const T*>(elements.logits);
  const float *weights = elements.weights, *targets = elements.targets;
  const Prefetcher ahead(elements.ahead), targets_ahead(elements.targets_ahead);
  const Shape shape(rows);
  const auto write = [&](SumSet set) JAXLP_INLINE_LAMBDA {
    WriteVectors(static_cast<Out*>(gradient), elements.length,
                 [&](int64_t i, auto count) JAXLP_INLINE_LAMBDA {
                   ahead.After(i);
                   if (HasTargets(set)) targets_ahead.After(i);
                   const loss::Column<Vec> column = {Load(logits + i, count),
                                                     WeightsAt(weights, i, count),
                                                     HasTargets(set) ? Load(targets + i) : Vec{}};
                   return cotangents.OfLogit(set, shape, column);
                 });
  };
  pulled == loss::kPlainSums ? write(loss::kPlainSums) : write(pulled);
}

// Calls `write_classes(live span)`, then writes `of_pivot(column)` for the pivot and zeros for the
// padding. `of_pivot` is called first, since the result may take the place of what it reads.
template <typename WriteClasses, typename OfPivot>
JAXLP_INLINE void WriteSpan(const Rows& rows, Span span, DType dtype, void* out,
                            WriteClasses write_classes, OfPivot of_pivot) {
  const Span live = span.Live(rows);
  const int32_t pivot = rows.labels[span.row];
  const float at_pivot = live.Holds(pivot) ? of_pivot(pivot) : 0;
  if (live.length > 0) write_classes(live);
  if (live.Holds(pivot)) StoreOne(dtype, out, pivot - span.begin, at_pivot);
  ZeroFrom(live.length, span.length, dtype, out);
}

JAXLP_INLINE float PivotGradient(const Rows& rows, SumSet pulled, const Cotangents& cotangents,
                                 const loss::Column<float>& column) {
  if (rows.IsShaped())
    return cotangents.OfSpecialLogit(pulled, loss::Shaper<Scalar>(rows), column, /*is_pivot=*/true);
  return cotangents.OfSpecialLogit(pulled, loss::Unshaped<Scalar>(rows), column, /*is_pivot=*/true);
}

// The exponentials of one row, from the pass for its sums to the pass for its gradient.
struct Kept {
  float* exponentials;
  float* shifts;  // What each block's are measured from.
};

// Writes spans of the logits' gradient, but for the terms of picks.
class GradientWriter {
 public:
  GradientWriter(const loss::Softmax& softmax, SumSet pulled, loss::Gradient gradient)
      : softmax_(softmax), rows_(softmax.rows), pulled_(pulled), gradient_(gradient) {
    loss::WithTypesAndShaper<M>(rows_, gradient.dtype, [&](auto type, auto out, auto shape) {
      pull_vectors_ = PullVectors<decltype(type), decltype(out), decltype(shape)>;
    });
  }

  void FromLogits(const Cotangents& cotangents, Span span) const {
    const loss::Cotangents<M> lanes = InEachLane(cotangents);
    const auto pull = [&](Span part, const float* targets, Stream stored_targets) {
      const Stream logits = Stream::OfLogits(rows_, part);
      pull_vectors_(
          rows_, pulled_, lanes,
          {part.length, logits.data, part.Weights(rows_), targets, logits, stored_targets},
          part.In(gradient_, rows_));
    };
    Write(cotangents, span, [&](Span live) {
      if (!HasTargets(pulled_)) return pull(live, nullptr, {});
      ForEachBlock(live, [&](Span block) {
        const Stream stored = Stream::Of(softmax_.targets_dtype, softmax_.targets, rows_, block);
        Floats targets;
        Widen(stored, block.length, targets);
        pull(block, targets.at, stored);
      });
    });
  }

  // A whole row, from what `AddBlock` kept. With smoothing, every weight and slope must be 1.
  void FromKept(const Cotangents& cotangents, int32_t row, Kept kept) const {
    const float constant =
        cotangents.sums.Pull(pulled_ & ~loss::kPlainSums, {cotangents.s, 0, 0, 1, 0});
    const Vec offset = M::Splat(constant);
    Write(cotangents, {row, 0, rows_.width}, [&](Span live) {
      ForEachBlock(live, [&](Span block) {
        const auto top = loss::Element<Scalar>::Of(kept.shifts[block.begin / kBlock],
                                                   cotangents.max, cotangents.s);
        const Vec factor = M::Splat(cotangents.sums.Pull(loss::kPlainSums, top));
        const float* exponentials = kept.exponentials + block.begin;
        WithType(gradient_.dtype, [&](auto type) {
          auto* out = static_cast<decltype(type)*>(block.In(gradient_, rows_));
          CoverWithVectors(block.length, [=](int64_t i, auto count) JAXLP_INLINE_LAMBDA {
            Store(out + i, M::Fma(factor, Load(exponentials + i), offset), count);
          });
        });
      });
    });
  }

 private:
  template <typename WriteClasses>
  JAXLP_INLINE void Write(const Cotangents& cotangents, Span span,
                          WriteClasses write_classes) const {
    WriteSpan(rows_, span, gradient_.dtype, span.In(gradient_, rows_), write_classes,
              [&](int32_t pivot) JAXLP_INLINE_LAMBDA {
                return PivotGradient(rows_, pulled_, cotangents,
                                     loss::ColumnAt(softmax_, span.row, pivot));
              });
  }

  const loss::Softmax& softmax_;
  const Rows& rows_;
  SumSet pulled_;
  loss::Gradient gradient_;
  decltype(&PullVectors<float, float, loss::Unshaped<M>>) pull_vectors_;
};

// Treats no element as the pivot.
template <typename T, typename Out, typename Shape>
void CurveVectors(const loss::CurvatureArgs& args, const Cotangents& of_row,
                  const Cotangents& moved_of_row, Span span) {
  const Rows& rows = args.primal.softmax.rows;
  const int64_t offset = rows.Offset(span.row) + span.begin;
  const T* logits = static_cast<const T*>(rows.logits) + offset;
  const T* tangent = static_cast<const T*>(args.tangent) + offset;
  const float* weights = span.Weights(rows);
  const Shape shape(rows);
  const SumSet set = loss::kPlainSums | (rows.smoothing ? loss::kSmoothingSums : 0);
  const loss::Cotangents<M> cotangents = InEachLane(of_row), moved = InEachLane(moved_of_row);
  WriteVectors(static_cast<Out*>(args.primal.gradient.data) + offset, span.length,
               [&](int64_t i, auto count) JAXLP_INLINE_LAMBDA {
                 Prefetch(logits + i, kPrefetchBytes);
                 Prefetch(tangent + i, kPrefetchBytes);
                 const loss::Column<Vec> column = {Load(logits + i, count),
                                                   WeightsAt(weights, i, count), Vec{},
                                                   Load(tangent + i, count)};
                 return cotangents.Curvature(set, shape, column, /*is_pivot=*/false, moved);
               });
}

template <typename Vectors>
void WriteCurvature(const loss::CurvatureArgs& args, Vectors curve_vectors, Span span) {
  const loss::Softmax& softmax = args.primal.softmax;
  const Rows& rows = softmax.rows;
  const auto cotangents = Cotangents::Read(args.primal.cotangents, rows, args.primal.max, span.row);
  const auto moved = Cotangents::Read(args.cotangent_tangents, rows, args.primal.max, span.row);
  const loss::Gradient result = args.primal.gradient;
  WriteSpan(
      rows, span, result.dtype, span.In(result, rows),
      [&](Span live) { curve_vectors(args, cotangents, moved, live); },
      [&](int32_t pivot) {
        loss::Column<float> column = loss::ColumnAt(softmax, span.row, pivot);
        column.dx = ElementAt(rows.dtype, args.tangent, rows.Offset(span.row) + pivot);
        return cotangents.Curvature(softmax.Wanted(), loss::Shaper<Scalar>(rows), column,
                                    /*is_pivot=*/true, moved);
      });
}

[[maybe_unused]] void WriteTargetsGradient(const loss::GradientArgs& args, Span span) {
  const loss::Softmax& softmax = args.softmax;
  const Rows& rows = softmax.rows;
  const auto cotangents = Cotangents::Read(args.cotangents, rows, args.max, span.row);
  const loss::Cotangents<M> lanes = InEachLane(cotangents);
  const auto write_block = [&](Span block) {
    const Stream logits = Stream::OfLogits(rows, block);
    const Stream targets = Stream::Of(softmax.targets_dtype, softmax.targets, rows, block);
    const Prefetcher logits_ahead(logits), targets_ahead(targets);
    const float* weights = block.Weights(rows);
    Floats u, values;
    Shape(rows, logits, block.length, u, /*slopes=*/nullptr);
    Widen(targets, block.length, values);
    ForEachVector(0, block.length, [&](int64_t i, auto count) JAXLP_INLINE_LAMBDA {
      logits_ahead.After(i);
      targets_ahead.After(i);
      const loss::Column<Vec> column = {Load(u.at + i), WeightsAt(weights, i, count),
                                        Load(values.at + i)};
      Store(values.at + i,
            lanes.OfTarget(loss::kAllSums, loss::Unshaped<M>(rows), column, /*is_pivot=*/false));
    });
    Narrow(values, block.length, args.gradient.dtype, block.In(args.gradient, rows));
  };
  WriteSpan(
      rows, span, args.gradient.dtype, span.In(args.gradient, rows),
      [&](Span live) { ForEachBlock(live, write_block); },
      [&](int32_t pivot) {
        return cotangents.OfTarget(loss::kAllSums, loss::Unshaped<Scalar>(rows),
                                   loss::ColumnAt(softmax, span.row, pivot), /*is_pivot=*/true);
      });
}

}  // namespace
}  // namespace jaxlp::cpu
