// The rows of a quantized matrix, as the `Terms` of cpu_chains.h.
//
// A `List` says which rows the terms are: its `At(i)` is an entry, `SomeRowFor(i)` is that entry's
// source or any other row, and `ShrinkAt(i)` is a factor on the row.
#pragma once

#include "cc/cpu/quantized.h"
#include "cc/rows/sums/cpu_chains.h"

namespace jaxlp::cpu {
namespace {

constexpr int64_t kQuantizedRowsAhead = 32;

// For any matrix. Each term is first dequantized into `kVectors` vectors.
template <typename List, int kVectors = kMostVectors>
class DequantizedTerms {
 public:
  using Element = uint8_t;

  struct Dequantized {
    float values[kVectors * kLanes];
    float weight;
    rows::Scale shrink;

    template <typename Count>
    JAXLP_INLINE Vec Load(int64_t offset, Count count) const {
      return shrink.Times(Keep(cpu::Load(values + offset), count, 0));
    }
  };

  DequantizedTerms(const Quantized& matrix, const List& list) : matrix_(matrix), list_(list) {}

  JAXLP_INLINE void LookAhead(int64_t i, int64_t column, int64_t columns) const {
    PrefetchColumns(matrix_, list_.SomeRowFor(i + kQuantizedRowsAhead), column, columns);
  }
  JAXLP_INLINE void LookNearAhead(int64_t i, int64_t column, int64_t columns) const {
    LookAhead(i, column, columns);
  }

  JAXLP_INLINE Dequantized At(int64_t i, int64_t column) const {
    const rows::Entry entry = list_.At(i);
    Dequantized term;
    term.weight = entry.weight;
    term.shrink = list_.ShrinkAt(i);
    const int64_t size = Min<int64_t>(matrix_.width - column, kVectors * kLanes);
    if (entry.source < 0) {
      memset(term.values, 0, sizeof(term.values));
    } else {
      Dequantize(matrix_, entry.source, column, size, term.values);
    }
    return term;
  }

 private:
  const Quantized& matrix_;
  List list_;
};

// One chain's terms, listed before they are summed so that the loops over them stay short. They
// cover one run of columns at a time, and are widened in registers.
template <typename Code, bool kHasZeroPoints>
class CodeChain {
 public:
  using Element = uint8_t;

  struct Codes {
    const uint8_t* codes;
    uint64_t index;
    float weight, zero_point;

    template <typename Count>
    JAXLP_INLINE Vec Load(int64_t offset, Count count) const {
      const Vec values = LoadCodes<Code>(codes + offset * Code::kBits / 8, index, count);
      return kHasZeroPoints ? values - zero_point : values;
    }
  };

  explicit CodeChain(const Quantized& matrix) : matrix_(matrix) {}

  // Leaves out the terms that have no row, and returns the sum of their weights: 0 or NaN.
  template <typename List>
  JAXLP_INLINE float Take(const List& list, rows::Span range) {
    float without_rows = 0;
    int count = 0;
    for (int64_t i = range.begin; i < range.end; ++i) {
      const rows::Entry entry = list.At(i);
      rows_[count] = entry.source;
      weights_[count] = entry.weight;
      later_rows_[count] = list.SomeRowFor(i + kQuantizedRowsAhead);
      if (entry.source < 0) without_rows += entry.weight;
      count += entry.source >= 0;
    }
    count_ = count;
    return without_rows;
  }

  JAXLP_INLINE void PrefetchLaterGrids(int32_t column) const {
    for (int i = 0; i < count_; ++i) PrefetchGrids(matrix_, later_rows_[i], column);
  }

  JAXLP_INLINE void SumRun(int32_t column, int64_t length, float* sums) {
    first_column_ = column;
    for (int i = 0; i < count_; ++i) {
      factors_[i] = weights_[i] * matrix_.scales.At(rows_[i], column);
      if (kHasZeroPoints) zero_points_[i] = matrix_.zero_points.At(rows_[i], column);
    }
    SumChain(*this, 0, count_, 0, length, sums);
  }

  JAXLP_INLINE void LookAhead(int64_t i, int64_t column, int64_t columns) const {
    PrefetchSpan(CodesAt(later_rows_[i], first_column_ + column), columns * Code::kBits / 8);
  }

  JAXLP_INLINE Codes At(int64_t i, int64_t column) const {
    const uint64_t index = matrix_.IndexOf(rows_[i], first_column_ + column);
    return {CodesAt(rows_[i], first_column_ + column), index % (8 / Code::kBits), factors_[i],
            kHasZeroPoints ? zero_points_[i] : 0};
  }

 private:
  JAXLP_INLINE const uint8_t* CodesAt(int64_t row, int64_t column) const {
    return matrix_.codes.data +
           static_cast<uint64_t>(matrix_.IndexOf(row, column)) / (8 / Code::kBits);
  }

  const Quantized matrix_;
  int count_;
  int64_t first_column_;
  int32_t rows_[kLongestChain], later_rows_[kLongestChain];
  float weights_[kLongestChain], factors_[kLongestChain], zero_points_[kLongestChain];
};

template <typename Chain, typename List>
class CodeSummer final : public ChainSummer {
 public:
  CodeSummer(const Quantized& matrix, const List& list) : matrix_(matrix), list_(list) {}

  __attribute__((noinline)) void Sum(const rows::Span* ranges, int count, int64_t column,
                                     int64_t length, float* sums) const override {
    const List list = list_;  // The stores cannot alias a copy, so it stays in registers.
    const int64_t run = matrix_.run, first_end = RoundUp(column + 1, run) - column;
    Chain chain(matrix_);
    for (int k = 0; k < count; ++k, sums += length) {
      if (const float bad = chain.Take(list, ranges[k]); bad != 0) {
        for (int64_t i = 0; i < length; ++i) sums[i] = bad;
        continue;
      }
      chain.PrefetchLaterGrids(column);
      for (int64_t begin = 0, end = first_end; begin < length; begin = end, end += run)
        chain.SumRun(column + begin, Min(end, length) - begin, sums + begin);
    }
  }

 private:
  const Quantized& matrix_;
  List list_;
};

}  // namespace
}  // namespace jaxlp::cpu
