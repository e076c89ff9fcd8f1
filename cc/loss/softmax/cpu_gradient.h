// The loops that write part of a row of a gradient, or of its tangent.
#pragma once

#include "cc/loss/cpu_blocks.h"
#include "cc/loss/softmax/partial.h"

namespace jaxlp::cpu {
namespace {

using loss::SumSet;
using Cotangents = loss::Cotangents<Scalar>;

JAXLP_INLINE constexpr bool HasTargets(SumSet set) { return (set & loss::kTargetSums) != 0; }

// The cotangents of sums outside `set` become 0.
JAXLP_INLINE loss::Cotangents<M> InEachLane(const Cotangents& of_row, SumSet set = loss::kAllSums) {
  loss::Cotangents<M> lanes = {M::Splat(of_row.max), M::Splat(of_row.s)};
  lanes.sums.Update(set, [&](auto reducer, Vec)
                             JAXLP_INLINE_LAMBDA { return M::Splat(of_row.sums[reducer.kSum]); });
  return lanes;
}

// What the gradient of some consecutive elements is made from.
struct Elements {
  int length;
  const void* logits;
  const float* weights;  // Null for ones.
  const float* targets;
  Stream ahead, targets_ahead;  // What to prefetch.
};

// Treats no element as the pivot. The gradient may take the logits' place.
template <SumSet kSet, typename T, typename Out, typename Shape>
void PullVectors(const Rows& rows, const loss::Cotangents<M>& of_lanes, const Elements& elements,
                 void* gradient) {
  // Copies, so that the compiler knows that the stores do not change them.
  const loss::Cotangents<M> cotangents = of_lanes;
  const T* logits = static_cast<const T*>(elements.logits);
  const float *weights = elements.weights, *targets = elements.targets;
  const void* ahead = elements.ahead.data;
  const Prefetcher targets_ahead(elements.targets_ahead, elements.ahead);
  const Shape shape(rows);
  WriteVectors(static_cast<Out*>(gradient), elements.length, [&](int64_t i) JAXLP_INLINE_LAMBDA {
    Prefetch(ahead, i * sizeof(T) + kPrefetchBytes);
    if (HasTargets(kSet)) targets_ahead.After(i);
    const loss::Column<Vec> column = {Load(logits + i), WeightsAt(weights, i, Whole{}),
                                      HasTargets(kSet) ? Load(targets + i) : Vec{}};
    return cotangents.OfLogit(kSet, shape, column);
  });
}

// The usual sets have loops of their own, and the others take the loop of all the reducers. The
// cotangents of the sums that are not pulled must be 0.
struct PullLoop {
  void (*run)(const Rows&, const loss::Cotangents<M>&, const Elements&, void*);
  bool reads_targets;

  template <typename T, typename Out, typename Shape>
  static PullLoop For(SumSet pulled) {
    constexpr SumSet kSmoothed = loss::kPlainSums | loss::Only(loss::kGap);
    if (pulled == loss::kPlainSums) return {PullVectors<loss::kPlainSums, T, Out, Shape>};
    if ((pulled & ~loss::Only(loss::kWeight)) == kSmoothed)
      return {PullVectors<kSmoothed, T, Out, Shape>};
    if constexpr (Shape::kIsIdentity) {
      constexpr SumSet kSoft = loss::kPlainSums | loss::kTargetSums;
      if (HasTargets(pulled) && (pulled & ~kSoft) == 0)
        return {PullVectors<kSoft, T, Out, Shape>, /*reads_targets=*/true};
      if (pulled == loss::kTopSums) return {PullVectors<loss::kTopSums, T, Out, Shape>};
    }
    return {PullVectors<loss::kAllSums, T, Out, Shape>, /*reads_targets=*/true};
  }
};

// Writes a span's classes and zeros for its padding. `write_vectors(live span)` writes all but the
// pivot, and `of_class(column, is_pivot)` gives one element. The result may take the place of what
// they read.
template <typename WriteVectors, typename OfClass>
JAXLP_INLINE void WriteSpan(const Rows& rows, Span span, int32_t pivot, DType dtype, void* out,
                            WriteVectors write_vectors, OfClass of_class) {
  const Span live = span.Live(rows);
  if (live.length < kShortestWrite) {
    for (int i = 0; i < live.length; ++i)
      StoreOne(dtype, out, i, of_class(span.begin + i, span.begin + i == pivot));
  } else {
    const float at_pivot = live.Holds(pivot) ? of_class(pivot, true) : 0;
    write_vectors(live);
    if (live.Holds(pivot)) StoreOne(dtype, out, pivot - span.begin, at_pivot);
  }
  ZeroFrom(live.length, span.length, dtype, out);
}

JAXLP_INLINE float GradientOfClass(const Rows& rows, SumSet pulled, const Cotangents& cotangents,
                                   const loss::Column<float>& column, bool is_pivot) {
  if (rows.IsShaped())
    return cotangents.OfAnyLogit(pulled, loss::Shaper<Scalar>(rows), column, is_pivot);
  return cotangents.OfAnyLogit(pulled, loss::Unshaped<Scalar>(rows), column, is_pivot);
}

// The exponentials of one row, from the pass for its sums to the pass for its gradient.
struct KeptExponentials {
  float* exponentials;
  float* shifts;  // What each block's are measured from.
};

// Writes spans of the logits' gradient, but for the terms of picks.
class GradientWriter {
 public:
  GradientWriter(const loss::Softmax& softmax, const int32_t* pivots, SumSet pulled,
                 loss::Gradient gradient)
      : softmax_(softmax),
        rows_(softmax.rows),
        pivots_(pivots),
        pulled_(pulled),
        gradient_(gradient) {
    loss::WithTypesAndShaper<M>(rows_, gradient.dtype, [&](auto type, auto out, auto shape) {
      loop_ = PullLoop::For<decltype(type), decltype(out), decltype(shape)>(pulled);
    });
  }

  void FromLogits(const Cotangents& cotangents, Span span) const {
    const loss::Cotangents<M> lanes = InEachLane(cotangents, pulled_);
    const auto write_vectors = [&](Span live) {
      const Stream logits = Stream::OfLogits(rows_, live);
      const Stream stored = Stream::Of(
          softmax_.targets_dtype, HasTargets(pulled_) ? softmax_.targets : nullptr, rows_, live);
      Floats targets;
      if (loop_.reads_targets) Widen(stored, live.length, targets);
      loop_.run(rows_, lanes,
                {live.length, logits.data, live.Weights(rows_), targets.at, logits, stored},
                live.In(gradient_, rows_));
    };
    const int32_t step = loop_.reads_targets ? kBlock : span.length;
    for (; span.length > 0; span = span.After(step))
      Write(cotangents, span.First(step), write_vectors);
  }

  // A whole row, from what `AddBlock` kept. With smoothing or targets, every weight and slope must
  // be 1.
  void FromKept(const Cotangents& cotangents, int32_t row, KeptExponentials kept) const {
    const loss::Element<Scalar> unit = {cotangents.s, /*below=*/0, /*e=*/0, /*weight=*/1,
                                        /*mass=*/1};
    const Vec offset = M::Splat(cotangents.sums.Pull(pulled_ & loss::kSmoothingSums, unit));
    const Vec per_target = M::Splat(cotangents.sums.Pull(loss::kTargetSums, unit));
    Write(cotangents, {row, 0, rows_.width}, [&](Span live) {
      ForEachBlock(live, [&](Span block) {
        const auto top = loss::Element<Scalar>::Of(kept.shifts[block.begin / kBlock],
                                                   cotangents.max, cotangents.s);
        const Vec factor = M::Splat(cotangents.sums.Pull(loss::kPlainSums, top));
        const float* exponentials = kept.exponentials + block.begin;
        const auto without_targets = [=](int64_t i) JAXLP_INLINE_LAMBDA {
          return M::Fma(factor, Load(exponentials + i), offset);
        };
        void* out = block.In(gradient_, rows_);
        if (!HasTargets(pulled_))
          return WriteBlock(gradient_.dtype, out, block.length, without_targets);
        Floats targets;
        Widen(Stream::Of(softmax_.targets_dtype, softmax_.targets, rows_, block), block.length,
              targets);
        WriteBlock(gradient_.dtype, out, block.length,
                   [&, per_target](int64_t i) JAXLP_INLINE_LAMBDA {
                     return M::Fma(per_target, Load(targets.at + i), without_targets(i));
                   });
      });
    });
  }

 private:
  template <typename WriteVectors>
  JAXLP_INLINE void Write(const Cotangents& cotangents, Span span,
                          WriteVectors write_vectors) const {
    const auto of_class = [&](int32_t column, bool is_pivot) JAXLP_INLINE_LAMBDA {
      return GradientOfClass(rows_, pulled_, cotangents, loss::ColumnAt(softmax_, span.row, column),
                             is_pivot);
    };
    WriteSpan(rows_, span, pivots_[span.row], gradient_.dtype, span.In(gradient_, rows_),
              write_vectors, of_class);
  }

  const loss::Softmax& softmax_;
  const Rows& rows_;
  const int32_t* pivots_;
  SumSet pulled_;
  loss::Gradient gradient_;
  PullLoop loop_;
};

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
  const auto write_vectors = [&](Span live) { ForEachBlock(live, write_block); };
  const auto of_class = [&](int32_t column, bool is_pivot) {
    return cotangents.OfTarget(loss::kAllSums, loss::Shaper<Scalar>(rows),
                               loss::ColumnAt(softmax, span.row, column), is_pivot);
  };
  WriteSpan(rows, span, rows.labels[span.row], args.gradient.dtype, span.In(args.gradient, rows),
            write_vectors, of_class);
}

}  // namespace
}  // namespace jaxlp::cpu
