// What the arguments of all the embedding kernels are made of.
//
// Each kernel works through a list of slots, and each slot names a row of one or two matrices.
#pragma once

#include "cc/base/quantized.h"

namespace jaxlp::rows {

// What a slot names when it names no row.
inline constexpr int32_t kPadding = -1;
inline constexpr int32_t kBadId = -2;

// A stack of matrices, and the row that each slot names in it. The slots are shared out evenly
// among the matrices, in order. So a stack of single rows needs no ids: that is a list of equal
// bags.
struct Side {
  DType dtype;
  void* data;          // [rows, width]
  const int32_t* ids;  // [slots], or null for all 0
  int64_t padding_id;  // Outside int32 for none.
  int32_t rows;        // Of all the matrices together.
  int32_t rows_per_matrix;
  int32_t slots_per_matrix;
  int32_t width;
  Quantized quantized = {};  // Takes the place of `data` in a source. `dtype` is then f32.

  JAXLP_INLINE bool IsStack() const { return rows != rows_per_matrix; }

  JAXLP_INLINE int32_t RowInMatrix(int32_t id) const {
    if (id == padding_id) return kPadding;
    return static_cast<uint32_t>(id) < static_cast<uint32_t>(rows_per_matrix) ? id : kBadId;
  }

  // Of the matrix that a slot reads.
  JAXLP_INLINE int32_t FirstRow(uint32_t slot) const {
    return slot / static_cast<uint32_t>(slots_per_matrix) * rows_per_matrix;
  }

  JAXLP_INLINE int32_t Row(int32_t slot) const {
    const int32_t row = RowInMatrix(ids ? ids[slot] : 0);
    return row >= 0 && IsStack() ? FirstRow(slot) + row : row;
  }

  template <typename T>
  JAXLP_INLINE T* At(int64_t row) const {
    return static_cast<T*>(data) + row * width;
  }
  JAXLP_INLINE int64_t RowBytes() const { return int64_t{width} * SizeOf(dtype); }
};

// `WithType` for a side that may be quantized.
template <typename Visitor>
auto WithSourceType(const Side& source, Visitor visit) {
  return source.quantized.Exists() ? visit(AnyCode{}) : WithType(source.dtype, visit);
}

// A factor of about twice f32's range: a power of two, and the rest. Neither step overflows or
// underflows unless the result does.
struct Scale {
  float power, factor;

  JAXLP_INLINE static Scale Of(double value) {
    constexpr int kBias = 1023, kMantissaBits = 52;
    const int exponent =
        static_cast<int>(BitCast<uint64_t>(value) >> kMantissaBits & 0x7ff) - kBias;
    const int half = Min(Max(exponent / 2, -126), 126);
    const auto two_to_the = [](int n) { return BitCast<float>((n + 127) << 23); };
    return {two_to_the(half), static_cast<float>(value * two_to_the(-half))};
  }

  template <typename Real>
  JAXLP_INLINE Real Times(Real x) const {
    return x * power * factor;
  }
};

// Of slots or entries.
struct Span {
  int32_t begin, end;

  JAXLP_INLINE int32_t Length() const { return end - begin; }
};

// One term of a sum. A negative `source` stands for a row of zeros.
struct Entry {
  int32_t row, source;
  float weight;
};

}  // namespace jaxlp::rows
