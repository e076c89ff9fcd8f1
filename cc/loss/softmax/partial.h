// The sums over some of a row's columns, how they merge, and how a row's results are written.
// Here `M` is an arithmetic on one float.
#pragma once

#include "cc/base/long_sum.h"
#include "cc/loss/softmax/sums.h"

namespace jaxlp::loss {

// Reads a class outside the loops, whatever the types.
JAXLP_INLINE Column<float> ColumnAt(const Softmax& softmax, int32_t row, int32_t column) {
  const Rows& rows = softmax.rows;
  const auto read = [&](DType dtype, const void* data) JAXLP_INLINE_LAMBDA {
    return data ? ElementAt(dtype, data, rows.Offset(row) + column) : 0.0f;
  };
  return {read(rows.dtype, rows.logits), rows.class_weights ? rows.Weights(row)[column] : 1,
          read(softmax.targets_dtype, softmax.targets)};
}

// What is kept of a class that the sums leave out.
struct Held {
  float mass = 0, du = 0, d_mass = 0;
};

// The default value stands for no columns. A function's `set` is the args' `Wanted()`.
//
// With kMoment in the set, a partial leaves out its own first largest logit, and holds it in `top`
// until a larger one turns up.
template <typename M, SumSet kSet, bool kTangent>
struct Partial {
  float max = -kInfinity;
  int32_t argmax = kMaxInt32;
  Held top;
  Sums<M, kSet> sums;
  Sums<M, kTangent ? kSet : 0> tangents;

  JAXLP_INLINE static constexpr bool IsAroundTop(SumSet set) { return Has(set & kSet, kMoment); }

  // What the sums are measured from. It is finite so that -inf - shift is not NaN.
  JAXLP_INLINE float Shift() const { return Max(max, kLowest); }

  // Whether a class would be the new top.
  JAXLP_INLINE bool IsBeatenBy(float u, int32_t column) const {
    return u > max || (u == max && u > -kInfinity && column < argmax);
  }

  // Puts the top into the sums. Call this before `RaiseMax`, and then set `argmax` and `top` anew.
  JAXLP_INLINE void ReleaseTop(SumSet set, float s) {
    if (argmax == kMaxInt32) return;
    // Its weight is in the sums already. An infinite logit makes `e` NaN.
    const Element<M> x = {s, 0, 1 + (max - max), 0, top.mass};
    sums.Add(set, x);
    tangents.AddTangent(set, x, top.du, top.d_mass);
  }

  JAXLP_INLINE void RaiseMax(SumSet set, float s, float candidate) {
    const float old_shift = Shift();
    max = Max(max, candidate);
    const Element<M> step = Element<M>::Of(old_shift, Shift(), s);
    sums.Raise(set, {step.below, step.e});
    tangents.Raise(set, {step.below, step.e});
  }

  JAXLP_INLINE void Merge(SumSet set, float s, Partial other) {
    if (IsAroundTop(set)) {
      if (IsBeatenBy(other.max, other.argmax)) {
        ReleaseTop(set, s);
        argmax = other.argmax;
        top = other.top;
      } else {
        other.ReleaseTop(set, s);
      }
    }
    RaiseMax(set, s, other.max);
    other.RaiseMax(set, s, max);
    sums.Merge(set, other.sums);
    tangents.Merge(set, other.tangents);
  }
};

JAXLP_INLINE void WriteIfWanted(float* array, int64_t index, float value) {
  if (array) array[index] = value;
}

template <typename M, SumSet kSet>
JAXLP_INLINE void WriteSums(const SumArrays<float>& arrays, int32_t row,
                            const Sums<M, kSet>& sums) {
  Reducers<M>::ForEach(kAllSums, [&](auto reducer) JAXLP_INLINE_LAMBDA {
    WriteIfWanted(arrays.of[reducer.kSum], row, sums[reducer.kSum]);
  });
}

// u at a row's label, or -inf if that is no class.
template <typename M>
JAXLP_INLINE float LabelLogit(const Rows& rows, int32_t row) {
  const int32_t label = rows.labels[row];
  if (rows.Skips(row) || !rows.IsClass(label)) return -kInfinity;
  const float x = ElementAt(rows.dtype, rows.logits, rows.Offset(row) + label);
  return rows.IsShaped() ? Shaper<M>(rows)(x).u : x;
}

// Writes a whole row's results, but for `picked`. A skipped row's `total` is the default value.
// `label_logit` is from `LabelLogit`.
template <typename M, SumSet kSet, bool kTangent>
JAXLP_INLINE void WriteRow(const SumsArgs& args, int32_t row, Partial<M, kSet, kTangent> total,
                           float label_logit) {
  const Rows& rows = args.softmax.rows;
  const bool skipped = rows.Skips(row), around_top = total.IsAroundTop(args.softmax.Wanted());
  float pivot_logit = !skipped && rows.IsClass(rows.labels[row]) ? label_logit : 0;
  if (around_top && args.report_around_label) {
    total.sums[kRest] = RestAroundLabel<M>(total.sums[kRest], total.max, label_logit, 1.0f);
  } else if (around_top) {
    pivot_logit = total.argmax == kMaxInt32 ? 0 : total.max;
  }
  WriteIfWanted(args.max, row, skipped ? 0 : total.Shift());
  if (args.argmax) args.argmax[row] = skipped ? 0 : total.argmax;
  WriteSums(args.sums, row, total.sums);
  WriteIfWanted(args.sums.pivot_logit, row, pivot_logit);
  WriteIfWanted(args.sums.pivot_target, row, total.top.mass);
}

// u and its tangent at any column. Both are 0 if it is no class, or if the row is skipped.
struct Picked {
  float u, du;
};

template <typename M>
JAXLP_INLINE Picked Pick(const Rows& rows, const void* tangent, int32_t row, int32_t column) {
  if (rows.Skips(row) || !rows.IsClass(column)) return {0, 0};
  const int64_t index = rows.Offset(row) + column;
  const float x = ElementAt(rows.dtype, rows.logits, index);
  const Logit<float> logit = rows.IsShaped() ? Shaper<M>(rows)(x) : Unshaped<M>(rows)(x);
  const float dx = tangent ? ElementAt(rows.dtype, tangent, index) : 0;
  return {logit.u, logit.slope * logit.UnlessMasked(dx)};
}

template <typename M, SumSet kSet>
JAXLP_INLINE void WriteRow(const TangentArgs& args, int32_t row, Partial<M, kSet, true> total,
                           float label_logit) {
  const Softmax& softmax = args.primal.softmax;
  const Rows& rows = softmax.rows;
  if (args.given_max && !rows.Skips(row))
    total.RaiseMax(softmax.Wanted(), rows.RowScale(row), args.given_max[row]);
  WriteRow(args.primal, row, total, label_logit);
  WriteSums(args.tangents, row, total.tangents);
  const float du = total.IsAroundTop(softmax.Wanted())
                       ? total.top.du
                       : Pick<M>(rows, args.tangent, row, rows.labels[row]).du;
  WriteIfWanted(args.tangents.pivot_logit, row, du);
  WriteIfWanted(args.tangents.pivot_target, row, total.top.d_mass);
}

// Writes `picked` for one of a row's picks. `tangents` may be null.
template <typename M>
JAXLP_INLINE void WritePicked(const SumsArgs& args, const TangentArgs* tangents, int32_t row,
                              int32_t pick) {
  const Softmax& softmax = args.softmax;
  const int64_t index = int64_t{row} * softmax.picks_per_row + pick;
  const Picked picked =
      Pick<M>(softmax.rows, tangents ? tangents->tangent : nullptr, row, softmax.picks[index]);
  WriteIfWanted(args.sums.picked, index, picked.u);
  if (tangents) WriteIfWanted(tangents->tangents.picked, index, picked.du);
}

// If `pick` is the first of a kept row's picks of some class, calls `store(column, gradient)` with
// the whole gradient of that logit.
template <typename M, typename Store>
JAXLP_INLINE void PullPicked(const GradientArgs& args, int32_t row, int32_t pick, Store store) {
  const Softmax& softmax = args.softmax;
  const Rows& rows = softmax.rows;
  const int64_t first = int64_t{row} * softmax.picks_per_row;
  const int32_t* picks = softmax.picks + first;
  const int32_t column = picks[pick];
  if (!rows.IsClass(column) || (pick > 0 && picks[pick - 1] == column)) return;
  float picked = 0, recent = 0;
  for (; pick < softmax.picks_per_row && picks[pick] == column; ++pick) {
    recent += args.cotangents.picked[first + pick];
    Carry(picked, recent);
  }
  const auto cotangents = Cotangents<M>::Read(args.cotangents, rows, args.max, row);
  store(column,
        cotangents.OfAnyLogit(args.Pulled(), Shaper<M>(rows), ColumnAt(softmax, row, column),
                              column == rows.labels[row], picked));
}

// The cotangents of a kept row from its `total`, with the label as the pivot.
template <typename M, SumSet kPulled, SumSet kSet>
JAXLP_INLINE Cotangents<M, kPulled> CotangentsOf(const WithGradientArgs& args, int32_t row,
                                                 const Partial<M, kSet, false>& total,
                                                 float label_logit) {
  const Softmax& softmax = args.primal.softmax;
  const float s = softmax.rows.RowScale(row);
  float rest = total.sums[kRest];
  if (total.IsAroundTop(softmax.Wanted()))
    rest = RestAroundLabel<M>(rest, total.max, label_logit, s);
  return CotangentsOf<M, kPulled>(FactorsAt(args.factors, row), total.Shift(), s, rest,
                                  label_logit);
}

}  // namespace jaxlp::loss
