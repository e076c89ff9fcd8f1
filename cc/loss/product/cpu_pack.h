// Packs parts of a product's factors, of any type and layout, into the words that tiles read.
//
// Only the reading of a row knows the types. What follows it moves words, and calls them floats.
// Padding may hold anything, since it reaches only sums that are not wanted.
#pragma once

#include "cc/cpu/quantized.h"
#include "cc/cpu/transpose.h"
#include "cc/loss/product/args.h"
#include "cc/loss/product/cpu_elements.h"
#include "cc/loss/product/cpu_tile.h"
#include "cc/loss/product/cpu_view.h"
#include "cc/loss/product/plan.h"

namespace jaxlp::cpu {
namespace {

// Nearly every CPU with AVX-512 has the L2 for wide blocks.
constexpr loss::BlockLimits kBlock =
    JAXLP_ISA >= JAXLP_AVX512 ? loss::kWideBlock : loss::kNarrowBlock;

// Writes whole vectors, so zeros follow the last element.
template <typename From, typename Rounding, typename To>
void ReadRow(const char* row, int64_t size, float* words) {
  To* to = reinterpret_cast<To*>(words);
  ForEachVector(0, size, [&](int64_t i, auto count) {
    Store(to + i, Elements<From, Rounding>::InRow(row, i, count));
  });
}

using RowReader = void (*)(const char* row, int64_t size, float* words);

// One side of a product. Its outer axis is the one that is not summed. It sums along rows if the
// terms of a sum lie side by side in memory. With `pairs` a word is two bf16, otherwise an f32.
class Packer {
 public:
  Packer(View view, DType rounding, bool sums_along_rows, bool pairs)
      : view_(view), rounding_(rounding), sums_along_rows_(sums_along_rows), pairs_(pairs) {
    read_ = WithTypes(view.dtype, rounding, [](auto from, auto rounded) -> RowReader {
      return ReadRow<decltype(from), decltype(rounded), float>;
    });
    if (Pairs() && sums_along_rows) {
      read_ = WithType(view.dtype,
                       [](auto from) -> RowReader { return ReadRow<decltype(from), float, BF16>; });
    }
  }

  DType dtype() const { return view_.dtype; }
  const Quantized* quantized() const { return view_.quantized; }
  DType rounding() const { return rounding_; }
  bool sums_along_rows() const { return sums_along_rows_; }

  View Part(Range outer, Range sum) const {
    return sums_along_rows_ ? view_.Part(outer, sum) : view_.Part(sum, outer);
  }

  // As [outer, words].
  void PackLeft(const View& part, float* to, int64_t stride) const {
    if (sums_along_rows_) {
      for (int64_t line = 0; line < Lines(part); ++line) ReadLine(part, line, to + line * stride);
    } else {
      PackTransposed(part, stride,
                     [=](int64_t row, int64_t word) { return to + row * stride + word; });
    }
  }

  // As [outer / kPanelColumns, panel_length, kPanelColumns].
  void PackRight(const View& part, float* to, int64_t panel_length) const {
    const auto address = [=](uint64_t word, uint64_t column) {
      const uint64_t panel = column / kPanelColumns;
      return to + (panel * panel_length + word) * kPanelColumns + column % kPanelColumns;
    };
    if (sums_along_rows_) return PackTransposed(part, kPanelColumns, address);
    alignas(kCacheLine) float words[kMaxLineWords];
    const int64_t size = LineWords(part);
    for (int64_t line = 0; line < Lines(part); ++line) {
      ReadLine(part, line, words);
      for (int64_t i = 0; i < size; i += kLanes) Store(address(line, i), Load(words + i));
    }
  }

 private:
  static constexpr int64_t kMaxLineWords = Max(loss::kPassWords, kBlock.columns);

  bool Pairs() const { return kIsa == Isa::kAvx512Bf16 && pairs_; }

  // A line is a row of words. It comes from one row of the array, or from two if pairs span them.
  bool PairsSpanRows() const { return Pairs() && !sums_along_rows_; }
  int64_t Lines(const View& part) const {
    return PairsSpanRows() ? CeilDiv(part.rows.size, 2) : part.rows.size;
  }
  int64_t LineWords(const View& part) const {
    return Pairs() && sums_along_rows_ ? CeilDiv(part.columns.size, 2) : part.columns.size;
  }

  JAXLP_INLINE void Read(const View& part, int64_t row, float* words) const {
    // The runs are too short for the hardware to see where the next one starts.
    constexpr int64_t kRowsAhead = 8;
    if (row + kRowsAhead < part.rows.size) part.Fetch(row + kRowsAhead);
    if (view_.quantized) return ReadQuantized(part, row, words);
    read_(part.Row(row), part.columns.size, words);
  }

  void ReadQuantized(const View& part, int64_t row, float* words) const {
    static_assert(Max(2 * loss::kPassWords, kMaxLineWords) <= kMostDequantized);
    alignas(kCacheLine) float unrounded[kMostDequantized];
    const int64_t size = part.columns.size;
    Dequantize(*view_.quantized, part.RowInArray(row), part.ColumnInArray(), size,
               Pairs() ? unrounded : words);
    if (Pairs()) read_(reinterpret_cast<const char*>(unrounded), size, words);
  }

  JAXLP_INLINE void ReadLine(const View& part, int64_t line, float* words) const {
    if (!PairsSpanRows()) return Read(part, line, words);
    alignas(kCacheLine) float second[kMaxLineWords];
    const bool has_second = 2 * line + 1 < part.rows.size;
    Read(part, 2 * line, words);
    if (has_second) Read(part, 2 * line + 1, second);
    for (int64_t i = 0; i < part.columns.size; i += kLanes) {
      Store(words + i, PairOf(Load(words + i), has_second ? Load(second + i) : Vec{}));
    }
  }

  // Word j of line i goes to `address(j, i)`, which moves by `stride` with j.
  template <typename Address>
  void PackTransposed(const View& part, int64_t stride, Address address) const {
    alignas(kCacheLine) float staged[kLanes][kMaxLineWords];
    const int64_t lines = Lines(part);
    const int64_t size = LineWords(part);
    for (int64_t first = 0; first < lines; first += kLanes) {
      const int64_t count = Min<int64_t>(lines - first, kLanes);
      for (int64_t i = 0; i < count; ++i) ReadLine(part, first + i, staged[i]);
      for (int64_t j = 0; j < size; j += kLanes) {
        TransposeSquare(staged[0] + j, kMaxLineWords, address(j, first), stride);
      }
    }
  }

  View view_;
  DType rounding_;
  bool sums_along_rows_, pairs_;
  RowReader read_;
};

}  // namespace
}  // namespace jaxlp::cpu
