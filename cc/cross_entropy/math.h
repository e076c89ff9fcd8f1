// The arithmetic of cross-entropy, shared by the back ends. See base/exp2.h for `M`.
#pragma once

#include "cc/base/exp2.h"
#include "cc/cross_entropy/args.h"

namespace jaxlp::cross_entropy {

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
      : scale_(rows.scale), cap_(rows.softcap), rate_(cap_ > 0 ? 2 * kLog2E * scale_ / cap_ : 0) {}

  JAXLP_INLINE Logit operator()(Real x) const {
    const auto masked = x == -kInfinity;
    if constexpr (kShaping == Shaping::kNone) {
      return {x, masked ? Real{} : M::Splat(1)};
    } else {
      const Logit logit =
          kShaping == Shaping::kCapped ? Cap(x) : Logit{x * scale_, M::Splat(scale_)};
      return {masked ? x : logit.z, masked ? Real{} : logit.slope};
    }
  }

 private:
  // With q = exp(-2|u|): tanh|u| = (1 - q) / (1 + q), and its slope is 4q / (1 + q)^2. Both keep
  // their relative accuracy from u = 0 to saturation, which the GPU's own tanh does not.
  JAXLP_INLINE Logit Cap(Real x) const {
    using Bits = typename M::Bits;
    constexpr uint32_t kSign = 0x80000000u;
    const Bits exponent = BitCast<Bits>(x * rate_);
    const Exp2Parts<M> q(BitCast<Real>(exponent | kSign));
    const Real q_minus_one = q.MinusOne();
    const Real inverse = M::Divide(M::Splat(1), q_minus_one + 2.0f);
    const Real magnitude = q_minus_one * inverse * -cap_;
    return {BitCast<Real>(BitCast<Bits>(magnitude) ^ (exponent & kSign)),
            q.Value() * inverse * inverse * (4 * scale_)};
  }

  float scale_, cap_, rate_;
};

// Calls `visit` with a value of the logits' type and the shaper that `rows` asks for.
template <typename M, typename Visitor>
auto WithTypeAndShaper(const Rows& rows, Visitor visit) {
  return WithType(rows.dtype, [&](auto type) {
    if (rows.softcap > 0) return visit(type, Shaper<M, Shaping::kCapped>(rows));
    if (rows.scale != 1) return visit(type, Shaper<M, Shaping::kScaled>(rows));
    return visit(type, Shaper<M, Shaping::kNone>(rows));
  });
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

}  // namespace jaxlp::cross_entropy
