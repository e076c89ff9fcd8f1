// The three matrix products of an output head, on the CPU.
//
// Of the arrays hidden [tokens, depth], head [width, depth] and logits [tokens, width], each
// product makes one from the other two:
//
//   out = addend + scale * product
//
// Sums are f32, and are rounded once. Tokens that are not kept, and classes from the limit on, are
// not read and count as zeros. Their rows and columns of `out` are the addend, or 0.
//
// The logits may be those of a range of classes: column j is then class `class_start + j`. Classes
// past the head's end count as zeros too, and a negative start makes all of them zeros.
#pragma once

#include "cc/base/quantized.h"

namespace jaxlp::loss {

// Named by the result.
enum class Product {
  kLogits,  // From hidden on the left and the head on the right.
  kHidden,  // From logits and the head.
  kHead,    // From logits and hidden.
};

struct Factor {
  const void* data;
  DType dtype;
  DType rounding;  // What the elements are rounded to as they are read. kF32 leaves them alone.
  // A head may be, in place of `data`. It is rounded only where that makes the product faster.
  Quantized quantized;
};

struct ProductArgs {
  Product result;
  int32_t tokens, depth, width;
  int32_t logits_width;  // Less than `width` only with a `class_start`.
  bool head_transposed;  // The head is [depth, width].
  Factor left, right;
  const uint8_t* kept;         // [tokens], or null for all
  const int32_t* class_limit;  // Null for none.
  const float* scale;          // Null for 1.
  const int32_t* class_start;  // Null for 0.
  bool add;                    // `out` is f32 and holds the addend.
  DType out_dtype;
  void* out;
  char* scratch;
  int64_t scratch_bytes;

  JAXLP_INLINE int32_t FirstClass() const {
    const int32_t start = class_start ? *class_start : 0;
    return start < 0 ? width : Min(start, width);
  }

  // How many count, from the first on.
  JAXLP_INLINE int32_t Classes() const {
    const int32_t end = class_limit ? Max(Min(*class_limit, width), 0) : width;
    return Max(Min(end - FirstClass(), logits_width), 0);
  }
};

}  // namespace jaxlp::loss
