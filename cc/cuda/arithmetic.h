#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "cc/base/portable.h"

namespace jaxlp::cuda {

// One float a thread, for the formulas that the back ends share. See base/polynomial.h.
struct Arithmetic {
  using Real = float;
  using Bits = uint32_t;

  JAXLP_INLINE static float Splat(float value) { return value; }
  JAXLP_INLINE static float AtMost(float value, float limit) { return fminf(value, limit); }
  JAXLP_INLINE static float Fma(float a, float b, float c) { return fmaf(a, b, c); }
  JAXLP_INLINE static bool AllBelow(float value, float limit) { return value < limit; }
  // These two are the special function unit's: two ulps, in one instruction.
  JAXLP_INLINE static float Exp2(float x) { return exp2f(x); }
#ifdef __CUDA_ARCH__
  JAXLP_INLINE static float Divide(float a, float b) { return __fdividef(a, b); }
  JAXLP_INLINE static float Sqrt(float x) { return __fdividef(1, rsqrtf(x)); }
#else
  JAXLP_INLINE static float Divide(float a, float b) { return a / b; }
  JAXLP_INLINE static float Sqrt(float x) { return sqrtf(x); }
#endif
};

}  // namespace jaxlp::cuda
