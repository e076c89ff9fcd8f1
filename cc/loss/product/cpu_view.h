// The parts of a product's arrays that count, with the kept tokens side by side.
#pragma once

#include "cc/base/quantized.h"
#include "cc/cpu/memory.h"

namespace jaxlp::cpu {
namespace {

struct Range {
  int64_t begin, size;

  // At most `most` items, from `offset` on.
  Range Part(int64_t offset, int64_t most) const {
    return {begin + offset, Min(size - offset, most)};
  }
};

// Some rows, and a run of columns, of a row-major array.
struct View {
  DType dtype;
  const Quantized* quantized;  // If this is not null, `data` holds its codes.
  char* data;
  int64_t element_bits, row_length;
  int64_t first_row, first_column;  // Those that are used.
  const int32_t* row_ids;  // The array's row for each of the view's, or null if they are the same.
  Range rows, columns;

  int64_t RowInArray(int64_t row) const {
    return row_ids ? row_ids[rows.begin + row] : first_row + rows.begin + row;
  }
  int64_t ColumnInArray() const { return first_column + columns.begin; }

  int64_t BytesOf(int64_t elements) const { return elements * element_bits >> 3; }
  int64_t RowBytes() const { return BytesOf(row_length); }
  char* Row(int64_t row) const {
    return data + BytesOf(RowInArray(row) * row_length + ColumnInArray());
  }

  // Into L2 only, since L1 holds what the tiles are working on.
  JAXLP_INLINE void Fetch(int64_t row) const {
    const char* begin = Row(row);
    const int64_t bytes = BytesOf(columns.size);
    for (int64_t offset = 0; offset < bytes; offset += kCacheLine) PrefetchIntoL2(begin + offset);
    // A row that starts inside a line may reach into one more.
    if (bytes > 0) PrefetchIntoL2(begin + bytes - 1);
  }

  // The ranges count from the first row and column that are used, as `rows` and `columns` do.
  View Part(Range part_rows, Range part_columns) const {
    View part = *this;
    part.rows = part_rows;
    part.columns = part_columns;
    return part;
  }
};

// Fetches some views into L2, one after another. Tiles take it a line at a time, so that the wait
// hides behind their arithmetic. A whole row at once would stall the core.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const View* begin, const View* end) : view_(begin), end_(end) {}

  JAXLP_INLINE void FetchLine() {
    if (line_ >= row_end_ && !StartRow()) return;
    PrefetchIntoL2(reinterpret_cast<const void*>(line_));
    line_ += kCacheLine;
  }

  void FetchRest() {
    Lookahead rest = *this;  // A copy stays in registers.
    while (rest.view_ != end_) rest.FetchLine();
    *this = rest;
  }

 private:
  JAXLP_INLINE bool StartRow() {
    if (view_ == end_) return false;
    if (row_ >= view_->rows.size) {
      ++view_;
      row_ = 0;
      return false;
    }
    const auto begin = reinterpret_cast<uintptr_t>(view_->Row(row_++));
    line_ = begin - begin % kCacheLine;
    row_end_ = begin + view_->BytesOf(view_->columns.size);
    return true;
  }

  const View *view_ = nullptr, *end_ = nullptr;
  int64_t row_ = 0;
  uintptr_t line_ = 0, row_end_ = 0;
};

}  // namespace
}  // namespace jaxlp::cpu
