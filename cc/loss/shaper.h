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

// For any rows. Without a cap, only huge logits are not near.
template <typename M>
class Shaper {
 public:
  using Real = typename M::Real;
  static constexpr bool kIsIdentity = false;

  JAXLP_INLINE explicit Shaper(const Rows& rows)
      : scale_(rows.scale),
        cap_(rows.softcap),
        per_cap_(cap_ > 0 ? 1 / cap_ : 0),
        rate_(scale_ * per_cap_) {
    // The fit takes in the scale, and also the rate's powers if floats can hold them.
    const auto is_moderate = [](float size) { return 0x1p-8f < size && size < 0x1p8f; };
    const bool takes_rate = rate_ == 0 || (is_moderate(rate_) && is_moderate(scale_));
    const float step = takes_rate ? rate_ * rate_ : 1;
    prescale_ = takes_rate ? 1 : rate_;
    near_limit_ = step > 0 ? 1 / step : kInfinity;
    float factor = scale_;
    for (float& coefficient : fit_) {
      coefficient *= factor;
      factor *= step;
    }
  }

  JAXLP_INLINE Logit<Real> operator()(Real x) const {
    // Most logits lie under the cap, where tanh takes a third of the instructions.
    const Logit<Real> near = Near(x);
    if (__builtin_expect(AreNear(x), true)) return near;
    const Logit<Real> far = Unless(M::Splat(per_cap_) == 0, Far(x), {x * scale_, M::Splat(scale_)});
    return Unless(Square(x) < near_limit_, Unless(x == -kInfinity, far, {x, Real{}}), near);
  }

  // Whether tanh's argument is below 1 in size, which is where `Near` is right.
  JAXLP_INLINE bool AreNear(Real x) const { return M::AllBelow(Square(x), near_limit_); }

  JAXLP_INLINE Logit<Real> Near(Real x) const {
    const Real u = x * Ratio(Square(x)), tanh = u * per_cap_;
    return {u, M::Fma(tanh * -scale_, tanh, M::Splat(scale_))};
  }

  // For the usual scales and caps, u ascends with x, and `UsualNear` gives the bits of `Near` with
  // one multiplication less.
  JAXLP_INLINE bool IsUsual() const { return prescale_ == 1 && scale_ > 0; }
  JAXLP_INLINE Real UsualNear(Real x) const { return x * Ratio(x * x); }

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

  JAXLP_INLINE Real Square(Real x) const { return (x * prescale_) * (x * prescale_); }

  JAXLP_INLINE Real Ratio(Real square) const {
    return Polynomial<M>(square, fit_[0], fit_[1], fit_[2], fit_[3], fit_[4], fit_[5], fit_[6]);
  }

  // With q = exp(-2|t|): tanh|t| = (1 - q) / (1 + q), and its slope is 4q / (1 + q)^2. Both keep
  // their relative accuracy up to saturation, which the GPU's own tanh does not.
  JAXLP_INLINE Logit<Real> Far(Real x) const {
    const Real t = x * rate_;
    const auto negative = t < 0;
    const Real q = M::Exp2((negative ? t : -t) * (2 * kLog2E));
    const Real inverse = M::Divide(M::Splat(1), 1 + q), magnitude = (1 - q) * inverse * cap_;
    return {negative ? -magnitude : magnitude, q * inverse * inverse * (4 * scale_)};
  }

  float scale_, cap_, per_cap_, rate_, prescale_, near_limit_;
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
