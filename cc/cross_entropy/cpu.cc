// Cross-entropy on the CPU. Each kernel reads a row from memory once.
#include "cc/cpu/convert.h"
#include "cc/cpu/kernels.h"
#include "cc/cpu/memory.h"
#include "cc/cross_entropy/math.h"

namespace jaxlp::cpu {
namespace {

using namespace cross_entropy;
using M = Arithmetic;

// Columns that are summed lane by lane before they join a row's total. As floats they fit in L1.
constexpr int kBlock = 1024;
constexpr int kPrefetchBytes = 4096;
// What a row costs apart from its columns, in bytes moved.
constexpr int kRowOverhead = 256;

// Part of a row.
struct Span {
  int32_t row, label;
  int64_t begin, end;

  bool HasLabel() const { return begin <= label && label < end; }
};

// Long rows are cut so that a few of them can occupy every core. The cuts depend on the length
// alone, and are made whether or not threads share the row, so the bits never change.
struct Segments {
  int64_t columns, length, count;

  explicit Segments(int64_t columns)
      : columns(columns),
        length(RoundUp(Max<int64_t>(CeilDiv(columns, 64), 16 * kBlock), kBlock)),
        count(Max<int64_t>(CeilDiv(columns, length), 1)) {}

  Span At(const Rows& rows, int64_t row, int64_t segment) const {
    return {static_cast<int32_t>(row), rows.labels[row], segment * length,
            Min((segment + 1) * length, columns)};
  }
  int64_t Cost(const Rows& rows) const {
    return Min(length, columns) * SizeOf(rows.dtype) + kRowOverhead;
  }
};

template <typename Count>
JAXLP_INLINE Vec WeightsAt(const float* weights, int64_t column, Count count) {
  return weights ? Load(weights + column, count) : Keep(M::Splat(1), count, 0);
}

// Two passes over a block in L1: its maximum, then one exponential for each element.
template <typename T, typename Shape>
JAXLP_INLINE void AddBlock(const StatisticsArgs& args, Shape shape, Span block,
                           PartialStatistics<M>& partial) {
  const Rows& rows = args.rows;
  const T* logits = static_cast<const T*>(rows.logits) + rows.Offset(block.row) + block.begin;
  const int length = block.end - block.begin;
  alignas(Vec) float z[kBlock];

  Vec tops[2] = {M::Splat(-kInfinity), M::Splat(-kInfinity)};
  ForEachVector(0, length, [&](int64_t i, auto count) {
    const Vec shaped = Keep(shape(Load(logits + i, count)).z, count, -kInfinity);
    Store(z + i, shaped);
    const Vec top = Max(tops[0], shaped);  // Taking turns halves the chain of dependencies.
    tops[0] = tops[1], tops[1] = top;
  });
  const float top = MaxOfLanes(Max(tops[0], tops[1]));
  if (args.find_argmax && top > partial.max) {
    int first = 0;
    while (z[first] != top) ++first;
    partial.OfferArgmax(top, block.begin + first);
  }
  partial.RaiseMax(top);
  const float shift = partial.Shift();

  if (rows.smoothing) {
    const float* weights = rows.Weights(block.row);
    Vec gap = {}, weight = {};
    ForEachVector(0, length, [&](int64_t i, auto count) {
      const Vec weights_here = WeightsAt(weights, block.begin + i, count);
      gap = M::Fma(weights_here, Keep(shift - Load(z + i), count, 0), gap);
      weight += weights_here;
    });
    partial.gap += SumOfLanes(gap);
    partial.weight += SumOfLanes(weight);
  }
  if (block.HasLabel()) {
    const int index = block.label - block.begin, lane = index % kLanes;
    args.sums.label_logit[block.row] = z[index];
    // A whole vector, because a narrower store would stall the load that follows.
    Store(z + index - lane, LaneIndex() == lane ? M::Splat(-kInfinity) : Load(z + index - lane));
  }
  Vec rest = {};
  ForEachVector(0, RoundUp(length, kLanes), [&](int64_t i, auto) {
    Prefetch(logits + i, kPrefetchBytes);
    rest += M::Exp(Load(z + i) - shift);
  });
  partial.rest += SumOfLanes(rest);
}

template <typename T, typename Shape>
JAXLP_INLINE void AddBlock(const TangentArgs& args, Shape shape, Span block,
                           PartialTangent& partial) {
  const Rows& rows = args.rows;
  const T* logits = static_cast<const T*>(rows.logits) + rows.Offset(block.row);
  const T* tangent = static_cast<const T*>(args.tangent) + rows.Offset(block.row);
  const float* weights = rows.Weights(block.row);
  const float max = args.max[block.row];
  const bool smoothing = rows.smoothing;
  Vec rest = {}, gap = {};
  ForEachVector(block.begin, block.end, [&](int64_t column, auto count) {
    Prefetch(logits + column, kPrefetchBytes);
    Prefetch(tangent + column, kPrefetchBytes);
    const auto logit = shape(Load(logits + column, count));
    Vec dz = logit.slope * Load(tangent + column, count);
    if (smoothing) gap = M::Fma(WeightsAt(weights, column, count), dz, gap);
    if (const uint64_t lane = block.label - column; lane < uint64_t(count)) {
      const auto at_label = LaneIndex() == static_cast<int32_t>(lane);
      args.sums.label_logit[block.row] = SumOfLanes(at_label ? dz : Vec{});
      dz = at_label ? Vec{} : dz;
    }
    rest = M::Fma(M::Exp(Keep(logit.z - max, count, 0)), dz, rest);
  });
  partial.Merge({SumOfLanes(rest), smoothing ? -SumOfLanes(gap) : 0});
}

template <typename T, typename Partial, typename Args, typename Shape>
JAXLP_INLINE Partial Scan(const Args& args, Shape shape, Span span) {
  Partial partial;
  if (span.label == kSkipRow) return partial;
  for (int64_t begin = span.begin; begin < span.end; begin += kBlock) {
    AddBlock<T>(args, shape, {span.row, span.label, begin, Min(begin + kBlock, span.end)}, partial);
  }
  return partial;
}

template <typename T, typename Partial, typename Args, typename Shape>
void ReduceRows(Pool& pool, const Args& args, Shape shape) {
  const Rows& rows = args.rows;
  const Segments segments(rows.classes);
  const auto finish_row = [&](int64_t row, auto partial_of) {
    Partial total = partial_of(0);
    for (int64_t segment = 1; segment < segments.count; ++segment) total.Merge(partial_of(segment));
    total.Write(args, row, rows.labels[row]);
  };
  const auto scan = [&](int64_t row, int64_t segment) {
    return Scan<T, Partial>(args, shape, segments.At(rows, row, segment));
  };

  const int64_t items = rows.count * segments.count;
  if (segments.count == 1 || items > kMaxPartials) {
    return ParallelFor(pool, rows.count, segments.Cost(rows) * segments.count,
                       [&](int64_t begin, int64_t end) {
                         for (int64_t row = begin; row < end; ++row)
                           finish_row(row, [&](int64_t s) { return scan(row, s); });
                       });
  }
  Partial* partials = static_cast<Partial*>(args.scratch);
  ParallelFor(pool, items, segments.Cost(rows), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      partials[i] = scan(i / segments.count, i % segments.count);
  });
  ParallelFor(pool, rows.count, segments.count * sizeof(Partial), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      finish_row(row, [&](int64_t s) { return partials[row * segments.count + s]; });
    }
  });
}

template <typename T, typename Shape>
JAXLP_INLINE void WriteGradient(const GradientArgs& args, Shape shape, Span span) {
  const Rows& rows = args.rows;
  const T* logits = static_cast<const T*>(rows.logits) + rows.Offset(span.row);
  T* gradient = static_cast<T*>(args.gradient) + rows.Offset(span.row);
  const float* weights = rows.Weights(span.row);
  const float max = args.max[span.row];
  const float per_rest = args.cotangents.rest[span.row];
  const Vec per_label = M::Splat(args.cotangents.label_logit[span.row]);
  const Vec per_weight = M::Splat(-args.cotangents.gap[span.row]);
  const bool smoothing = rows.smoothing;
  const int64_t live =
      span.label == kSkipRow ? span.begin : Max(span.begin, Min<int64_t>(span.end, rows.classes));

  ForEachVector(span.begin, live, [&](int64_t column, auto count) {
    Prefetch(logits + column, kPrefetchBytes);
    const auto logit = shape(Load(logits + column, count));
    Vec dz = per_rest * M::Exp(Keep(logit.z - max, count, 0));
    if (const uint64_t lane = span.label - column; lane < kLanes) {
      dz = LaneIndex() == static_cast<int32_t>(lane) ? per_label : dz;
    }
    if (smoothing) dz = M::Fma(per_weight, WeightsAt(weights, column, count), dz);
    Store(gradient + column, dz * logit.slope, count);
  });
  if (live < span.end) memset(gradient + live, 0, (span.end - live) * sizeof(T));
}

template <typename Partial, typename Args>
void Reduce(Pool& pool, const Args& args) {
  WithTypeAndShaper<M>(args.rows, [&](auto type, auto shape) {
    ReduceRows<decltype(type), Partial>(pool, args, shape);
  });
}

}  // namespace

template <Isa>
void Run(Pool& pool, const StatisticsArgs& args) {
  Reduce<PartialStatistics<M>>(pool, args);
}

template <Isa>
void Run(Pool& pool, const TangentArgs& args) {
  Reduce<PartialTangent>(pool, args);
}

template <Isa>
void Run(Pool& pool, const GradientArgs& args) {
  const Rows& rows = args.rows;
  const Segments segments(rows.width);
  AdviseHugePages(args.gradient, rows.Offset(rows.count) * SizeOf(rows.dtype));
  WithTypeAndShaper<M>(rows, [&](auto type, auto shape) {
    ParallelFor(pool, rows.count * segments.count, segments.Cost(rows),
                [&](int64_t begin, int64_t end) {
                  int64_t row = begin / segments.count, segment = begin % segments.count;
                  for (int64_t i = begin; i < end; ++i) {
                    WriteGradient<decltype(type)>(args, shape, segments.At(rows, row, segment));
                    if (++segment == segments.count) segment = 0, ++row;
                  }
                });
  });
}

template void Run<kIsa>(Pool&, const StatisticsArgs&);
template void Run<kIsa>(Pool&, const TangentArgs&);
template void Run<kIsa>(Pool&, const GradientArgs&);

}  // namespace jaxlp::cpu
