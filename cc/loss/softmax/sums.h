// The reducers taken together: what an element adds to a row's sums, and its derivatives.
#pragma once

#include "cc/loss/shaper.h"
#include "cc/loss/softmax/reducers.h"

namespace jaxlp::loss {

JAXLP_INLINE constexpr int CountOf(SumSet set) {
  int count = 0;
  for (int sum = 0; sum < kSumCount; ++sum) count += Has(set, Sum(sum));
  return count;
}

// The sums in kSet, or their tangents or cotangents. A function's `set` narrows them at run time.
template <typename M, SumSet kSet = kAllSums>
struct Sums {
  using Real = typename M::Real;

  Real values[Max(CountOf(kSet), 1)] = {};

  JAXLP_INLINE Real& operator[](Sum sum) { return values[IndexOf(sum)]; }
  JAXLP_INLINE Real operator[](Sum sum) const {
    return Has(kSet, sum) ? values[IndexOf(sum)] : Real{};
  }

  // Calls `visit(reducer, sum)`.
  template <typename Visitor>
  JAXLP_INLINE void Update(SumSet set, Visitor visit) {
    Reducers<M>::ForEach(set & kSet, [&](auto reducer) JAXLP_INLINE_LAMBDA {
      Real& sum = (*this)[reducer.kSum];
      sum = visit(reducer, sum);
    });
  }

  JAXLP_INLINE void Add(SumSet set, const Element<M>& x) {
    Update(set, [&](auto reducer, Real sum) JAXLP_INLINE_LAMBDA { return reducer.Add(sum, x); });
  }

  JAXLP_INLINE void AddTangent(SumSet set, const Element<M>& x, Real du, Real d_mass = Real{}) {
    Update(set, [&](auto reducer, Real sum) JAXLP_INLINE_LAMBDA {
      return reducer.AddMassSlope(reducer.AddSlope(sum, du, x), x.UnlessAbsent(d_mass), x);
    });
  }

  template <SumSet kOther>
  JAXLP_INLINE void Merge(SumSet set, const Sums<M, kOther>& other) {
    Update(set,
           [&](auto reducer, Real sum) JAXLP_INLINE_LAMBDA { return sum + other[reducer.kSum]; });
  }

  JAXLP_INLINE void Raise(SumSet set, Rise rise) {
    const Sums old = *this;
    Update(set, [&](auto reducer, Real) JAXLP_INLINE_LAMBDA { return reducer.Raised(old, rise); });
  }

  // Of cotangents: `sum` plus the gradient in u.
  JAXLP_INLINE Real Pull(SumSet set, const Element<M>& x, Real sum = Real{}) const {
    Reducers<M>::ForEach(set & kSet, [&](auto reducer) JAXLP_INLINE_LAMBDA {
      sum = reducer.AddSlope(sum, (*this)[reducer.kSum], x);
    });
    return sum;
  }

  // Of cotangents: the gradient in the mass.
  JAXLP_INLINE Real PullMass(SumSet set, const Element<M>& x) const {
    Real sum = {};
    Reducers<M>::ForEach(set & kSet, [&](auto reducer) JAXLP_INLINE_LAMBDA {
      sum = reducer.AddMassSlope(sum, (*this)[reducer.kSum], x);
    });
    return x.UnlessAbsent(sum);
  }

 private:
  JAXLP_INLINE static constexpr int IndexOf(Sum sum) { return CountOf(kSet & (Only(sum) - 1)); }
};

// One class of one row, or a vector of them, as it lies in memory.
template <typename Real>
struct Column {
  Real x, weight = {}, target = {};
  Real dx = {};  // The tangent of x.
};

// All that a row's gradient depends on, apart from its elements.
template <typename M, SumSet kSet = kAllSums>
struct Cotangents {
  using Real = typename M::Real;

  Real max, s;
  Sums<M, kSet> sums;
  Real pivot_logit = {}, pivot_target = {};

  JAXLP_INLINE static Cotangents Read(const SumArrays<const float>& arrays, const Rows& rows,
                                      const float* max, int32_t row) {
    const auto read = [&](const float* array)
                          JAXLP_INLINE_LAMBDA { return M::Splat(array ? array[row] : 0); };
    return Read(arrays, read(max), M::Splat(rows.RowScale(row)), read);
  }

  // `read(array)` gives this row's cotangent, or 0 for null.
  template <typename Reader>
  JAXLP_INLINE static Cotangents Read(const SumArrays<const float>& arrays, Real max, Real s,
                                      Reader read) {
    Cotangents found = {max, s};
    found.sums.Update(kSet, [&](auto reducer, Real)
                                JAXLP_INLINE_LAMBDA { return read(arrays.of[reducer.kSum]); });
    found.pivot_logit = read(arrays.pivot_logit);
    found.pivot_target = read(arrays.pivot_target);
    return found;
  }

  JAXLP_INLINE Element<M> ElementOf(Real u, const Column<Real>& column) const {
    return Element<M>::Of(u, max, s, column.weight, column.weight * column.target);
  }

  // The gradient in u. `picked` is the sum of the cotangents of the picks of this class.
  JAXLP_INLINE Real Pull(SumSet set, const Element<M>& x, bool is_pivot,
                         Real picked = Real{}) const {
    return is_pivot ? sums.Pull(set, x.AsPivot(), pivot_logit + picked) : sums.Pull(set, x, picked);
  }

  // The gradient in the stored logit.
  template <typename Shape>
  JAXLP_INLINE Real OfLogit(SumSet set, Shape shape, const Column<Real>& column) const {
    const Logit<Real> logit = shape(column.x);
    const Real pull = Pull(set, ElementOf(logit.u, column), /*is_pivot=*/false);
    const bool vanishes_if_masked = (set & kSet & ~kTopSums) == 0;
    return Shape::kIsIdentity && vanishes_if_masked ? pull : pull * logit.slope;
  }

  // The same for any class, also the pivot or a picked one.
  template <typename Shape>
  JAXLP_INLINE Real OfAnyLogit(SumSet set, Shape shape, const Column<Real>& column, bool is_pivot,
                               Real picked = Real{}) const {
    const Logit<Real> logit = shape(column.x);
    return Pull(set, ElementOf(logit.u, column), is_pivot, picked) * logit.slope;
  }

  template <typename Shape>
  JAXLP_INLINE Real OfTarget(SumSet set, Shape shape, const Column<Real>& column,
                             bool is_pivot) const {
    const Real pull =
        is_pivot ? pivot_target : sums.PullMass(set, ElementOf(shape(column.x).u, column));
    return column.weight * UnlessZero(column.weight, pull);
  }

  // The tangent of the logit's gradient, for `rest` and the smoothing's sums. `moved` holds the
  // tangents of these cotangents.
  template <typename Shape>
  JAXLP_INLINE Real Curvature(SumSet set, Shape shape, const Column<Real>& column, bool is_pivot,
                              Cotangents moved) const {
    const Logit<Real> logit = shape(column.x);
    const Element<M> x = ElementOf(logit.u, column);
    // e moves by s * e * du, which is as if the cotangent of `rest` did.
    moved.sums[kRest] = M::Fma(sums[kRest] * s, shape.Tangent(logit, column.dx), moved.sums[kRest]);
    Real pull = moved.Pull(set, x, is_pivot);
    if constexpr (!Shape::kIsIdentity)
      pull = M::Fma(Pull(set, x, is_pivot), shape.Bend(logit, column.dx), pull);
    return pull * logit.slope;
  }
};

// `rest` with the label as the pivot, from that with the top as the pivot. The label's logit is
// -inf if it is no class. Where the label is not the top the result is at least 1, so it keeps its
// digits.
template <typename M, typename Real>
JAXLP_INLINE Real RestAroundLabel(Real rest, Real top_logit, Real label_logit, Real s) {
  const Real max = Max(top_logit, M::Splat(kLowest));
  return rest + (Element<M>::Of(top_logit, max, s).e - Element<M>::Of(label_logit, max, s).e);
}

// The cotangents of the loss that `factors` describes, with the label as the pivot. The label's
// logit is -inf if it is no class.
template <typename M, SumSet kSet, typename Real>
JAXLP_INLINE Cotangents<M, kSet> CotangentsOf(const Factors<Real>& factors, Real max, Real s,
                                              Real rest, Real label_logit) {
  const Real at_label = Element<M>::Of(label_logit, max, s).e;
  const Real inverse = M::Divide(M::Splat(1), rest + at_label);
  const Real lse = M::Fma(s, max, Log1p<M>(rest + (at_label - 1)));
  const Real per_lse =
      M::Fma(2 * factors.lse_squared, UnlessZero(factors.lse_squared, lse), factors.lse);

  Cotangents<M, kSet> cotangents = {max, s};
  cotangents.sums[kRest] = (factors.nll + per_lse) * inverse;
  if constexpr (Has(kSet, kGap)) cotangents.sums[kGap] = -s * factors.logit;
  // In this form, a confident row's p - 1 does not cancel.
  cotangents.pivot_logit = s * (per_lse * at_label - factors.nll * rest) * inverse;
  return cotangents;
}

// The same for soft targets, with the top as the pivot. Its own target makes it a label of that
// weight, and each other class's term is its target times lse, less its target times z.
template <typename M, typename Real>
JAXLP_INLINE Cotangents<M> CotangentsOfTargets(const Factors<Real>& factors, Real s, Real top_logit,
                                               Real top_target, const Sums<M>& sums) {
  const Factors<Real> as_label = {
      factors.nll * top_target, M::Fma(factors.nll, sums[kTargetMass], factors.lse),
      factors.lse_squared * (top_target + sums[kTargetMass]), factors.logit};
  const Real max = Max(top_logit, M::Splat(kLowest));
  auto cotangents = CotangentsOf<M, kAllSums>(as_label, max, s, sums[kRest], top_logit);
  cotangents.sums[kTargetGap] = s * factors.nll;
  return cotangents;
}

JAXLP_INLINE Factors<float> FactorsAt(const Factors<PerRow>& factors, int32_t row) {
  return {factors.nll.At(row), factors.lse.At(row), factors.lse_squared.At(row),
          factors.logit.At(row)};
}

}  // namespace jaxlp::loss
