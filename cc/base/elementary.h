// Small functions that every back end shares. See polynomial.h for `M`.
#pragma once

#include "cc/base/dtype.h"
#include "cc/base/polynomial.h"

namespace jaxlp {

inline constexpr float kLn2 = 0.693147181f;

// `term`, or 0 where `factor` is 0. Their product is then 0 even if the term is infinite.
template <typename Real>
JAXLP_INLINE Real UnlessZero(Real factor, Real term) {
  return factor == 0 ? Real{} : term;
}

// A minimax fit of log(1 + x) / x from sqrt(1/2) - 1 to sqrt(2) - 1, with an error of 3.0e-8.
template <typename M, typename Real>
JAXLP_INLINE Real Log1pRatio(Real x) {
  return Polynomial<M>(x, 1.0f, -0.499999911f, 0.333339483f, -0.250017822f, 0.199621513f,
                       -0.165701091f, 0.149169251f, -0.143093601f, 0.0873943046f);
}

// log(x + dropped), for a positive, normal x and a `dropped` that is too small to change it.
template <typename M, typename Real>
JAXLP_INLINE Real Log(Real x, Real dropped = Real{}) {
  using Bits = typename M::Bits;
  constexpr uint32_t kOne = 0x3f800000, kRootOfHalf = 0x3f3504f3, kTwoTo23 = 0x4b000000;
  // x = 2^power * (1 + fraction), with the second factor between sqrt(1/2) and sqrt(2).
  const Bits biased = (BitCast<Bits>(x) + (kOne - kRootOfHalf)) >> 23;
  const Real fraction = BitCast<Real>(BitCast<Bits>(x) + kOne - (biased << 23)) - 1;
  const Real power = BitCast<Real>(biased | kTwoTo23) - (0x1p23f + 127);
  return M::Fma(power, M::Splat(kLn2), M::Fma(fraction, Log1pRatio<M>(fraction), dropped));
}

// log(1 + x), for a finite x > -1.
template <typename M, typename Real>
JAXLP_INLINE Real Log1p(Real x) {
  const Real sum = 1 + x;
  return Log<M>(sum, M::Divide(x - (sum - 1), sum));
}

// One element of an array whose type is known only at run time. This is too slow for a loop over a
// row. It is an ordinary load, so the kernel may also write the array.
JAXLP_INLINE float ElementAt(DType dtype, const void* data, int64_t index) {
  if (dtype == DType::kF32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kBF16 ? Widened(BF16{bits}) : Widened(F16{bits});
}

}  // namespace jaxlp
