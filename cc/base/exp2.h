// Powers of two by polynomial, for one float or a vector of them.
//
// `M` is a back end's arithmetic: the types `Real` and `Bits` (as many floats and uint32s), and the
// functions `Splat`, `Fma`, `Divide` and `Exp`.
#pragma once

#include "cc/base/portable.h"

namespace jaxlp {

inline constexpr float kLog2E = 1.44269504f;

// (2^f - 1) / f for |f| <= 1/2. A minimax fit, with a relative error of 1.1e-8.
template <typename M>
JAXLP_INLINE typename M::Real Exp2Secant(typename M::Real f) {
  auto sum = M::Splat(0.000154035122f);
  sum = M::Fma(sum, f, M::Splat(0.00133907353f));
  sum = M::Fma(sum, f, M::Splat(0.00961823761f));
  sum = M::Fma(sum, f, M::Splat(0.0555035733f));
  sum = M::Fma(sum, f, M::Splat(0.240226492f));
  return M::Fma(sum, f, M::Splat(0.693147182f));
}

// 2^t as `power * (1 + excess)`, from which both 2^t and 2^t - 1 follow without cancellation.
template <typename M>
struct Exp2Parts {
  typename M::Real power, excess;

  // Needs t <= 127. Gives 0 for t <= -127, and NaN for NaN.
  JAXLP_INLINE explicit Exp2Parts(typename M::Real t) {
    // Adding this rounds t to an integer and leaves its biased exponent in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    t = Max(t, M::Splat(-127));
    const auto rounded = t + kRounder;
    const auto fraction = t - (rounded - kRounder);
    power = BitCast<typename M::Real>(BitCast<typename M::Bits>(rounded) << 23);
    excess = fraction * Exp2Secant<M>(fraction);
  }

  JAXLP_INLINE typename M::Real Value() const { return M::Fma(power, excess, power); }
  JAXLP_INLINE typename M::Real MinusOne() const { return M::Fma(power, excess, power - 1.0f); }
};

}  // namespace jaxlp
