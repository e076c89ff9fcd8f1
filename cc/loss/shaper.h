// Maps a stored logit x to u, on every back end. See base/polynomial.h for `M`.
#pragma once

#include "cc/base/elementary.h"
#include "cc/loss/rows.h"

namespace jaxlp::loss {

// A logit of -inf stays -inf and has slope 0.
template <typename Real>
struct Logit {
  Real u, slope = {};

  // The tangent of -inf does not count, and may itself be infinite, as after log(0).
  JAXLP_INLINE Real UnlessMasked(Real tangent) const { return u == -kInfinity ? Real{} : tangent; }
};

// For rows that have neither a scale nor a cap.
template <typename M>
struct Unshaped {
  using Real = typename M::Real;
  static constexpr bool kIsIdentity = true;

  JAXLP_INLINE explicit Unshaped(const Rows&) {}
  JAXLP_INLINE Logit<Real> operator()(Real x) const {
    return {x, x == -kInfinity ? Real{} : M::Splat(1)};
  }
  JAXLP_INLINE Real Tangent(Logit<Real> logit, Real dx) const { return logit.UnlessMasked(dx); }
};

// For any rows. Without a cap, every finite logit is near.
template <typename M>
class Shaper {
 public:
  using Real = typename M::Real;
  static constexpr bool kIsIdentity = false;

  JAXLP_INLINE explicit Shaper(const Rows& rows)
      : scale_(rows.scale),
        cap_(rows.softcap),
        per_cap_(cap_ > 0 ? 1 / cap_ : 0),
        rate_(scale_ * per_cap_),
        steepness_(Max(rate_, -rate_)) {
    for (float& coefficient : fit_) coefficient *= scale_;
  }

  JAXLP_INLINE Logit<Real> operator()(Real x) const {
    // Most logits lie under the cap, where tanh takes a third of the instructions.
    const Logit<Real> near = Near(x);
    if (__builtin_expect(M::AllBelowOne(Square(x)), true)) return near;
    const Logit<Real> far = cap_ > 0 ? Far(x) : Logit<Real>{x * scale_, M::Splat(scale_)};
    return Unless(Reach(x) < 1, Unless(x == -kInfinity, far, {x, Real{}}), near);
  }

  JAXLP_INLINE bool Ascends() const { return scale_ > 0; }

  // The size of tanh's argument, and its square. `Near` is right where these are below 1.
  JAXLP_INLINE Real Reach(Real x) const { return (x < 0 ? -x : x) * steepness_; }
  JAXLP_INLINE Real Square(Real x) const { return (x * rate_) * (x * rate_); }

  JAXLP_INLINE Logit<Real> Near(Real x) const {
    const Real ratio =
        Polynomial<M>(Square(x), fit_[0], fit_[1], fit_[2], fit_[3], fit_[4], fit_[5], fit_[6]);
    const Real u = x * ratio, tanh = u * per_cap_;
    return {u, M::Fma(tanh * -scale_, tanh, M::Splat(scale_))};
  }

  JAXLP_INLINE Real Tangent(Logit<Real> logit, Real dx) const {
    return logit.slope * logit.UnlessMasked(dx);
  }

  // The tangent of log(slope), which for tanh(t) is -2 tanh(t) dt.
  JAXLP_INLINE Real Bend(Logit<Real> logit, Real dx) const {
    return logit.UnlessMasked((logit.u * per_cap_) * (dx * (-2 * rate_)));
  }

 private:
  template <typename Mask>
  JAXLP_INLINE static Logit<Real> Unless(Mask mask, Logit<Real> usual, Logit<Real> otherwise) {
    return {mask ? otherwise.u : usual.u, mask ? otherwise.slope : usual.slope};
  }

  // With q = exp(-2|t|): tanh|t| = (1 - q) / (1 + q), and its slope is 4q / (1 + q)^2. Both keep
  // their relative accuracy up to saturation, which the GPU's own tanh does not.
  JAXLP_INLINE Logit<Real> Far(Real x) const {
    const Real q = M::Exp2(Reach(x) * (-2 * kLog2E));
    const Real inverse = M::Divide(M::Splat(1), 1 + q);
    const Real if_positive = (1 - q) * inverse * (Ascends() ? cap_ : -cap_);
    return {x < 0 ? -if_positive : if_positive, q * inverse * inverse * (4 * scale_)};
  }

  float scale_, cap_, per_cap_, rate_, steepness_;
  // A minimax fit of tanh(t) / t in t^2 for |t| < 1, with a relative error of 5.6e-8.
  float fit_[7] = {1.0f,          -0.333329856f,   0.13326396f,   -0.0534982011f,
                   0.0203588475f, -0.00625857338f, 0.00105802086f};
};

// Calls `visit` with the shaper that `rows` asks for.
template <typename M, typename Visitor>
void WithShaper(const Rows& rows, Visitor visit) {
  rows.IsShaped() ? visit(Shaper<M>(rows)) : visit(Unshaped<M>(rows));
}

// The same, with a value of the logits' type first.
template <typename M, typename Visitor>
void WithTypeAndShaper(const Rows& rows, Visitor visit) {
  WithType(rows.dtype,
           [&](auto type) { WithShaper<M>(rows, [&](auto shape) { visit(type, shape); }); });
}

// The same, with a value of the gradient's type after that of the logits'.
template <typename M, typename Visitor>
void WithTypesAndShaper(const Rows& rows, DType gradient, Visitor visit) {
  WithTypeAndShaper<M>(rows, [&](auto type, auto shape) {
    if constexpr (sizeof(type) == 4) {
      WithType(gradient, [&](auto narrow) { visit(type, narrow, shape); });
    } else {
      visit(type, type, shape);
    }
  });
}

}  // namespace jaxlp::loss
