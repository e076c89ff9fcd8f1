// Sums along a row on the CPU.
#pragma once

#include "cc/base/long_sum.h"
#include "cc/cpu/convert.h"

namespace jaxlp::cpu {
namespace {

// The sum of `add(i, count, sum)`'s terms over the vectors of a row.
template <typename Add>
JAXLP_INLINE float SumAlongRow(int64_t width, Add add) {
  Vec total = {};
  Vec recent = {};
  for (int64_t begin = 0; begin < width; begin += kStretch) {
    Vec sum = {};
    ForEachVector(begin, Min(begin + kStretch, width),
                  [&](int64_t i, auto count) { sum = add(i, count, sum); });
    if (__builtin_expect(width <= kStretch, true)) return SumOfLanes(sum);
    recent += sum;
    Carry(total, recent);
  }
  return SumOfLanes(total);
}

JAXLP_INLINE float SquaresOf(const float* row, int64_t width) {
  return SumAlongRow(width, [&](int64_t i, auto count, Vec sum) {
    const Vec x = Load(row + i, count);
    return Arithmetic::Fma(x, x, sum);
  });
}

}  // namespace
}  // namespace jaxlp::cpu
