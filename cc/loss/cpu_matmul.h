// Products of bf16 matrices on AVX512-BF16, whose instruction multiplies pairs along the sum.
//
// The left operand is read as it lies, one broadcast pair at a time. The right one is packed into
// panels of kPanel columns, in which each column's pair is one word.
#pragma once

#include "cc/cpu/convert.h"
#include "cc/cpu/memory.h"
#include "cc/cpu/transpose.h"
#include "cc/loss/head_args.h"

namespace jaxlp::cpu {
namespace {

using loss::kPanel;
using loss::kPass;

// A row-major matrix that reads as zeros outside its bounds.
struct Matrix {
  const BF16* data;
  int64_t stride, rows, columns;

  Matrix From(int64_t row, int64_t column) const {
    return {data + row * stride + column, stride, rows - row, columns - column};
  }
  Matrix First(int64_t most_rows, int64_t most_columns) const {
    return {data, stride, Min(rows, most_rows), Min(columns, most_columns)};
  }

  // Sixteen pairs that follow each other in one row.
  JAXLP_INLINE __m512i PairsInRow(int64_t row, int64_t pair) const {
    return _mm512_maskz_loadu_epi16(Mask(row, 2 * pair), data + row * stride + 2 * pair);
  }

  // Sixteen columns' pairs from two neighbouring rows.
  JAXLP_INLINE __m512i PairsOfRows(int64_t pair, int64_t column) const {
    const auto load = [&](int64_t row) {
      return ZeroExtend(
          Halves(_mm256_maskz_loadu_epi16(Mask(row, column), data + row * stride + column)));
    };
    return __m512i(load(2 * pair) | load(2 * pair + 1) << 16);
  }

 private:
  JAXLP_INLINE uint32_t Mask(int64_t row, int64_t column) const {
    return row < rows ? (uint64_t{1} << Max<int64_t>(Min<int64_t>(columns - column, 32), 0)) - 1
                      : 0;
  }
};

// Takes `load(i, j)` as words [j, j + 16) of row i, and writes the transpose to `address(j, i)`.
template <typename Load, typename Address>
JAXLP_INLINE void StoreTransposed(int64_t rows, int64_t words, Load load, Address address) {
  for (int64_t i = 0; i < rows; i += 16) {
    for (int64_t j = 0; j < words; j += 16) {
      __m512i vectors[16];
#pragma GCC unroll 16
      for (int k = 0; k < 16; ++k) vectors[k] = load(i + k, j);
      Transpose(vectors);
#pragma GCC unroll 16
      for (int k = 0; k < 16; ++k) _mm512_storeu_si512(address(j + k, i), vectors[k]);
    }
  }
}

// A right operand. `pairs` is the capacity of a panel, a multiple of sixteen.
struct Panels {
  uint32_t* words;
  int64_t pairs;

  uint32_t* At(int64_t pair, int64_t column) const {
    return words + (column / kPanel * pairs + pair) * kPanel + column % kPanel;
  }
  Panels From(int64_t pair, int64_t column) const { return {At(pair, column), pairs}; }

  // Packs `length` x `columns` of `source`, or of its transpose.
  void Pack(Matrix source, bool transposed, int64_t length, int64_t columns) const {
    const int64_t padded = RoundUp(columns, kPanel), used = CeilDiv(length, 2);
    if (transposed) {
      return StoreTransposed(
          padded, used, [&](int64_t row, int64_t pair) { return source.PairsInRow(row, pair); },
          [&](int64_t pair, int64_t column) { return At(pair, column); });
    }
    for (int64_t pair = 0; pair < used; ++pair) {
      for (int64_t column = 0; column < padded; column += 16)
        _mm512_storeu_si512(At(pair, column), source.PairsOfRows(pair, column));
    }
  }
};

// Writes the transpose of `source` as a left operand. Both its sides are padded to 32.
inline Matrix Transposed(Matrix source, BF16* to) {
  const int64_t stride = RoundUp(source.rows, 32);
  StoreTransposed(
      stride / 2, source.columns,
      [&](int64_t pair, int64_t column) { return source.PairsOfRows(pair, column); },
      [&](int64_t row, int64_t pair) { return to + row * stride + 2 * pair; });
  return {to, stride, source.columns, source.rows};
}

struct Output {
  float* data;
  int64_t stride, columns;
};

// Six rows of four vectors use 24 of the 32 registers, and load ten operands for 24 products.
constexpr int kTileRows = 6, kTileVectors = kPanel / kLanes;

inline void MultiplyTile(Matrix left, const uint32_t* panel, Output out, bool add) {
  const BF16* rows[kTileRows];
  __m512 sums[kTileRows][kTileVectors] = {};
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
    const int64_t row = Min<int64_t>(i, left.rows - 1);
    rows[i] = left.data + row * left.stride;
    PrefetchSpan(out.data + row * out.stride, kPanel * sizeof(float));
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < left.columns; k += 2, panel += kPanel) {
    __m512i right[kTileVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j) right[j] = _mm512_loadu_si512(panel + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) {
      int32_t pair;
      memcpy(&pair, rows[i] + k, sizeof(pair));
      const __m512i broadcast = _mm512_set1_epi32(pair);
#pragma GCC unroll 4
      for (int j = 0; j < kTileVectors; ++j)
        sums[i][j] = _mm512_dpbf16_ps(sums[i][j], __m512bh(broadcast), __m512bh(right[j]));
    }
  }
  const uint64_t wanted = out.columns >= kPanel ? ~uint64_t{0} : (uint64_t{1} << out.columns) - 1;
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j) {
      float* to = out.data + i * out.stride + j * kLanes;
      const __mmask16 mask = i < left.rows ? wanted >> (j * kLanes) : 0;
      _mm512_mask_storeu_ps(to, mask,
                            add ? sums[i][j] + _mm512_maskz_loadu_ps(mask, to) : sums[i][j]);
    }
  }
}

// out = left * right, or adds that. If `left` has an odd number of columns, a zero must follow each
// row.
inline void Multiply(Matrix left, Panels right, Output out, bool add) {
  for (int64_t k = 0; k == 0 || k < left.columns; k += kPass) {
    for (int64_t column = 0; column < out.columns; column += kPanel) {
      for (int64_t row = 0; row < left.rows; row += kTileRows) {
        const Output tile = {out.data + row * out.stride + column, out.stride,
                             out.columns - column};
        MultiplyTile(left.From(row, k).First(kTileRows, kPass), right.At(k / 2, column), tile,
                     add || k > 0);
      }
    }
  }
}

}  // namespace
}  // namespace jaxlp::cpu
