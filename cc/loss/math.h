// The arithmetic of cross-entropy, shared by the back ends. See base/polynomial.h for `M`.
#pragma once

#include "cc/base/polynomial.h"
#include "cc/loss/args.h"

namespace jaxlp::loss {

enum class Shaping { kNone, kScaled, kCapped };

// Maps a stored logit x to z. A logit of -inf stays -inf and has slope 0.
template <typename M, Shaping kShaping>
class Shaper {
 public:
  using Real = typename M::Real;
  struct Logit {
    Real z, slope;
  };

  JAXLP_INLINE explicit Shaper(const Rows& rows)
      : scale_(rows.scale), cap_(rows.softcap), rate_(cap_ > 0 ? scale_ / cap_ : 0) {}

  JAXLP_INLINE Logit operator()(Real x) const {
    if constexpr (kShaping == Shaping::kNone) {
      return {x, x == -kInfinity ? Real{} : M::Splat(1)};
    } else if constexpr (kShaping == Shaping::kScaled) {
      return Unless(x == -kInfinity, {x * scale_, M::Splat(scale_)}, {x, Real{}});
    } else {
      // Most logits lie under the cap, where tanh takes a third of the instructions.
      const Real u = x * rate_, square = u * u;
      const Logit near = CapNear(x, square);
      if (__builtin_expect(M::AllBelowOne(square), true)) return near;
      return Unless(square < 1, Unless(x == -kInfinity, CapFar(u), {x, Real{}}), near);
    }
  }

 private:
  template <typename Mask>
  JAXLP_INLINE static Logit Unless(Mask mask, Logit usual, Logit otherwise) {
    return {mask ? otherwise.z : usual.z, mask ? otherwise.slope : usual.slope};
  }

  // A minimax fit of tanh(u) / u for |u| < 1, with a relative error of 5.2e-9.
  JAXLP_INLINE Logit CapNear(Real x, Real square) const {
    const Real ratio =
        Polynomial<M>(square, 1.0f, -0.333332956f, 0.133323446f, -0.0538798012f, 0.0214866567f,
                      -0.00794610474f, 0.00230136351f, -0.000358451682f);
    const Real scaled = ratio * scale_;
    return {x * scaled, M::Fma(-square * ratio, scaled, M::Splat(scale_))};
  }

  // With q = exp(-2|u|): tanh|u| = (1 - q) / (1 + q), and its slope is 4q / (1 + q)^2. Both keep
  // their relative accuracy up to saturation, which the GPU's own tanh does not.
  JAXLP_INLINE Logit CapFar(Real u) const {
    const auto negative = u < 0;
    const Real q = M::Exp(2 * (negative ? u : -u));
    const Real inverse = M::Divide(M::Splat(1), 1 + q), magnitude = (1 - q) * inverse * cap_;
    return {negative ? -magnitude : magnitude, q * inverse * inverse * (4 * scale_)};
  }

  float scale_, cap_, rate_;
};

// Calls `visit` with the shaper that `rows` asks for.
template <typename M, typename Visitor>
void WithShaper(const Rows& rows, Visitor visit) {
  if (rows.softcap > 0) return visit(Shaper<M, Shaping::kCapped>(rows));
  if (rows.scale != 1) return visit(Shaper<M, Shaping::kScaled>(rows));
  visit(Shaper<M, Shaping::kNone>(rows));
}

// The same, with a value of the logits' type first.
template <typename M, typename Visitor>
void WithTypeAndShaper(const Rows& rows, Visitor visit) {
  WithType(rows.dtype,
           [&](auto type) { WithShaper<M>(rows, [&](auto shape) { visit(type, shape); }); });
}

// The same, with a value of the gradient's type after that of the logits'.
template <typename M, typename Visitor>
void WithTypesAndShaper(const GradientArgs& args, Visitor visit) {
  WithTypeAndShaper<M>(args.rows, [&](auto type, auto shape) {
    if constexpr (sizeof(type) == 4) {
      WithType(args.dtype, [&](auto narrow) { visit(type, narrow, shape); });
    } else {
      visit(type, type, shape);
    }
  });
}

// `sum + weight * term`, where a weight of 0 adds nothing even if the term is infinite.
template <typename M, typename Real>
JAXLP_INLINE Real AddWeighted(Real sum, Real weight, Real term) {
  return M::Fma(weight, weight == 0 ? Real{} : term, sum);
}

// The tangent of the stored logit `x`. That of -inf does not count, and may itself be infinite, as
// after log(0).
template <typename Real>
JAXLP_INLINE Real UnlessMasked(Real x, Real tangent) {
  return x == -kInfinity ? Real{} : tangent;
}

// The statistics of some of a row's columns. The default value stands for no columns.
template <typename M>
struct PartialStatistics {
  float max = -kInfinity;
  float rest = 0;
  float gap = 0;
  float weight = 0;  // Of the columns in `gap`.
  int32_t argmax = kMaxInt32;

  // What `rest` and `gap` are measured from. It is finite so that -inf - shift is not NaN.
  JAXLP_INLINE float Shift() const { return Max(max, kLowest); }

  JAXLP_INLINE void RaiseMax(float candidate) {
    const float old_shift = Shift();
    max = Max(max, candidate);
    const float drop = old_shift - Shift();
    rest *= M::Exp(drop);
    if (weight != 0) gap -= weight * drop;
  }

  // Call before `RaiseMax(z)`.
  JAXLP_INLINE void OfferArgmax(float z, int32_t column) {
    if (z > max || (z == max && column < argmax)) argmax = column;
  }

  JAXLP_INLINE void Merge(PartialStatistics other) {
    OfferArgmax(other.max, other.argmax);
    RaiseMax(other.max);
    other.RaiseMax(max);
    rest += other.rest;
    gap += other.gap;
    weight += other.weight;
  }

  // Whoever reads the label's column writes `label_logit`.
  JAXLP_INLINE void Write(const StatisticsArgs& args, int32_t row, int32_t label) const {
    args.max[row] = label == kSkipRow ? 0 : Shift();
    args.sums.rest[row] = rest;
    args.sums.gap[row] = gap;
    args.argmax[row] = argmax;
    if (!args.rows.IsClass(label)) args.sums.label_logit[row] = 0;
  }
};

// The tangents of `rest` and `gap` over some of a row's columns.
struct PartialTangent {
  float rest = 0;
  float gap = 0;

  JAXLP_INLINE void Merge(PartialTangent other) {
    rest += other.rest;
    gap += other.gap;
  }

  JAXLP_INLINE void Write(const TangentArgs& args, int32_t row, int32_t label) const {
    args.sums.rest[row] = rest;
    args.sums.gap[row] = gap;
    if (!args.rows.IsClass(label)) args.sums.label_logit[row] = 0;
  }
};

static_assert(sizeof(PartialStatistics<void>) * kMaxPartials <= kScratchBytes);

}  // namespace jaxlp::loss
