// Arithmetic on one float or a vector of them.
//
// `M` is a back end's arithmetic: the types `Real` and `Bits` (as many floats and uint32s), and the
// functions `Splat`, `Fma`, `Divide`, `Sqrt`, `Exp2`, `AtMost` and `AllBelow`. Each has those
// that its callers need.
#pragma once

#include "cc/base/portable.h"

namespace jaxlp {

inline constexpr float kLog2E = 1.44269504f;

// The coefficients start with the constant one.
template <typename M, typename... Floats>
JAXLP_INLINE typename M::Real Polynomial(typename M::Real x, float lowest, Floats... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return M::Splat(lowest);
  } else {
    return M::Fma(Polynomial<M>(x, higher...), x, M::Splat(lowest));
  }
}

}  // namespace jaxlp
