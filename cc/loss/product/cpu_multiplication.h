// One view times another, whichever of a head's arrays they show.
#pragma once

#include "cc/loss/product/cpu_pack.h"

namespace jaxlp::cpu {
namespace {

// What a block costs, for `ParallelFor`. Its pool has only threads that are worth waking.
constexpr int64_t kBlockBytes = 1 << 20;

struct Multiplication {
  Packer left, right;
  View out;
  int64_t length;  // Of the sums.
  bool pairs;
  float scale;
  bool add;
  // If it exists, a row of further factors. Those on the columns of `out` begin at `first_scaled`.
  Grid column_scales;
  int64_t first_scaled;

  loss::ProductShape Shape() const { return {out.rows.size, out.columns.size, length}; }
  int64_t PassLength() const { return loss::kPassWords * (pairs ? 2 : 1); }
  int64_t WordsIn(int64_t terms) const { return pairs ? CeilDiv(terms, 2) : terms; }

  // Turns finished sums into a part of `out`.
  void Write(float* sums, int64_t sums_stride, const View& part) const {
    if (column_scales.Exists()) ScaleColumns(sums, sums_stride, part);
    const Vec factor = Arithmetic::Splat(scale);
    const bool adds = add;
    WithType(part.dtype, [&](auto type) {
      using T = decltype(type);
      for (int64_t row = 0; row < part.rows.size; ++row) {
        const float* from = sums + row * sums_stride;
        T* to = reinterpret_cast<T*>(part.Row(row));
        ForEachVector(0, part.columns.size, [=](int64_t i, auto count) {
          const Vec sum = Load(from + i);
          if (std::is_same_v<T, float> && adds) {
            Store(to + i, Arithmetic::Fma(factor, sum, Load(to + i, count)), count);
          } else {
            Store(to + i, factor * sum, count);
          }
        });
      }
    });
  }

  void ScaleColumns(float* sums, int64_t sums_stride, const View& part) const {
    alignas(kCacheLine) float factors[kMostDequantized + kLanes];
    for (int64_t first = 0; first < part.columns.size; first += kMostDequantized) {
      const Range columns = part.columns.Part(first, kMostDequantized);
      SpreadGrid(column_scales, 0, first_scaled + columns.begin, columns.size, factors);
      for (int64_t row = 0; row < part.rows.size; ++row) {
        float* values = sums + row * sums_stride + first;
        for (int64_t i = 0; i < columns.size; i += kLanes)
          Store(values + i, Load(values + i) * Load(factors + i));
      }
    }
  }
};

}  // namespace
}  // namespace jaxlp::cpu
