// What the cross-entropy kernels compute, on every back end.
//
// With z the scaled and capped logits of a row, y its label and c the class weights:
//
//   max         = max_j z[j]
//   rest        = sum_{j != y} exp(z[j] - max)
//   label_logit = z[y]
//   gap         = sum_j c[j] * (max - z[j])      (with `smoothing`, otherwise 0)
//
// A class of weight 0 adds 0 to `gap`, even if its logit is -inf.
//
// Leaving the label out of `rest` keeps the digits of a loss near zero. The loss does not depend on
// the shift, so derivatives hold `max` constant.
#pragma once

#include "cc/base/dtype.h"

namespace jaxlp::loss {

// A row with this label is not read, and all its results are 0. Any other label outside the classes
// means that the row counts but its label is not among these columns.
inline constexpr int32_t kSkipRow = -1;

// A row that several workers share leaves partial results in a scratch buffer of fixed size.
inline constexpr int64_t kMaxPartials = 2048;
inline constexpr int64_t kScratchBytes = kMaxPartials * 20;

struct Rows {
  DType dtype;
  const void* logits;          // [count, width]
  const int32_t* labels;       // [count]
  const float* class_weights;  // [count / rows_per_weights, classes], or null for ones
  const int32_t* class_limit;  // Lowers `classes` for a shard of the vocabulary, or null.
  int32_t count;
  int32_t width;
  int32_t classes;  // Columns from here on are padding.
  int32_t rows_per_weights;
  float scale;
  float softcap;  // 0 for none
  bool smoothing;

  JAXLP_INLINE int64_t Offset(int64_t row) const { return row * width; }
  JAXLP_INLINE int32_t Classes() const {
    return class_limit ? Max(Min(*class_limit, classes), 0) : classes;
  }
  JAXLP_INLINE bool IsClass(int32_t label) const { return 0 <= label && label < Classes(); }
  JAXLP_INLINE const float* Weights(int32_t row) const {
    return class_weights ? class_weights + int64_t{row / rows_per_weights} * classes : nullptr;
  }
};

// The differentiable statistics, or their tangents or cotangents. Each is [count].
template <typename Float>
struct Sums {
  Float* rest;
  Float* label_logit;
  Float* gap;
};

struct StatisticsArgs {
  Rows rows;
  bool find_argmax;
  float* max;  // Never below the lowest finite float.
  Sums<float> sums;
  int32_t* argmax;  // First on ties; meaningless unless asked for and `max` is a finite logit.
  void* scratch;
};

struct TangentArgs {
  Rows rows;
  const float* max;
  const void* tangent;  // Like the logits.
  Sums<float> sums;
  void* scratch;
};

// The transpose of the tangent.
struct GradientArgs {
  Rows rows;
  const float* max;
  Sums<const float> cotangents;
  DType dtype;     // The logits' own, or any if they are f32.
  void* gradient;  // [count, width]
};

}  // namespace jaxlp::loss
