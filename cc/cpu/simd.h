// Vectors of floats for the instruction set that this file is being compiled for.
//
// They are the compiler's own vector types, so operators and ?: work lane by lane. Intrinsics stand
// only where the compilers do not find the instruction themselves.
#pragma once

#include <type_traits>

#include "cc/base/dtype.h"
#include "cc/base/exp2.h"
#include "cc/cpu/isa.h"

#define JAXLP_BASELINE 0
#define JAXLP_AVX2 1
#define JAXLP_AVX512 2

#if JAXLP_ISA != JAXLP_BASELINE
#include <immintrin.h>
#endif

namespace jaxlp::cpu {
// Unnamed, since the same names mean other types in the other compilations.
namespace {

constexpr Isa kIsa = static_cast<Isa>(JAXLP_ISA);
constexpr int kLanes = 4 << JAXLP_ISA;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// See base/exp2.h.
struct Arithmetic {
  using Real = Vec;
  using Bits = Words;

  JAXLP_INLINE static Vec Splat(float value) { return value - Vec{}; }
  JAXLP_INLINE static Vec Divide(Vec a, Vec b) { return a / b; }

  JAXLP_INLINE static Vec Fma(Vec a, Vec b, Vec c) {
#if JAXLP_ISA == JAXLP_AVX512
    return _mm512_fmadd_ps(a, b, c);
#elif JAXLP_ISA == JAXLP_AVX2
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
  }

  // For x <= 0. Exactly 1 at 0 and 0 at -inf.
  JAXLP_INLINE static Vec Exp(Vec x) {
    const Vec t = x * kLog2E;
#if JAXLP_ISA == JAXLP_AVX512
    const Vec fraction = _mm512_reduce_ps(t, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(Fma(fraction, Exp2Secant<Arithmetic>(fraction), Splat(1)),
                            t - fraction);
#else
    return Exp2Parts<Arithmetic>(t).Value();
#endif
  }

  JAXLP_INLINE static float Exp(float x) { return x == 0 ? 1 : Exp(Splat(x))[0]; }
};

JAXLP_INLINE Ints LaneIndex() {
  constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints indices;
  memcpy(&indices, kIndices, sizeof(indices));
  return indices;
}

// Combines the lanes in a fixed tree.
template <typename Lanes, typename Combine>
JAXLP_INLINE float Fold(Lanes lanes, Combine combine) {
  if constexpr (sizeof(Lanes) == 16) {
    lanes = combine(lanes, Lanes{lanes[2], lanes[3], lanes[2], lanes[3]});
    return combine(lanes[0], lanes[1]);
  } else {
    typedef float Half __attribute__((vector_size(sizeof(Lanes) / 2)));
    Half low, high;
    memcpy(&low, &lanes, sizeof(Half));
    memcpy(&high, reinterpret_cast<const char*>(&lanes) + sizeof(Half), sizeof(Half));
    return Fold(combine(low, high), combine);
  }
}

JAXLP_INLINE float SumOfLanes(Vec v) {
  return Fold(v, [](auto a, auto b) { return a + b; });
}
JAXLP_INLINE float MaxOfLanes(Vec v) {
  return Fold(v, [](auto a, auto b) { return Max(a, b); });
}

}  // namespace
}  // namespace jaxlp::cpu
