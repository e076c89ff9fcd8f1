// Sweeps of a quantized right factor. They add in the order that cpu_sweep.h describes.
//
// Widening a code takes several instructions, and no time is left to wait for the sum before. So a
// single row takes several vectors of columns at once.
#pragma once

#include <algorithm>

#include "cc/cpu/quantized.h"
#include "cc/loss/product/cpu_sweep.h"

namespace jaxlp::cpu {
namespace {

// What a sweep does to codes. A later form also serves in place of an earlier one.
enum class Form { kBare, kScaled, kShifted };

// A bare code is a bf16 value, and a scaled one is not.
template <typename Kind, Form kForm, int kRows, int kVectors>
using ChainsOfCodes = Chains<Kind, kRows, kVectors, /*kRounds=*/kForm != Form::kBare>;

template <Form kForm>
JAXLP_INLINE Vec Dequantized(Vec codes, const float* zero_points, const float* scales) {
  if (kForm == Form::kBare) return codes;
  return (kForm == Form::kShifted ? codes - Load(zero_points) : codes) * Load(scales);
}

// Along the rows, so many terms in a row have to share their scale and zero point.
constexpr int kTermsOfBlock = 32;
constexpr int kMostVectorsAlong = 4;

// A grid's numbers for a stretch of `kColumns` rows, with those rows side by side.
template <int kColumns>
class TransposedGrid {
 public:
  // A grid that does not exist holds `otherwise`.
  TransposedGrid(const Grid& grid, float otherwise, const View& right)
      : grid_(grid),
        first_term_(right.ColumnInArray()),
        first_block_(grid.width.BlockOf(first_term_)),
        blocks_(grid.width.BlockOf(first_term_ + right.columns.size - 1) - first_block_ + 1) {
    std::fill_n(numbers_[0], kColumns, otherwise);
  }

  void Take(int32_t first_row) {
    if (!grid_.Exists()) return;
    if (blocks_ == 1) {
      for (int i = 0; i < kColumns; ++i) numbers_[0][i] = grid_.At(first_row + i, first_term_);
      return;
    }
    alignas(kCacheLine) float rows[kLanes][kMostBlocks];
    for (int column = 0; column < kColumns; column += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t index = grid_.IndexOf(first_row + column + lane, first_term_);
        ReadNumbers(grid_.numbers, index, blocks_, rows[lane]);
      }
      for (int block = 0; block < blocks_; block += kLanes)
        TransposeSquare(rows[0] + block, kMostBlocks, numbers_[block] + column, kColumns);
    }
  }

  JAXLP_INLINE const float* OfTerm(int64_t term) const {
    return numbers_[grid_.width.BlockOf(first_term_ + term) - first_block_];
  }

 private:
  static constexpr int kMostTerms = StreamSpace::kStretchPasses * loss::kPassWords * 2;
  static constexpr int kMostBlocks = kMostTerms / kTermsOfBlock + kLanes;

  const Grid& grid_;
  int32_t first_term_, first_block_, blocks_;
  alignas(kCacheLine) float numbers_[kMostBlocks][kColumns];
};

// Adds one block of terms, whose stored words have been transposed.
template <typename Kind, typename Code, Form kForm, int kRows, int kVectors>
JAXLP_INLINE void AddBlockAlong(const float* left, const Words (*words)[kVectors],
                                const float* zero_points, const float* scales,
                                ChainsOfCodes<Kind, kForm, kRows, kVectors>& chains,
                                Lookahead& ahead) {
  constexpr int kPerWord = 32 / Code::kBits;
  for (int word = 0; word < kTermsOfBlock / kPerWord; ++word, left += kPerWord / Kind::kTerms) {
    for (size_t fetched = 0; fetched < sizeof(*words); fetched += kCacheLine) ahead.FetchLine();
#pragma GCC unroll 8
    for (int i = 0; i < kPerWord; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        const Vec codes = ValuesInWords<Code>(words[word][j], i);
        const int lane = j * kLanes;
        chains.Add(left, i, j, Dequantized<kForm>(codes, zero_points + lane, scales + lane));
      }
    }
  }
}

// For a right factor that has a row for each column of the result.
template <typename Kind, typename Code, Form kForm, int kRows>
__attribute__((noinline)) void SweepCodesAlong(const Sweep& sweep) {
  constexpr int kVectors = kRows == 1 ? kMostVectorsAlong : StreamSpace::kMaxRows / kRows;
  constexpr int kColumns = kVectors * kLanes, kPerWord = 32 / Code::kBits;
  constexpr int64_t kPassTerms = loss::kPassWords * Kind::kTerms;
  const View& right = sweep.right;
  const int64_t length = right.columns.size;
  if (length == 0) return;
  TransposedGrid<kColumns> scales(right.quantized->scales, 1, right);
  TransposedGrid<kColumns> zero_points(right.quantized->zero_points, 0, right);
  Words words[kPassTerms / kPerWord][kVectors];

  for (int64_t column = 0; column < right.rows.size; column += kColumns) {
    scales.Take(right.RowInArray(column));
    zero_points.Take(right.RowInArray(column));
    const View next = right.Part(right.rows.Part(column + kColumns, kColumns), right.columns);
    Lookahead ahead(&next, &next + 1);
    for (int64_t pass = 0; pass < length; pass += kPassTerms) {
      const int64_t terms = Min(length - pass, kPassTerms);
      for (int j = 0; j < kVectors; ++j) {
        const char* rows = right.Row(column + j * kLanes) + pass * Code::kBits / 8;
        for (int first = 0; first < terms / kPerWord; first += kLanes) {
          ForEachColumn(rows + first * sizeof(uint32_t), right.RowBytes(),
                        [&](int word, Vec stored)
                            JAXLP_INLINE_LAMBDA { words[first + word][j] = Words(stored); });
        }
      }
      ChainsOfCodes<Kind, kForm, kRows, kVectors> chains;
      for (int64_t term = pass; term < pass + terms; term += kTermsOfBlock) {
        AddBlockAlong<Kind, Code, kForm>(sweep.left + term / Kind::kTerms,
                                         words + (term - pass) / kPerWord, zero_points.OfTerm(term),
                                         scales.OfTerm(term), chains, ahead);
      }
      chains.Join(sweep.sums + column, sweep.sums_stride);
    }
  }
}

// Across the rows, the scales and zero points of so many columns stay in L1 beside their chains.
constexpr int64_t kColumnsAcross = 2048;

// A grid's numbers for some columns of one row after another.
class SpreadRow {
 public:
  SpreadRow(const Grid& grid, float otherwise, const View& part)
      : grid_(grid), column_(part.ColumnInArray()), size_(part.columns.size) {
    std::fill_n(numbers_, size_, otherwise);
  }

  const float* Of(int32_t row) {
    const int64_t block = grid_.height.BlockOf(row);
    if (grid_.Exists() && block != block_) SpreadGrid(grid_, row, column_, size_, numbers_);
    block_ = block;
    return numbers_;
  }

 private:
  const Grid& grid_;
  int64_t column_, size_, block_ = -1;
  alignas(kCacheLine) float numbers_[kColumnsAcross + kLanes];
};

// As `AddTermsAcross`.
template <typename Kind, typename Code, Form kForm, int kRows>
JAXLP_INLINE void AddCodesAcross(const Sweep sweep, int64_t row, int64_t first,
                                 const float* zero_points, const float* scales) {
  constexpr int kVectors = 2, kPerLine = kCacheLine * 8 / Code::kBits;
  const float* left = sweep.left + row * StreamSpace::kLeftStride + first / Kind::kTerms;
  const Quantized& matrix = *sweep.right.quantized;
  const uint8_t* codes = matrix.codes.data;
  const int64_t width = matrix.width;
  const int64_t start = matrix.IndexOf(sweep.right.RowInArray(first), sweep.right.ColumnInArray());
  for (int64_t column = 0; column < sweep.right.columns.size; column += kVectors * kLanes) {
    if (row == 0 && column % kPerLine == 0) {
      for (int term = kTermsAcross; term < 2 * kTermsAcross; ++term)
        Prefetch(codes, (start + term * width + column) * Code::kBits >> 3);
    }
    float* waiting = sweep.spare + row * sweep.sums_stride + column;
    ChainsOfCodes<Kind, kForm, kRows, kVectors> chains;
    chains.Resume(waiting, sweep.sums_stride);
#pragma GCC unroll 4
    for (int term = 0; term < kTermsAcross; ++term) {
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j) {
        const int64_t lane = column + j * kLanes;
        const Vec loaded = LoadCodes<Code>(codes + lane * Code::kBits / 8, start + term * width);
        chains.Add(left, term, j, Dequantized<kForm>(loaded, zero_points + lane, scales + lane));
      }
    }
    chains.Suspend(waiting, sweep.sums_stride);
  }
}

// For a right factor that has a row for each term.
template <typename Kind, typename Code, Form kForm, int kRows>
__attribute__((noinline)) void SweepCodesAcross(const Sweep& sweep) {
  const View& right = sweep.right;
  for (int64_t column = 0; column < right.columns.size; column += kColumnsAcross) {
    Sweep part = sweep;
    part.right = right.Part(right.rows, right.columns.Part(column, kColumnsAcross));
    part.sums += column;
    SpreadRow scales(right.quantized->scales, 1, part.right);
    SpreadRow zero_points(right.quantized->zero_points, 0, part.right);
    InPassesAcross<Kind, kRows>(part, [&](int64_t row, int64_t term) JAXLP_INLINE_LAMBDA {
      const int32_t in_array = right.RowInArray(term);
      AddCodesAcross<Kind, Code, kForm, kRows>(part, row, term, zero_points.Of(in_array),
                                               scales.Of(in_array));
    });
  }
}

inline bool CanSweep(const Quantized& matrix, bool along) {
  const auto suits = [=](const Grid& grid) {
    if (along) return grid.columns <= 1 || grid.width.size % kTermsOfBlock == 0;
    return grid.rows <= 1 || grid.height.size % kTermsAcross == 0;
  };
  const bool has_whole_bytes = int64_t{matrix.width} * BitsOf(matrix.codes.storage) % 8 == 0;
  return suits(matrix.scales) && suits(matrix.zero_points) && (has_whole_bytes || !along);
}

template <typename Kind, typename Code, Form kForm, int kRows>
Sweeper SweeperOfCodes(bool along) {
  if (!along) return {SweepCodesAcross<Kind, Code, kForm, Min(kRows, 4)>};
  return {SweepCodesAlong<Kind, Code, kForm, kRows>, kMostVectorsAlong * kLanes,
          kLanes * 32 / Code::kBits};
}

// Beside the products of several rows, the other forms would save too little to be compiled.
template <typename Kind, typename Code>
Sweeper SweeperOfCodes(const Quantized& matrix, int64_t rows, bool along) {
  if (rows > 4) return SweeperOfCodes<Kind, Code, Form::kShifted, StreamSpace::kMaxRows>(along);
  if (rows > 1) return SweeperOfCodes<Kind, Code, Form::kShifted, 4>(along);
  if (matrix.HasZeroPoints()) return SweeperOfCodes<Kind, Code, Form::kShifted, 1>(along);
  if (matrix.scales.Exists()) return SweeperOfCodes<Kind, Code, Form::kScaled, 1>(along);
  return SweeperOfCodes<Kind, Code, Form::kBare, 1>(along);
}

inline Sweeper SweeperForCodes(const Packer& right, int64_t rows, [[maybe_unused]] bool pairs) {
  const Quantized& matrix = *right.quantized();
  const bool along = right.sums_along_rows();
  if (!CanSweep(matrix, along)) return {};
  return WithCode(matrix.codes.storage, [&](auto code) {
#if JAXLP_ISA == JAXLP_AVX512_BF16
    if (pairs) return SweeperOfCodes<PairWords, decltype(code)>(matrix, rows, along);
#endif
    return SweeperOfCodes<FloatWords, decltype(code)>(matrix, rows, along);
  });
}

}  // namespace
}  // namespace jaxlp::cpu
