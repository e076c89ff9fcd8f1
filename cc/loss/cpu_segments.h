// How the CPU's threads share rows.
#pragma once

#include <memory>

#include "cc/base/long_sum.h"
#include "cc/cpu/threads.h"
#include "cc/loss/cpu_blocks.h"

namespace jaxlp::cpu {
namespace {

// What a row costs apart from its columns, in bytes moved.
constexpr int kRowOverhead = 256;
constexpr int64_t kShortestSegment = 8 * kBlock;

// Long rows are cut so that a few of them can occupy every core. The cuts depend on the length
// alone, and are made whether or not threads share the row, so the bits never change.
struct Segments {
  int32_t columns, length;
  int64_t count, cost;

  Segments(const Rows& rows, int32_t columns)
      : columns(columns),
        length(RoundUp(Max<int64_t>(CeilDiv(columns, kLongestChain), kShortestSegment), kBlock)),
        count(Max<int64_t>(CeilDiv(columns, length), 1)),
        cost(Min(length, columns) * SizeOf(rows.dtype) + kRowOverhead) {}

  Span At(int64_t row, int64_t segment) const {
    return Span{static_cast<int32_t>(row), 0, columns}.After(segment * length).First(length);
  }
};

JAXLP_INLINE void AdviseHugePages(const Rows& rows, loss::Gradient gradient) {
  cpu::AdviseHugePages(gradient.data, rows.Offset(rows.count) * SizeOf(gradient.dtype));
}

// Calls `visit(span)` for each segment of each row, padding included.
template <typename Visitor>
void ForEachSegment(Pool& pool, const Rows& rows, Visitor visit) {
  const Segments segments(rows, rows.width);
  ParallelFor(pool, rows.count * segments.count, segments.cost, [&](int64_t begin, int64_t end) {
    int64_t row = begin / segments.count, segment = begin % segments.count;
    for (int64_t i = begin; i < end; ++i) {
      visit(segments.At(row, segment));
      if (++segment == segments.count) segment = 0, ++row;
    }
  });
}

// Fewer long rows than this would leave cores idle, if each took whole rows.
constexpr int kFewRows = kMaxWorkers;
// What a kernel keeps of a longer row would not stay in cache.
constexpr int kLongestKept = 1 << 18;

JAXLP_INLINE bool AreFewAndLong(const Rows& rows) {
  return rows.count < kFewRows && rows.Classes() > kShortestSegment;
}

// Calls `visit(row, memory)` for each row, where `memory` has room for that many vectors of floats.
template <typename Visitor>
void ForEachWholeRow(Pool& pool, const Rows& rows, int64_t vectors, Visitor visit) {
  LimitedPool workers(pool, Min(rows.count, kMaxWorkers));
  const int64_t stride = vectors + kCacheLine / kLanes;  // With a gap between the workers.
  const std::unique_ptr<Vec[]> memory(new Vec[workers.Threads() * stride]);
  const Segments segments(rows, rows.Classes());
  const int64_t cost = 2 * segments.count * segments.cost;
  ParallelFor(workers, rows.count, cost, [&](int64_t begin, int64_t end, int worker) {
    float* own = reinterpret_cast<float*>(memory.get() + worker * stride);
    for (int32_t row = begin; row < end; ++row) visit(row, own);
  });
}

// A `Scanner` sums rows. It has a type `Partial`, whose default value stands for no columns, and:
//
//   Add(partial, block)           adds at most kBlock columns of a row
//   Merge(partial, row, other)
//
// A span of many blocks is halved, since its sums would otherwise form one long chain.
template <typename Scanner>
typename Scanner::Partial ScanSpan(const Scanner& scanner, Span span) {
  typename Scanner::Partial partial;
  if (span.length <= kShortestSegment) {
    ForEachBlock(span, [&](Span block) { scanner.Add(partial, block); });
  } else {
    const int32_t half = RoundUp(span.length / 2, kBlock);
    partial = ScanSpan(scanner, span.First(half));
    scanner.Merge(partial, span.row, ScanSpan(scanner, span.After(half)));
  }
  return partial;
}

// Adds a row to a `total` of no columns, unless it is skipped.
template <typename Scanner, typename Partial>
JAXLP_INLINE void ScanRow(const Scanner& scanner, const Rows& rows, const Segments& segments,
                          int32_t row, Partial& total) {
  if (rows.Skips(row) || segments.columns == 0) return;
  if (segments.columns <= kBlock) return scanner.Add(total, {row, 0, segments.columns});
  total = ScanSpan(scanner, segments.At(row, 0));
  for (int64_t segment = 1; segment < segments.count; ++segment)
    scanner.Merge(total, row, ScanSpan(scanner, segments.At(row, segment)));
}

// Calls `finish(row, total)` for each row. The total of a skipped row is the default value.
template <typename Scanner, typename Finish>
void ScanRows(Pool& pool, const Rows& rows, loss::RowScratch scratch, const Scanner& scanner,
              Finish finish) {
  using Partial = typename Scanner::Partial;
  const Segments segments(rows, rows.Classes());
  const int64_t items = rows.count * segments.count;
  const bool shares_rows = segments.count > 1 && items <= scratch.Capacity<Partial>();
  Partial* partials = static_cast<Partial*>(scratch.data);
  if (shares_rows) {
    ParallelFor(pool, items, segments.cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const Span span = segments.At(i / segments.count, i % segments.count);
        if (!rows.Skips(span.row)) partials[i] = ScanSpan(scanner, span);
      }
    });
  }
  const int64_t row_cost = segments.count * (shares_rows ? kRowOverhead : segments.cost);
  ParallelFor(pool, rows.count, row_cost, [&](int64_t begin, int64_t end) {
    for (int32_t row = begin; row < end; ++row) {
      Partial total;
      if (!shares_rows) {
        ScanRow(scanner, rows, segments, row, total);
      } else if (!rows.Skips(row)) {
        total = partials[row * segments.count];
        for (int64_t segment = 1; segment < segments.count; ++segment)
          scanner.Merge(total, row, partials[row * segments.count + segment]);
      }
      finish(row, total);
    }
  });
}

}  // namespace
}  // namespace jaxlp::cpu
