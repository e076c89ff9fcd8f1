// The rows of logits that the softmax, divergences, top-k and sampling read.
#pragma once

#include "cc/base/dtype.h"

namespace jaxlp::loss {

// A float for each row, one for all rows, or none.
struct PerRow {
  const float* values;
  int32_t stride;

  JAXLP_INLINE float At(int32_t row, float absent = 0) const {
    return values ? values[row * stride] : absent;
  }
};

// A kernel sees a stored logit x as u = softcap * tanh(scale * x / softcap). The row's scale s, an
// inverse temperature, enters only the exponentials, where it costs nothing.
struct Rows {
  DType dtype;
  const void* logits;          // [count, width]
  const int32_t* labels;       // [count]
  const float* class_weights;  // [count / rows_per_weights, classes], or null for ones
  const int32_t* class_limit;  // Lowers `classes` for a shard of the vocabulary, or null.
  PerRow row_scale;            // Positive.
  // A row with this label is not read, and all its results are 0. Any other label outside the
  // classes means that the row counts but its label is not among these columns.
  int64_t skip_label;
  int32_t count;
  int32_t width;
  int32_t classes;  // Columns from here on are padding, which is not read and has a gradient of 0.
  int32_t rows_per_weights;
  float scale;
  float softcap;  // 0 for none
  bool smoothing;

  JAXLP_INLINE int64_t Offset(int64_t row) const { return row * width; }
  JAXLP_INLINE int32_t Classes() const {
    return class_limit ? Max(Min(*class_limit, classes), 0) : classes;
  }
  JAXLP_INLINE bool IsClass(int32_t label) const { return 0 <= label && label < Classes(); }
  JAXLP_INLINE bool Skips(int32_t row) const { return labels[row] == skip_label; }
  JAXLP_INLINE bool IsShaped() const { return softcap > 0 || scale != 1; }
  JAXLP_INLINE float RowScale(int32_t row) const { return row_scale.At(row, 1); }
  JAXLP_INLINE const float* Weights(int32_t row) const {
    return class_weights ? class_weights + int64_t{row / rows_per_weights} * classes : nullptr;
  }
};

// A row that several workers share leaves its partial results here.
struct RowScratch {
  void* data;
  int64_t bytes;

  template <typename Partial>
  JAXLP_INLINE int64_t Capacity() const {
    return bytes / sizeof(Partial);
  }
};

inline constexpr int64_t kScratchBytes = 2048 * 72;
inline constexpr int64_t kReleasedScratchBytes = 2048 * 20;  // The first release's.

// A result with the shape of the logits.
struct Gradient {
  DType dtype;  // That of its primal, or any for f32 logits.
  void* data;
};

}  // namespace jaxlp::loss
