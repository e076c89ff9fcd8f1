// The divergence kernels on the CPU. They work on blocks of floats, whatever the types.
#include "cc/cpu/kernels.h"
#include "cc/loss/cpu_row_group.h"
#include "cc/loss/divergence.h"

namespace jaxlp::cpu {
namespace {

using Compared = loss::Compared<Vec>;

// Which side's slopes a kernel needs.
struct Wanted {
  bool student, teacher;
};

// Some of one side's logits.
struct SideBlock {
  Floats u, slopes;
  bool has_slopes;
  Prefetcher ahead;

  SideBlock(const Rows& rows, Span block, bool needs_slopes)
      : has_slopes(needs_slopes && rows.IsShaped()), ahead(Stream::OfLogits(rows, block)) {
    Shape(rows, Stream::OfLogits(rows, block), block.length, u, has_slopes ? &slopes : nullptr);
  }

  SideBlock(const RowGroup& group, const SideBlock& flat)
      : has_slopes(flat.has_slopes), ahead(flat.ahead) {
    group.ToColumns(flat.u, u);
    if (has_slopes) group.ToColumns(flat.slopes, slopes);
  }

  JAXLP_INLINE loss::Logit<Vec> At(int64_t i) const {
    const loss::Logit<Vec> logit = {Load(u.at + i)};
    return {logit.u, has_slopes ? Load(slopes.at + i) : logit.UnlessMasked(M::Splat(1))};
  }
};

// Calls `body(begin, end)` for stretches of a block that each lane can sum in one chain.
template <typename Body>
JAXLP_INLINE void ForEachStretch(int64_t length, Body body) {
  constexpr int64_t kStretch = kLongestChain * kLanes;
  for (int64_t begin = 0; begin < length; begin += kStretch)
    body(begin, Min(begin + kStretch, length));
}

// Both sides of a block of one row, or of a group of short rows. Results are lane by lane.
class PairBlock {
 public:
  PairBlock(const loss::Pair& pair, Span block, Wanted wanted)
      : beta_(pair.beta),
        length_(block.length),
        normalizers_(loss::Comparison<M, false>::NormalizersOf(pair, block.row)),
        student_(pair.student.rows, block, wanted.student),
        teacher_(pair.teacher.rows, block, wanted.teacher) {}

  PairBlock(const loss::Pair& pair, const RowGroup& group, const RowGroup& other, Wanted wanted)
      : beta_(pair.beta),
        length_(group.Classes() * kLanes),
        normalizers_{group.RowScale(), group.Read(pair.student.max), group.Read(pair.student.total),
                     group.Read(pair.teacher.max), group.Read(pair.teacher.total)},
        student_(group, {pair.student.rows, group.Flat(), wanted.student}),
        teacher_(other, {pair.teacher.rows, other.Flat(), wanted.teacher}) {}

  loss::DivergenceSums<Vec> Sums() const {
    loss::DivergenceSums<Vec> total;
    WithComparison([&](const auto compare) JAXLP_INLINE_LAMBDA {
      ForEachStretch(length_, [&](int64_t begin, int64_t end) JAXLP_INLINE_LAMBDA {
        loss::DivergenceSums<Vec> sums;
        for (int64_t i = begin; i < end; i += kLanes) sums.Merge(At(compare, i).terms);
        total.Merge(sums);
      });
    });
    return total;
  }

  // `factor` times the divergence's gradient in one side's stored logits.
  void Gradient(bool of_other, Vec pull, Vec factor, Floats& gradient) const {
    factor *= normalizers_.s;
    WithComparison([&](const auto compare) JAXLP_INLINE_LAMBDA {
      const auto write = [&](const SideBlock& side, auto slope_of) JAXLP_INLINE_LAMBDA {
        for (int64_t i = 0; i < length_; i += kLanes)
          Store(gradient.at + i, slope_of(At(compare, i)) * (side.At(i).slope * factor));
      };
      if (of_other) return write(teacher_, [&](const Compared& at) { return at.OtherSlope(pull); });
      write(student_, [&](const Compared& at) { return at.Slope(pull); });
    });
  }

  // The divergence's slope along one side's tangent `dx`.
  Vec Slope(bool of_other, Vec pull, const Floats& dx, Prefetcher ahead) const {
    Floats gradient;
    Gradient(of_other, pull, M::Splat(1), gradient);
    const SideBlock& side = of_other ? teacher_ : student_;
    Vec total = {};
    ForEachStretch(length_, [&](int64_t begin, int64_t end) {
      Vec sum = {};
      for (int64_t i = begin; i < end; i += kLanes) {
        ahead.After(i);
        sum += side.At(i).UnlessMasked(Load(gradient.at + i) * Load(dx.at + i));
      }
      total += sum;
    });
    return total;
  }

 private:
  template <typename Visitor>
  JAXLP_INLINE void WithComparison(Visitor visit) const {
    if (beta_ > 0) return visit(loss::Comparison<M, true>(beta_, normalizers_));
    visit(loss::Comparison<M, false>(beta_, normalizers_));
  }

  // What fills the last vector is masked on both sides, so its terms are 0.
  template <typename Comparison>
  JAXLP_INLINE Compared At(const Comparison& compare, int64_t i) const {
    student_.ahead.After(i);
    teacher_.ahead.After(i);
    return compare(Load(student_.u.at + i), Load(teacher_.u.at + i));
  }

  const float beta_;
  const int64_t length_;
  const loss::Normalizers<Vec> normalizers_;
  const SideBlock student_, teacher_;
};

// If both sides have short rows, calls `visit(student's group, teacher's group)` and returns true.
template <typename Visitor>
bool RunInGroups(Pool& pool, const loss::Pair& pair, Visitor visit) {
  if (!RowGroup::Fits(pair.student.rows) || !RowGroup::Fits(pair.teacher.rows)) return false;
  ForEachGroup(pool, pair.student.rows, [&](int32_t first) {
    visit(RowGroup(pair.student.rows, first), RowGroup(pair.teacher.rows, first));
  });
  return true;
}

// See `ScanSpan`.
struct ValueScanner {
  using Partial = loss::DivergenceSums<float>;

  const loss::Pair& pair;

  void Add(Partial& partial, Span block) const {
    const loss::DivergenceSums<Vec> sums = PairBlock(pair, block, {}).Sums();
    partial.Merge({SumOfLanes(sums.divergence), SumOfLanes(sums.pull), SumOfLanes(sums.other_pull),
                   SumOfLanes(sums.excess)});
  }

  void Merge(Partial& partial, int32_t, const Partial& other) const { partial.Merge(other); }
};

// One side's operands of the tangent kernel.
struct Moving {
  bool is_other;
  const Rows& rows;
  const void* tangent;
  const float* pull;
};

struct TangentScanner {
  struct Partial {
    float slope = 0;
  };

  const loss::DivergenceTangentArgs& args;

  Wanted Sides() const { return {args.tangent != nullptr, args.other_tangent != nullptr}; }

  template <typename Visitor>
  void ForEachMoving(Visitor visit) const {
    if (args.tangent) visit(Moving{false, args.pair.student.rows, args.tangent, args.pull});
    if (args.other_tangent)
      visit(Moving{true, args.pair.teacher.rows, args.other_tangent, args.other_pull});
  }

  void Add(Partial& partial, Span block) const {
    const PairBlock pair(args.pair, block, Sides());
    ForEachMoving([&](const Moving& side) {
      const Stream tangent = Stream::Of(side.rows.dtype, side.tangent, side.rows, block);
      Floats dx;
      Widen(tangent, block.length, dx);
      partial.slope += SumOfLanes(
          pair.Slope(side.is_other, M::Splat(side.pull[block.row]), dx, Prefetcher(tangent)));
    });
  }

  void Merge(Partial& partial, int32_t, Partial other) const { partial.slope += other.slope; }

  void WriteGroup(const RowGroup& group, const RowGroup& other) const {
    const PairBlock pair(args.pair, group, other, Sides());
    Vec slope = {};
    ForEachMoving([&](const Moving& side) {
      const RowGroup& own = side.is_other ? other : group;
      const Stream tangent = Stream::Of(side.rows.dtype, side.tangent, side.rows, own.Flat());
      Floats dx;
      own.ReadColumns(side.rows.dtype, side.tangent, dx);
      slope += pair.Slope(side.is_other, group.Read(side.pull), dx, Prefetcher(tangent));
    });
    group.Write(args.slope, slope);
  }
};

}  // namespace

template <Isa>
void Run(Pool& pool, const loss::DivergenceArgs& args) {
  const auto write_group = [&](const RowGroup& group, const RowGroup& other) {
    const loss::DivergenceSums<Vec> sums = PairBlock(args.pair, group, other, {}).Sums();
    group.Write(args.divergence, sums.divergence);
    group.Write(args.pull, sums.pull);
    group.Write(args.other_pull, sums.other_pull);
    group.Write(args.excess, sums.excess);
  };
  if (RunInGroups(pool, args.pair, write_group)) return;
  ScanRows(pool, args.pair.student.rows, args.scratch, ValueScanner{args.pair},
           [&](int32_t row, const ValueScanner::Partial& total) { total.Write(args, row); });
}

template <Isa>
void Run(Pool& pool, const loss::DivergenceTangentArgs& args) {
  const TangentScanner scanner = {args};
  const auto write_group = [&](const RowGroup& group, const RowGroup& other) {
    scanner.WriteGroup(group, other);
  };
  if (RunInGroups(pool, args.pair, write_group)) return;
  ScanRows(pool, args.pair.student.rows, args.scratch, scanner,
           [&](int32_t row, TangentScanner::Partial total) { args.slope[row] = total.slope; });
}

template <Isa>
void Run(Pool& pool, const loss::DivergenceGradientArgs& args) {
  const Rows& rows = args.of_other ? args.pair.teacher.rows : args.pair.student.rows;
  const float* pull = args.of_other ? args.other_pull : args.pull;
  const Wanted wanted = {!args.of_other, args.of_other};
  AdviseHugePages(rows, args.gradient);

  const auto write_group = [&](const RowGroup& group, const RowGroup& other) {
    Floats gradient;
    PairBlock(args.pair, group, other, wanted)
        .Gradient(args.of_other, group.Read(pull), group.Read(args.cotangent), gradient);
    (args.of_other ? other : group).WriteColumns(gradient, args.gradient);
  };
  if (RunInGroups(pool, args.pair, write_group)) return;

  const auto write_block = [&](Span block) {
    const Span live = block.Live(rows);
    void* out = block.In(args.gradient, rows);
    ZeroFrom(live.length, block.length, args.gradient.dtype, out);
    if (live.length == 0) return;
    Floats gradient;
    PairBlock(args.pair, live, wanted)
        .Gradient(args.of_other, M::Splat(pull[block.row]), M::Splat(args.cotangent[block.row]),
                  gradient);
    Narrow(gradient, live.length, args.gradient.dtype, out);
  };
  ForEachSegment(pool, rows, [&](Span span) { ForEachBlock(span, write_block); });
}

template void Run<kIsa>(Pool&, const loss::DivergenceArgs&);
template void Run<kIsa>(Pool&, const loss::DivergenceTangentArgs&);
template void Run<kIsa>(Pool&, const loss::DivergenceGradientArgs&);

}  // namespace jaxlp::cpu
