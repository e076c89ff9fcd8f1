// Cross-entropy on the CPU: how threads share the rows. Each kernel reads a row from memory once.
#include "cc/cpu/kernels.h"
#include "cc/loss/cpu_short_rows.h"
#include "cc/loss/cpu_spans.h"

namespace jaxlp::cpu {
namespace {

using loss::Rows;

// What a row costs apart from its columns, in bytes moved.
constexpr int kRowOverhead = 256;
constexpr int64_t kShortestSegment = 8 * kBlock;

// Long rows are cut so that a few of them can occupy every core. The cuts depend on the length
// alone, and are made whether or not threads share the row, so the bits never change.
struct Segments {
  int64_t columns, length, count;

  explicit Segments(int64_t columns)
      : columns(columns),
        length(RoundUp(Max<int64_t>(CeilDiv(columns, kLongestChain), kShortestSegment), kBlock)),
        count(Max<int64_t>(CeilDiv(columns, length), 1)) {}

  Span At(const Rows& rows, int64_t row, int64_t segment) const {
    return {static_cast<int32_t>(row), rows.labels[row], segment * length,
            Min(length, columns - segment * length)};
  }
  int64_t Cost(const Rows& rows) const {
    return Min(length, columns) * SizeOf(rows.dtype) + kRowOverhead;
  }
};

template <typename T, typename Partial, typename Args, typename Shape>
JAXLP_INLINE Partial Scan(const Args& args, Shape shape, Span span) {
  Partial partial;
  if (span.label == kSkipRow) return partial;
  const T* row = static_cast<const T*>(args.rows.logits) + args.rows.Offset(span.row);
  for (int64_t begin = span.begin, end = begin + span.length; begin < end; begin += kBlock) {
    AddSpan(args, shape, {span.row, span.label, begin, Min<int64_t>(kBlock, end - begin)},
            row + begin, partial);
  }
  return partial;
}

// Halves a span of many blocks, whose sums would otherwise form one long chain.
template <typename T, typename Partial, typename Args, typename Shape>
Partial ScanInHalves(const Args& args, Shape shape, Span span) {
  if (span.length <= kShortestSegment) return Scan<T, Partial>(args, shape, span);
  const int64_t half = RoundUp(span.length / 2, kBlock);
  const Span first = {span.row, span.label, span.begin, half};
  const Span second = {span.row, span.label, span.begin + half, span.length - half};
  Partial partial = ScanInHalves<T, Partial>(args, shape, first);
  partial.Merge(ScanInHalves<T, Partial>(args, shape, second));
  return partial;
}

template <typename T, typename Partial, typename Args, typename Shape>
void ReduceRows(Pool& pool, const Args& args, Shape shape) {
  const Rows& rows = args.rows;
  const Segments segments(rows.Classes());
  const auto finish_row = [&](int64_t row, auto partial_of) {
    Partial total = partial_of(0);
    for (int64_t segment = 1; segment < segments.count; ++segment) total.Merge(partial_of(segment));
    total.Write(args, row, rows.labels[row]);
  };
  const auto scan = [&](int64_t row, int64_t segment) {
    const Span span = segments.At(rows, row, segment);
    if (span.length > kShortestSegment) return ScanInHalves<T, Partial>(args, shape, span);
    return Scan<T, Partial>(args, shape, span);  // Inlined, which short rows need.
  };

  const int64_t items = rows.count * segments.count;
  if (segments.count == 1 || items > loss::kMaxPartials) {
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

template <typename Partial, typename Args>
void Reduce(Pool& pool, const Args& args) {
  loss::WithTypeAndShaper<M>(args.rows, [&](auto type, auto shape) {
    ReduceRows<decltype(type), Partial>(pool, args, shape);
  });
}

}  // namespace

template <Isa>
void Run(Pool& pool, const loss::StatisticsArgs& args) {
  const Rows& rows = args.rows;
  if (!HasShortRows(rows)) return Reduce<PartialStatistics>(pool, args);
  loss::WithTypeAndShaper<M>(rows, [&](auto type, auto shape) {
    ParallelFor(pool, CeilDiv(rows.count, kLanes), kLanes * kRowOverhead,
                [&](int64_t begin, int64_t end) {
                  for (int64_t group = begin; group < end; ++group)
                    WriteShortRows<decltype(type)>(args, shape, group * kLanes);
                });
  });
}

template <Isa>
void Run(Pool& pool, const loss::TangentArgs& args) {
  Reduce<loss::PartialTangent>(pool, args);
}

template <Isa>
void Run(Pool& pool, const loss::GradientArgs& args) {
  const Rows& rows = args.rows;
  const Segments segments(rows.width);
  AdviseHugePages(args.gradient, rows.Offset(rows.count) * SizeOf(args.dtype));
  loss::WithTypesAndShaper<M>(args, [&](auto type, auto out, auto shape) {
    const auto* logits = static_cast<const decltype(type)*>(rows.logits);
    auto* gradient = static_cast<decltype(out)*>(args.gradient);
    ParallelFor(pool, rows.count * segments.count, segments.Cost(rows),
                [&](int64_t begin, int64_t end) {
                  int64_t row = begin / segments.count, segment = begin % segments.count;
                  for (int64_t i = begin; i < end; ++i) {
                    const Span span = segments.At(rows, row, segment);
                    const int64_t offset = rows.Offset(row) + span.begin;
                    WriteGradient(args, shape, span, logits + offset, gradient + offset);
                    if (++segment == segments.count) segment = 0, ++row;
                  }
                });
  });
}

template void Run<kIsa>(Pool&, const loss::StatisticsArgs&);
template void Run<kIsa>(Pool&, const loss::TangentArgs&);
template void Run<kIsa>(Pool&, const loss::GradientArgs&);

}  // namespace jaxlp::cpu
