// The inner loops of cross-entropy on the CPU, over part of one row.
#pragma once

#include "cc/base/long_sum.h"
#include "cc/cpu/convert.h"
#include "cc/cpu/memory.h"
#include "cc/loss/math.h"

namespace jaxlp::cpu {
namespace {

using loss::kSkipRow;
using M = Arithmetic;
using PartialStatistics = loss::PartialStatistics<M>;

// Columns that are summed lane by lane before they join a row's total. As floats they fit in L1.
constexpr int kBlock = 2048;
constexpr int kPrefetchBytes = 8192;

// Columns [begin, begin + length) of a row. The pointers that go with it point at column `begin`.
struct Span {
  int32_t row, label;
  int64_t begin, length;

  // Outside [0, length) if the label is elsewhere.
  JAXLP_INLINE int64_t LabelIndex() const { return label - begin; }
  JAXLP_INLINE bool HasLabel() const { return 0 <= LabelIndex() && LabelIndex() < length; }
  JAXLP_INLINE const float* Weights(const loss::Rows& rows) const {
    return rows.class_weights ? rows.Weights(row) + begin : nullptr;
  }
};

template <typename Count>
JAXLP_INLINE Vec WeightsAt(const float* weights, int64_t index, Count count) {
  return weights ? Load(weights + index, count) : Keep(M::Splat(1), count, 0);
}

// Calls `body` with `flag` as a compile-time constant, which keeps its test out of inner loops.
template <typename Body>
JAXLP_INLINE void Specialized(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// Calls `body(begin, end)` for stretches of [0, length) that each lane can sum in one chain.
template <typename Body>
JAXLP_INLINE void ForEachStretch(int64_t length, Body body) {
  constexpr int64_t kStretch = kLongestChain * kLanes;
  for (int64_t begin = 0; begin < length; begin += kStretch)
    body(begin, Min(begin + kStretch, length));
}

// Two passes over at most a block: its maximum, then one exponential for each element.
template <typename T, typename Shape>
JAXLP_INLINE void AddSpan(const loss::StatisticsArgs& args, Shape shape, Span span, const T* logits,
                          PartialStatistics& partial) {
  alignas(Vec) float z[kBlock];
  Vec top = M::Splat(-kInfinity), other_top = top;
  ForEachVector(0, span.length, [&](int64_t i, auto count) {
    const Vec shaped = Keep(shape(Load(logits + i, count)).z, count, -kInfinity);
    Store(z + i, shaped);
    const Vec raised = Max(top, shaped);  // Taking turns halves the chain of dependencies.
    top = other_top, other_top = raised;
  });
  const float max = MaxOfLanes(Max(top, other_top));
  if (args.find_argmax && max > partial.max) {
    int first = 0;
    while (z[first] != max) ++first;
    partial.OfferArgmax(max, span.begin + first);
  }
  partial.RaiseMax(max);
  const float shift = partial.Shift();

  if (args.rows.smoothing) {
    const float* weights = span.Weights(args.rows);
    Vec block_gap = {}, block_weight = {};
    ForEachStretch(span.length, [&](int64_t begin, int64_t end) {
      Vec gap = {}, weight = {};
      ForEachVector(begin, end, [&](int64_t i, auto count) {
        const Vec weights_here = WeightsAt(weights, i, count);  // 0 past the end.
        gap = loss::AddWeighted<M>(gap, weights_here, shift - Load(z + i));
        weight += weights_here;
      });
      block_gap += gap;
      block_weight += weight;
    });
    partial.gap += SumOfLanes(block_gap);
    partial.weight += SumOfLanes(block_weight);
  }
  if (span.HasLabel()) {
    const int index = span.LabelIndex(), lane = index % kLanes;
    args.sums.label_logit[span.row] = z[index];
    // A whole vector, because a narrower store would stall the load that follows.
    Store(z + index - lane, LaneIndex() == lane ? M::Splat(-kInfinity) : Load(z + index - lane));
  }
  Vec block_rest = {};
  ForEachStretch(RoundUp(span.length, kLanes), [&](int64_t begin, int64_t end) {
    Vec rest = {};
    ForEachVector(begin, end, [&](int64_t i, auto) {
      Prefetch(logits + i, kPrefetchBytes);
      rest += M::Exp(Load(z + i) - shift);
    });
    block_rest += rest;
  });
  partial.rest += SumOfLanes(block_rest);
}

template <typename T, typename Shape>
JAXLP_INLINE void AddSpan(const loss::TangentArgs& args, Shape shape, Span span, const T* logits,
                          loss::PartialTangent& partial) {
  const T* tangent = static_cast<const T*>(args.tangent) + args.rows.Offset(span.row) + span.begin;
  const float* weights = span.Weights(args.rows);
  const float max = args.max[span.row];
  // Inlined by force, since short rows would feel a call for each span.
  Specialized(args.rows.smoothing, [&](auto smoothing) __attribute__((always_inline)) {
    Vec block_rest = {}, block_gap = {};
    ForEachStretch(span.length, [&](int64_t begin, int64_t end) {
      Vec rest = {}, gap = {};
      ForEachVector(begin, end, [&](int64_t i, auto count) {
        Prefetch(logits + i, kPrefetchBytes);
        Prefetch(tangent + i, kPrefetchBytes);
        const Vec x = Load(logits + i, count);
        const auto logit = shape(x);
        Vec dz = logit.slope * loss::UnlessMasked(x, Load(tangent + i, count));
        if (smoothing) gap = M::Fma(WeightsAt(weights, i, count), dz, gap);
        if (const uint64_t lane = span.LabelIndex() - i;
            __builtin_expect(lane < uint64_t(count), false)) {
          const auto at_label = LaneIndex() == static_cast<int32_t>(lane);
          args.sums.label_logit[span.row] = SumOfLanes(at_label ? dz : Vec{});
          dz = at_label ? Vec{} : dz;
        }
        rest = M::Fma(M::Exp(Keep(logit.z - max, count, 0)), dz, rest);
      });
      block_rest += rest;
      block_gap += gap;
    });
    partial.Merge({SumOfLanes(block_rest), smoothing ? -SumOfLanes(block_gap) : 0});
  });
}

template <typename T, typename Out, typename Shape>
JAXLP_INLINE void WriteGradient(const loss::GradientArgs& args, Shape shape, Span span,
                                const T* logits, Out* gradient) {
  const float* weights = span.Weights(args.rows);
  const float max = args.max[span.row];
  const float per_rest = args.cotangents.rest[span.row];
  const Vec per_label = M::Splat(args.cotangents.label_logit[span.row]);
  const Vec per_weight = M::Splat(-args.cotangents.gap[span.row]);
  const int64_t live = span.label == kSkipRow
                           ? 0
                           : Max<int64_t>(Min(span.length, args.rows.Classes() - span.begin), 0);

  Specialized(args.rows.smoothing, [&](auto smoothing) {
    ForEachVector(0, live, [&](int64_t i, auto count) {
      Prefetch(logits + i, kPrefetchBytes);
      const auto logit = shape(Load(logits + i, count));
      Vec dz = per_rest * M::Exp(Keep(logit.z - max, count, 0));
      if (const uint64_t lane = span.LabelIndex() - i; __builtin_expect(lane < kLanes, false)) {
        dz = LaneIndex() == static_cast<int32_t>(lane) ? per_label : dz;
      }
      if (smoothing) dz = M::Fma(per_weight, WeightsAt(weights, i, count), dz);
      Store(gradient + i, dz * logit.slope, count);
    });
  });
  if (live < span.length) memset(gradient + live, 0, (span.length - live) * sizeof(Out));
}

}  // namespace
}  // namespace jaxlp::cpu
