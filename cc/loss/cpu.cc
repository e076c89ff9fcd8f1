// The softmax kernels on the CPU. Each reads a row from memory once.
#include <memory>

#include "cc/cpu/kernels.h"
#include "cc/loss/cpu_gradient.h"
#include "cc/loss/cpu_segments.h"
#include "cc/loss/cpu_short_rows.h"
#include "cc/loss/cpu_sums.h"

namespace jaxlp::cpu {
namespace {

// The exponentials of one row, from the pass for its sums to the pass for its gradient.
struct Kept {
  float* exponentials;
  float* shifts;  // What each block's are measured from.
};

// See `ScanSpan`.
template <bool kTangent>
struct Scanner {
  using Partial = typename SumsOfBlock<kTangent>::Partial;

  const loss::Softmax& softmax;
  const void *tangent, *targets_tangent;
  Kept kept;

  void Add(Partial& partial, Span block) const {
    const Rows& rows = softmax.rows;
    const Sources sources = {Stream::OfLogits(rows, block),
                             Stream::Of(rows.dtype, tangent, rows, block),
                             Stream::Of(softmax.targets_dtype, softmax.targets, rows, block),
                             Stream::Of(softmax.targets_dtype, targets_tangent, rows, block)};
    float* exponentials = kept.exponentials ? kept.exponentials + block.begin : nullptr;
    SumsOfBlock<kTangent>(softmax, block, sources, exponentials).AddTo(partial);
    if (exponentials) kept.shifts[block.begin / kBlock] = partial.Shift();
  }

  void Merge(Partial& partial, int32_t row, const Partial& other) const {
    partial.Merge(softmax.Wanted(), softmax.rows.RowScale(row), other);
  }
};

using Partial = Scanner<false>::Partial;

// Calls `visit(row, pick)` for each pick.
template <typename Visitor>
void ForEachPick(Pool& pool, const loss::Softmax& softmax, Visitor visit) {
  if (!softmax.picks) return;
  const int64_t row_cost = int64_t{softmax.picks_per_row} * kCacheLine;
  ParallelFor(pool, softmax.rows.count, row_cost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int32_t pick = 0; pick < softmax.picks_per_row; ++pick) visit(row, pick);
    }
  });
}

void WritePicked(Pool& pool, const loss::SumsArgs& args, const loss::TangentArgs* tangents) {
  ForEachPick(pool, args.softmax, [&](int32_t row, int32_t pick) {
    loss::WritePicked<Scalar>(args, tangents, row, pick);
  });
}

// Calls `visit(short_rows, first_row)`.
template <typename Visitor>
void ForEachShortRows(Pool& pool, const loss::Softmax& softmax, Visitor visit) {
  const int64_t groups = CeilDiv(softmax.rows.count, kLanes);
  ParallelFor(pool, groups, kLanes * kRowOverhead, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      ShortRows rows(softmax, first);
      visit(rows, first);
    }
  });
}

// Writes spans of the logits' gradient, with the loops for their types.
class GradientWriter {
 public:
  GradientWriter(const loss::Softmax& softmax, SumSet pulled, loss::Gradient gradient)
      : softmax_(softmax), rows_(softmax.rows), pulled_(pulled), gradient_(gradient) {
    loss::WithTypesAndShaper<M>(rows_, gradient.dtype, [&](auto type, auto out, auto shape) {
      from_logits_ = WriteGradient<decltype(type), decltype(out), decltype(shape)>;
      from_kept_ = WriteKeptGradient<decltype(out)>;
    });
  }

  JAXLP_INLINE void FromLogits(const Cotangents& cotangents, Span span) const {
    if ((pulled_ & loss::kTargetSums) != 0) return WithTargets(cotangents, span);
    from_logits_(rows_, pulled_, cotangents, span, Stream::OfLogits(rows_, span).data, nullptr,
                 Out(span));
  }

  void FromKept(const Cotangents& cotangents, int32_t row, Kept kept) const {
    const Span whole = {row, 0, rows_.width}, live = whole.Live(rows_);
    ForEachBlock(live, [&](Span block) {
      from_kept_(rows_, cotangents, block, kept.exponentials + block.begin,
                 kept.shifts[block.begin / kBlock], Out(block));
    });
    if (live.length < whole.length) FromLogits(cotangents, whole.After(live.length));
  }

 private:
  JAXLP_INLINE void* Out(Span span) const {
    return static_cast<char*>(gradient_.data) +
           (rows_.Offset(span.row) + span.begin) * SizeOf(gradient_.dtype);
  }

  void WithTargets(const Cotangents& cotangents, Span span) const {
    ForEachBlock(span, [&](Span block) {
      Floats targets;
      Widen(Stream::Of(softmax_.targets_dtype, softmax_.targets, rows_, block),
            block.Live(rows_).length, targets);
      from_logits_(rows_, pulled_, cotangents, block, Stream::OfLogits(rows_, block).data,
                   targets.at, Out(block));
    });
  }

  const loss::Softmax& softmax_;
  const Rows& rows_;
  SumSet pulled_;
  loss::Gradient gradient_;
  decltype(&WriteGradient<float, float, loss::Unshaped<M>>) from_logits_;
  decltype(&WriteKeptGradient<float>) from_kept_;
};

// The sums, and then the gradient of each row while it is in cache.
class WithGradient {
 public:
  explicit WithGradient(const loss::WithGradientArgs& args)
      : args_(args),
        softmax_(args.primal.softmax),
        rows_(softmax_.rows),
        writer_(softmax_, loss::kPlainSums | (rows_.smoothing ? loss::kSmoothingSums : 0),
                args.gradient) {}

  void Run(Pool& pool) const {
    if (ShortRows::Suit(softmax_)) return RunShortRows(pool);
    if (rows_.count < kFewRows && rows_.Classes() > kShortestSegment) return RunFewRows(pool);
    RunWholeRows(pool);
  }

 private:
  // Too few to occupy every core, if each takes whole rows.
  static constexpr int kFewRows = kMaxWorkers;
  // The exponentials of a longer row would not stay in cache.
  static constexpr int kLongestKept = 1 << 18;

  Cotangents Finish(int32_t row, const Partial& total) const {
    const float label_logit = loss::LabelLogit<Scalar>(rows_, row);
    loss::WriteRow(args_.primal, row, total, label_logit);
    return loss::CotangentsOf<Scalar, loss::kAllSums>(args_, row, total, label_logit);
  }

  void RunShortRows(Pool& pool) const {
    ForEachShortRows(pool, softmax_, [&](ShortRows& rows, int64_t first) {
      const loss::Cotangents<M> lanes =
          rows.CotangentsOf(args_.factors, rows.WriteSums(args_.primal));
      for (int lane = 0; lane < Min<int64_t>(kLanes, rows_.count - first); ++lane)
        writer_.FromLogits(InLane(lanes, lane),
                           {static_cast<int32_t>(first + lane), 0, rows_.width});
    });
  }

  void RunFewRows(Pool& pool) const {
    Cotangents cotangents[kFewRows];
    ScanRows(pool, rows_, args_.primal.scratch, Scanner<false>{softmax_},
             [&](int32_t row, const Partial& total) { cotangents[row] = Finish(row, total); });
    ForEachSegment(pool, rows_, [&](Span span) { writer_.FromLogits(cotangents[span.row], span); });
  }

  void RunWholeRows(Pool& pool) const {
    const int64_t classes = rows_.Classes(), padded = RoundUp(classes, kLanes);
    const bool keeps = (softmax_.Wanted() & ~loss::kTopSums) == 0 && classes <= kLongestKept;
    const int64_t vectors_per_worker =
        keeps ? CeilDiv(padded + CeilDiv(classes, kBlock), kLanes) + kCacheLine : 0;
    LimitedPool workers(pool, Min(rows_.count, kMaxWorkers));
    const std::unique_ptr<Vec[]> memory(new Vec[workers.Threads() * vectors_per_worker]);

    const Segments segments(rows_, classes);
    ParallelFor(workers, rows_.count, 2 * segments.count * segments.cost,
                [&](int64_t begin, int64_t end, int worker) {
                  float* own = reinterpret_cast<float*>(memory.get() + worker * vectors_per_worker);
                  const Scanner<false> scanner = {softmax_, nullptr, nullptr,
                                                  keeps ? Kept{own, own + padded} : Kept{}};
                  for (int32_t row = begin; row < end; ++row) {
                    const Cotangents cotangents =
                        Finish(row, rows_.Skips(row) ? Partial{} : ScanRow(scanner, segments, row));
                    keeps ? writer_.FromKept(cotangents, row, scanner.kept)
                          : writer_.FromLogits(cotangents, {row, 0, rows_.width});
                  }
                });
  }

  const loss::WithGradientArgs& args_;
  const loss::Softmax& softmax_;
  const Rows& rows_;
  GradientWriter writer_;
};

}  // namespace

template <Isa>
void Run(Pool& pool, const loss::SumsArgs& args) {
  const Rows& rows = args.softmax.rows;
  WritePicked(pool, args, nullptr);
  if (ShortRows::Suit(args.softmax))
    return ForEachShortRows(pool, args.softmax,
                            [&](ShortRows& group, int64_t) { group.WriteSums(args); });
  ScanRows(pool, rows, args.scratch, Scanner<false>{args.softmax},
           [&](int32_t row, const Partial& total) {
             loss::WriteRow(args, row, total, loss::LabelLogit<Scalar>(rows, row));
           });
}

template <Isa>
void Run(Pool& pool, const loss::TangentArgs& args) {
  const loss::Softmax& softmax = args.primal.softmax;
  WritePicked(pool, args.primal, &args);
  if (ShortRows::Suit(softmax)) {
    return ForEachShortRows(pool, softmax, [&](ShortRows& group, int64_t) {
      group.WriteSums(args.primal);
      group.WriteTangents(args);
    });
  }
  const Scanner<true> scanner = {softmax, args.tangent, args.targets_tangent};
  ScanRows(pool, softmax.rows, args.primal.scratch, scanner, [&](int32_t row, const auto& total) {
    loss::WriteRow(args, row, total, loss::LabelLogit<Scalar>(softmax.rows, row));
  });
}

template <Isa>
void Run(Pool& pool, const loss::GradientArgs& args) {
  const Rows& rows = args.softmax.rows;
  AdviseHugePages(rows, args.gradient);
  if (args.of_targets) {
    const auto write =
        WithType(args.gradient.dtype, [](auto out) { return WriteTargetsGradient<decltype(out)>; });
    return ForEachSegment(pool, rows, [&](Span span) {
      ForEachBlock(span, [&](Span block) { write(args, block); });
    });
  }
  const GradientWriter writer(args.softmax, args.Pulled(), args.gradient);
  ForEachSegment(pool, rows, [&](Span span) {
    writer.FromLogits(Cotangents::Read(args.cotangents, rows, args.max, span.row), span);
  });
  if (!args.cotangents.picked) return;
  ForEachPick(pool, args.softmax, [&](int32_t row, int32_t pick) {
    if (rows.Skips(row)) return;
    loss::PullPicked<Scalar>(args, row, pick, [&](int32_t column, float value) {
      WithType(args.gradient.dtype, [&](auto out) {
        StoreOne(static_cast<decltype(out)*>(args.gradient.data) + rows.Offset(row) + column,
                 value);
      });
    });
  });
}

template <Isa>
void Run(Pool& pool, const loss::WithGradientArgs& args) {
  AdviseHugePages(args.primal.softmax.rows, args.gradient);
  WritePicked(pool, args.primal, nullptr);
  WithGradient(args).Run(pool);
}

template <Isa>
void Run(Pool& pool, const loss::CurvatureArgs& args) {
  const Rows& rows = args.primal.softmax.rows;
  AdviseHugePages(rows, args.primal.gradient);
  void (*write)(const loss::CurvatureArgs&, Span);
  loss::WithTypesAndShaper<M>(
      rows, args.primal.gradient.dtype, [&](auto type, auto out, auto shape) {
        write = WriteCurvature<decltype(type), decltype(out), decltype(shape)>;
      });
  ForEachSegment(pool, rows, [&](Span span) { write(args, span); });
}

template void Run<kIsa>(Pool&, const loss::SumsArgs&);
template void Run<kIsa>(Pool&, const loss::TangentArgs&);
template void Run<kIsa>(Pool&, const loss::GradientArgs&);
template void Run<kIsa>(Pool&, const loss::WithGradientArgs&);
template void Run<kIsa>(Pool&, const loss::CurvatureArgs&);

}  // namespace jaxlp::cpu
