// Reads whole rows of a source on the CPU, whatever their type.
#pragma once

#include "cc/cpu/quantized.h"
#include "cc/rows/sums/cpu_sink.h"

namespace jaxlp::cpu {
namespace {

// The vectors of a row have to be asked for in order.
template <typename T>
class RowReader {
 public:
  JAXLP_INLINE RowReader(const rows::Side& side, int32_t row) : values_(side.At<T>(row)) {}

  JAXLP_INLINE static void Prefetch(const rows::Side& side, int32_t row) { PrefetchRow(side, row); }

  template <typename Count>
  JAXLP_INLINE Vec At(int64_t column, Count count) const {
    return Load(values_ + column, count);
  }

 private:
  const T* values_;
};

template <>
class RowReader<AnyCode> {
 public:
  JAXLP_INLINE RowReader(const rows::Side& side, int32_t row)
      : matrix_(side.quantized), row_(row) {}

  JAXLP_INLINE static void Prefetch(const rows::Side& side, int32_t row) {
    PrefetchColumns(side.quantized, row, 0, Min(side.width, 256));
  }

  template <typename Count>
  JAXLP_INLINE Vec At(int64_t column, Count count) {
    const int64_t place = column & (kMostDequantized - 1);
    if (place == 0)
      Dequantize(matrix_, row_, column, Min(matrix_.width - column, kMostDequantized), values_);
    return Keep(Load(values_ + place), count, 0);
  }

 private:
  const Quantized& matrix_;
  int32_t row_;
  float values_[kMostDequantized];
};

}  // namespace
}  // namespace jaxlp::cpu
