// Keeps long f32 sums accurate, on every back end.
#pragma once

#include "cc/base/portable.h"

namespace jaxlp {

// Equal terms all round the same way, so a plain sum of n of them can be n / 3 roundings off.
// Kernels add at most this many one after another, and then start anew from 0.
inline constexpr int kLongestChain = 64;

// Moves `recent` into `total`, and leaves in `recent` what rounding dropped, to go in with the next
// terms. This is Kahan's summation, whose error does not grow with the number of calls.
template <typename Real>
JAXLP_INLINE void Carry(Real& total, Real& recent) {
  const Real sum = total + recent;
  const Real dropped = recent - (sum - total);
  const auto is_finite = dropped - dropped == 0;
  recent = is_finite ? dropped : Real{};  // So that an infinite sum does not turn into NaN.
  total = sum;
}

}  // namespace jaxlp
