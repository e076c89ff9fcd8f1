// The arithmetic of simd.h on one float. It gives the same bits as a lane of a vector.
#pragma once

#include "cc/cpu/simd.h"

namespace jaxlp::cpu {
namespace {

struct Scalar {
  using Real = float;
  using Bits = uint32_t;

  JAXLP_INLINE static float Splat(float value) { return value; }
  JAXLP_INLINE static float Divide(float a, float b) { return a / b; }
  JAXLP_INLINE static float Fma(float a, float b, float c) {
    return kIsa == Isa::kBaseline ? a * b + c : __builtin_fmaf(a, b, c);
  }
  JAXLP_INLINE static float AtMost(float value, float limit) { return Min(value, limit); }
  JAXLP_INLINE static bool AllBelow(float value, float limit) { return value < limit; }
  JAXLP_INLINE static float Exp2(float t) { return Arithmetic::Exp2(Arithmetic::Splat(t))[0]; }
};

}  // namespace
}  // namespace jaxlp::cpu
