// The divergence kernels on the CPU. They work on blocks of floats, whatever the types.
#include "cc/cpu/kernels.h"
#include "cc/loss/cpu_segments.h"
#include "cc/loss/divergence.h"

namespace jaxlp::cpu {
namespace {

using Compared = loss::Compared<Vec>;

// A block of one side.
class SideBlock {
 public:
  SideBlock(const Rows& rows, Span block, bool needs_slopes)
      : ahead_(Stream::OfLogits(rows, block)), is_shaped_(rows.IsShaped()) {
    Shape(rows, Stream::OfLogits(rows, block), block.length, u_, needs_slopes ? &slopes_ : nullptr);
  }

  JAXLP_INLINE Vec U(int64_t i) const {
    ahead_.After(i);
    return Load(u_.at + i);
  }

  JAXLP_INLINE loss::Logit<Vec> Logit(int64_t i) const {
    const loss::Logit<Vec> logit = {Load(u_.at + i)};
    return {logit.u, is_shaped_ ? Load(slopes_.at + i) : logit.UnlessMasked(M::Splat(1))};
  }

 private:
  const Prefetcher ahead_;
  const bool is_shaped_;
  Floats u_, slopes_;
};

// Calls `visit(index, compared)` for each vector of [begin, end). The padding is masked on both
// sides, so its terms are 0.
template <typename Visitor>
JAXLP_INLINE void Compare(const loss::Pair& pair, int32_t row, const SideBlock& student,
                          const SideBlock& teacher, int64_t begin, int64_t end, Visitor visit) {
  const auto run = [&](const auto compare) JAXLP_INLINE_LAMBDA {
    for (int64_t i = begin; i < end; i += kLanes) visit(i, compare(student.U(i), teacher.U(i)));
  };
  pair.beta > 0 ? run(loss::Comparison<M, true>(pair, row))
                : run(loss::Comparison<M, false>(pair, row));
}

// Calls `body(begin, end)` for stretches of a block that each lane can sum in one chain.
template <typename Body>
JAXLP_INLINE void ForEachStretch(int64_t length, Body body) {
  constexpr int64_t kStretch = kLongestChain * kLanes;
  for (int64_t begin = 0; begin < length; begin += kStretch)
    body(begin, Min(begin + kStretch, length));
}

// See `ScanSpan`.
struct ValueScanner {
  using Partial = loss::DivergenceSums<float>;

  const loss::Pair& pair;

  void Add(Partial& partial, Span block) const {
    const SideBlock student(pair.student.rows, block, /*needs_slopes=*/false);
    const SideBlock teacher(pair.teacher.rows, block, /*needs_slopes=*/false);
    loss::DivergenceSums<Vec> total;
    ForEachStretch(block.length, [&](int64_t begin, int64_t end) JAXLP_INLINE_LAMBDA {
      loss::DivergenceSums<Vec> sums;
      Compare(pair, block.row, student, teacher, begin, end,
              [&](int64_t, const Compared& compared)
                  JAXLP_INLINE_LAMBDA { sums.Merge(compared.terms); });
      total.Merge(sums);
    });
    partial.Merge({SumOfLanes(total.divergence), SumOfLanes(total.pull),
                   SumOfLanes(total.other_pull), SumOfLanes(total.excess)});
  }

  void Merge(Partial& partial, int32_t, const Partial& other) const { partial.Merge(other); }
};

// The slopes of a row's divergence in s * u, or with `of_other` in s * u'.
void WriteSlopes(const loss::Pair& pair, Span block, const SideBlock& student,
                 const SideBlock& teacher, bool of_other, float pull, Floats& slopes) {
  const auto write = [&](auto slope_of) JAXLP_INLINE_LAMBDA {
    Compare(pair, block.row, student, teacher, 0, block.length,
            [&](int64_t i, const Compared& compared)
                JAXLP_INLINE_LAMBDA { Store(slopes.at + i, slope_of(compared)); });
  };
  if (of_other) return write([&](const Compared& compared) { return compared.OtherSlope(pull); });
  write([&](const Compared& compared) { return compared.Slope(pull); });
}

// sum_j slopes[j] * du[j]
float Along(Stream tangent, int length, const SideBlock& side, const Floats& slopes) {
  Floats dx;
  Widen(tangent, length, dx);
  Vec total = {};
  ForEachStretch(length, [&](int64_t begin, int64_t end) {
    Vec sum = {};
    for (int64_t i = begin; i < end; i += kLanes) {
      Prefetcher(tangent).After(i);
      const loss::Logit<Vec> logit = side.Logit(i);
      sum += logit.UnlessMasked(Load(slopes.at + i) * logit.slope * Load(dx.at + i));
    }
    total += sum;
  });
  return SumOfLanes(total);
}

struct TangentScanner {
  struct Partial {
    float slope = 0;
  };

  const loss::DivergenceTangentArgs& args;

  void Add(Partial& partial, Span block) const {
    const Rows &rows = args.pair.student.rows, &other = args.pair.teacher.rows;
    const SideBlock student(rows, block, /*needs_slopes=*/args.tangent);
    const SideBlock teacher(other, block, /*needs_slopes=*/args.other_tangent);
    Floats slopes;
    if (args.tangent) {
      WriteSlopes(args.pair, block, student, teacher, /*of_other=*/false, args.pull[block.row],
                  slopes);
      partial.slope +=
          Along(Stream::Of(rows.dtype, args.tangent, rows, block), block.length, student, slopes);
    }
    if (args.other_tangent) {
      WriteSlopes(args.pair, block, student, teacher, /*of_other=*/true, args.other_pull[block.row],
                  slopes);
      partial.slope += Along(Stream::Of(other.dtype, args.other_tangent, other, block),
                             block.length, teacher, slopes);
    }
  }

  void Merge(Partial& partial, int32_t, Partial other) const { partial.slope += other.slope; }
};

// `rows` are those of the gradient's side.
void WriteGradient(const loss::DivergenceGradientArgs& args, const Rows& rows, Span block) {
  const Span live = block.Live(rows);
  const SideBlock student(args.pair.student.rows, live, /*needs_slopes=*/!args.of_other);
  const SideBlock teacher(args.pair.teacher.rows, live, /*needs_slopes=*/args.of_other);
  Floats slopes;
  const float pull = (args.of_other ? args.other_pull : args.pull)[block.row];
  WriteSlopes(args.pair, live, student, teacher, args.of_other, pull, slopes);
  const SideBlock& side = args.of_other ? teacher : student;
  const float factor = args.cotangent[block.row] * rows.RowScale(block.row);
  WithType(args.gradient.dtype, [&](auto type) {
    auto* out =
        static_cast<decltype(type)*>(args.gradient.data) + rows.Offset(block.row) + block.begin;
    WriteVectors(out, live.length, [&](int64_t i, auto) JAXLP_INLINE_LAMBDA {
      return Load(slopes.at + i) * side.Logit(i).slope * factor;
    });
    memset(out + live.length, 0, (block.length - live.length) * sizeof(type));
  });
}

}  // namespace

template <Isa>
void Run(Pool& pool, const loss::DivergenceArgs& args) {
  ScanRows(pool, args.pair.student.rows, args.scratch, ValueScanner{args.pair},
           [&](int32_t row, const ValueScanner::Partial& total) { total.Write(args, row); });
}

template <Isa>
void Run(Pool& pool, const loss::DivergenceTangentArgs& args) {
  const Rows& rows = args.pair.student.rows;
  ScanRows(pool, rows, args.scratch, TangentScanner{args},
           [&](int32_t row, TangentScanner::Partial total) {
             args.slope[row] = rows.Skips(row) ? 0 : total.slope * rows.RowScale(row);
           });
}

template <Isa>
void Run(Pool& pool, const loss::DivergenceGradientArgs& args) {
  const Rows& rows = args.of_other ? args.pair.teacher.rows : args.pair.student.rows;
  AdviseHugePages(rows, args.gradient);
  ForEachSegment(pool, rows, [&](Span span) {
    ForEachBlock(span, [&](Span block) { WriteGradient(args, rows, block); });
  });
}

template void Run<kIsa>(Pool&, const loss::DivergenceArgs&);
template void Run<kIsa>(Pool&, const loss::DivergenceTangentArgs&);
template void Run<kIsa>(Pool&, const loss::DivergenceGradientArgs&);

}  // namespace jaxlp::cpu
