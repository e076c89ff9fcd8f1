// Norms and stochastic rounding, shared by the back ends. See base/polynomial.h for `M`.
#pragma once

#include <cmath>

#include "cc/rows/args.h"

namespace jaxlp::rows {

// `squares(unit)` is the f32 sum of the squares of some values times `unit`. Where that leaves
// f32's range, it is asked again in other units.
template <typename Squares>
JAXLP_INLINE double SumOfSquares(Squares squares) {
  for (float unit = 1;;) {
    const float sum = squares(unit);
    if (unit == 1 && sum >= 0x1p-60f && sum <= 0x1p120f) return sum;
    if (unit != 1) return sum * (unit > 1 ? 0x1p-180 : 0x1p160);
    unit = sum < 1 ? 0x1p90f : 0x1p-80f;
  }
}

JAXLP_INLINE Scale ShrinkOf(double squares, double max_norm) {
  const bool too_long = squares > max_norm * max_norm && squares < kInfinity;
  return too_long ? Scale::Of(max_norm / sqrt(squares)) : Scale{1, 1};
}

// A bijection in which each bit of the input reaches every bit of the result: MurmurHash3's last
// step.
template <typename Bits>
JAXLP_INLINE Bits Mix(Bits x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Random bits for each column of one row. The seeds are offsets to the row and the column, so a
// shard that adds its own position to them draws the bits that the whole table would.
class Noise {
 public:
  JAXLP_INLINE Noise(const int32_t* two_seeds, int32_t row)
      : row_(Mix(static_cast<uint32_t>(two_seeds[0]) + row)), first_column_(two_seeds[1]) {}

  // For a row of a stack, in which each matrix has its own two seeds.
  JAXLP_INLINE static Noise InStack(const int32_t* seeds, const Side& stack, int32_t row) {
    const int32_t matrix = row / stack.rows_per_matrix;
    return {seeds + int64_t{2} * matrix, row - matrix * stack.rows_per_matrix};
  }

  template <typename Bits>
  JAXLP_INLINE Bits At(Bits column) const {
    return Mix((column + first_column_) * 0x9e3779b9u + row_);
  }

 private:
  uint32_t row_, first_column_;
};

// What a type lacks of f32.
struct Precision {
  uint32_t dropped_bits;
  float smallest_normal;  // 0 if it is f32's.
  float overflow;         // The least magnitude whose nearest value is infinite.
};

JAXLP_INLINE constexpr Precision PrecisionOf(float) { return {0, 0, kInfinity}; }
JAXLP_INLINE constexpr Precision PrecisionOf(BF16) { return {0xffff, 0, 0x1.ffp127f}; }
JAXLP_INLINE constexpr Precision PrecisionOf(F16) { return {0x1fff, 0x1p-14f, 65520}; }

constexpr uint32_t kSignBit = 0x80000000u;

template <typename M, typename Real = typename M::Real>
JAXLP_INLINE Real Magnitude(Real x) {
  return BitCast<Real>(BitCast<typename M::Bits>(x) & ~kSignBit);
}

// One of the two values of that precision around `x`, with odds that make the mean `x`.
template <typename M>
JAXLP_INLINE typename M::Real RoundStochastically(typename M::Real x, typename M::Bits noise,
                                                  Precision precision) {
  using Real = typename M::Real;
  using Bits = typename M::Bits;
  const uint32_t dropped = precision.dropped_bits;
  // Subnormal halves are spaced like those just above the smallest normal one.
  const float smallest = precision.smallest_normal;
  const Real magnitude = Magnitude<M>(x);
  const Real offset = magnitude < smallest ? M::Splat(smallest) : Real{};
  const Real rounded =
      BitCast<Real>((BitCast<Bits>(magnitude + offset) + (noise & dropped)) & ~dropped) - offset;
  return x == x ? BitCast<Real>(BitCast<Bits>(rounded) | (BitCast<Bits>(x) & kSignBit)) : x;
}

template <typename M, typename T>
JAXLP_INLINE typename M::Real RoundStochastically(typename M::Real x, typename M::Bits noise) {
  return RoundStochastically<M>(x, noise, PrecisionOf(T{}));
}

}  // namespace jaxlp::rows
