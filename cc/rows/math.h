// Stochastic rounding, shared by the back ends. See base/polynomial.h for `M`.
#pragma once

#include <type_traits>

#include "cc/rows/args.h"

namespace jaxlp::rows {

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
  JAXLP_INLINE Noise(const SumArgs& args, int32_t row) {
    const int32_t matrix = row / args.to.rows_per_matrix;
    const int32_t* seeds = args.seeds + int64_t{2} * matrix;
    row_ = Mix(static_cast<uint32_t>(seeds[0]) + (row - matrix * args.to.rows_per_matrix));
    first_column_ = seeds[1];
  }

  template <typename Bits>
  JAXLP_INLINE Bits At(Bits column) const {
    return Mix((column + first_column_) * 0x9e3779b9u + row_);
  }

 private:
  uint32_t row_, first_column_;
};

// One of the two values of T around `x`, with odds that make the mean `x`.
template <typename M, typename T>
JAXLP_INLINE typename M::Real RoundStochastically(typename M::Real x, typename M::Bits noise) {
  using Real = typename M::Real;
  using Bits = typename M::Bits;
  constexpr uint32_t kSign = 0x80000000u;
  constexpr uint32_t kDropped = std::is_same_v<T, BF16>  ? 0xffff
                                : std::is_same_v<T, F16> ? 0x1fff
                                                         : 0;
  // Subnormal halves are spaced like those just above the smallest normal one.
  constexpr float kSmallest = std::is_same_v<T, F16> ? 0x1p-14f : 0;
  const Real magnitude = BitCast<Real>(BitCast<Bits>(x) & ~kSign);
  const Real offset = magnitude < kSmallest ? M::Splat(kSmallest) : Real{};
  const Real rounded =
      BitCast<Real>((BitCast<Bits>(magnitude + offset) + (noise & kDropped)) & ~kDropped) - offset;
  return x == x ? BitCast<Real>(BitCast<Bits>(rounded) | (BitCast<Bits>(x) & kSign)) : x;
}

}  // namespace jaxlp::rows
