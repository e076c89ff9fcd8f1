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
  JAXLP_INLINE static float Fma(float a, float b, float c) { return fmaf(a, b, c); }
  JAXLP_INLINE static bool AllBelowOne(float value) { return value < 1; }
#ifdef __CUDA_ARCH__
  // The special function unit: two ulps, in one instruction.
  JAXLP_INLINE static float Divide(float a, float b) { return __fdividef(a, b); }
  JAXLP_INLINE static float Exp(float x) { return __expf(x); }
  JAXLP_INLINE static float Sqrt(float x) { return __fdividef(1, rsqrtf(x)); }
#else
  JAXLP_INLINE static float Divide(float a, float b) { return a / b; }
  JAXLP_INLINE static float Exp(float x) { return exp2f(x * 1.44269504f); }
  JAXLP_INLINE static float Sqrt(float x) { return sqrtf(x); }
#endif
};

}  // namespace jaxlp::cuda
