// The arithmetic of divergence_args.h, once for all back ends. See base/polynomial.h for `M`.
#pragma once

#include "cc/base/elementary.h"
#include "cc/loss/divergence_args.h"

namespace jaxlp::loss {

// What a class adds to each result of `DivergenceArgs`, or the sums of that.
template <typename Real>
struct DivergenceSums {
  Real divergence = {}, pull = {}, other_pull = {}, excess = {};

  JAXLP_INLINE void Merge(const DivergenceSums& other) {
    divergence += other.divergence;
    pull += other.pull;
    other_pull += other.other_pull;
    excess += other.excess;
  }

  JAXLP_INLINE void Write(const DivergenceArgs& args, int32_t row) const {
    args.divergence[row] = divergence;
    args.pull[row] = pull;
    args.other_pull[row] = other_pull;
    args.excess[row] = excess;
  }
};

// One class of both sides, or a vector of them.
template <typename Real>
struct Compared {
  Real student, teacher;  // S and T
  DivergenceSums<Real> terms;

  // The slopes of a row's divergence in s * u and s * u'.
  JAXLP_INLINE Real Slope(float pull) const { return terms.pull - pull * student; }
  JAXLP_INLINE Real OtherSlope(float pull) const { return terms.other_pull - pull * teacher; }
};

// Compares the classes of one row. kMixed says that beta is not 0.
//
// Where S is near T, phi is a small difference of large terms. It then comes from a series in
// r = log(S / T), and r comes from the difference of the logits.
template <typename M, bool kMixed>
class Comparison {
 public:
  using Real = typename M::Real;

  JAXLP_INLINE Comparison(const Pair& pair, int32_t row)
      : s_(pair.student.rows.RowScale(row)),
        beta_(pair.beta),
        max_(pair.student.max[row]),
        other_max_(pair.teacher.max[row]),
        per_total_(1 / pair.student.total[row]),
        per_other_total_(1 / pair.teacher.total[row]),
        log_totals_(Log<M>(M::Splat(pair.student.total[row] / pair.teacher.total[row]))) {
    // The difference of two close logits is exact, unlike their distances from the maxima.
    const float gap = max_ - other_max_;
    const bool close = -1 < s_ * gap && s_ * gap < 1;
    origin_ = close ? 0 : max_;
    other_origin_ = close ? 0 : other_max_;
    gap_ = close ? gap : 0;
  }

  JAXLP_INLINE Compared<Real> operator()(Real u, Real other_u) const {
    const Real student = M::Exp2((u - max_) * (s_ * kLog2E)) * per_total_;
    const Real teacher = M::Exp2((other_u - other_max_) * (s_ * kLog2E)) * per_other_total_;
    const Real r =
        M::Fma((u - origin_) - (other_u - other_origin_) - gap_, M::Splat(s_), -log_totals_);
    if constexpr (!kMixed) {
      return {student, teacher, Forward(student, teacher, r)};
    } else {
      if (beta_ >= 0.5f) return {student, teacher, Mixed(student, teacher, r, 1 - beta_)};
      const DivergenceSums<Real> terms = Mixed(teacher, student, -r, beta_);
      return {student, teacher, {terms.divergence, terms.other_pull, terms.pull, -terms.excess}};
    }
  }

 private:
  // exp(t) - 1 - t for |t| < 1. The minimax fit has a relative error of 9.1e-8.
  JAXLP_INLINE static Real Remainder(Real t) {
    return t * t *
           Polynomial<M>(t, 0.5f, 0.16666694f, 0.0416665748f, 0.00833101012f, 0.00138904713f,
                         0.000203194504f, 2.49970435e-05f);
  }

  JAXLP_INLINE static DivergenceSums<Real> Forward(Real student, Real teacher, Real r) {
    const auto near = r * r < 1;
    const Real linear = teacher * UnlessZero(teacher, r), quadratic = teacher * Remainder(r);
    const Real excess = near ? linear + quadratic : student - teacher;
    return {near ? quadratic : excess - linear, excess, -linear, excess};
  }

  // The terms with `light` as the student, whose `share` of the mixture is at most a half. Nothing
  // then cancels, however small that share is. t = log(light / heavy).
  JAXLP_INLINE static DivergenceSums<Real> Mixed(Real light, Real heavy, Real t, float share) {
    // From this t on, the mixture is share * light. So it is where `heavy` has underflowed.
    constexpr float kFarthest = 40, kLargestRatio = 2.35385267e17f;
    const auto near = t * t < 1;
    const Real ratio = M::AtMost(M::Divide(light, heavy), kLargestRatio);
    const Real limited = ratio == kLargestRatio ? M::Splat(kFarthest) : t;
    const Real remainder = Remainder(t), growth = near ? t + remainder : ratio - 1;
    const Real mixed_growth = share * growth;
    const Real log_mixed = Log1p<M>(mixed_growth);  // log(mixture / heavy)

    const Real light_pull = share * light * UnlessZero(light, limited - log_mixed);
    const Real heavy_pull =
        (share - 1) * heavy * UnlessZero(heavy, log_mixed - M::AtMost(kFarthest - t, 0));
    // Each is (1 + y) * log(1 + y) - y, for its y.
    const Real own = M::Fma(growth, t, -remainder);
    const Real mixed = M::Fma(mixed_growth, log_mixed, -Remainder(log_mixed));
    return {near ? heavy * (share * own - mixed) : light_pull + heavy_pull, light_pull, heavy_pull,
            near ? heavy * growth : light - heavy};
  }

  float s_, beta_, max_, other_max_, per_total_, per_other_total_;
  Real log_totals_;
  float origin_, other_origin_, gap_;
};

}  // namespace jaxlp::loss
