// The element types that kernels read and write. Each back end converts them to and from float.
#pragma once

#include "cc/base/portable.h"

namespace jaxlp {

enum class DType { kBF16, kF16, kF32 };

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

JAXLP_INLINE constexpr int SizeOf(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

JAXLP_INLINE constexpr DType DTypeOf(BF16) { return DType::kBF16; }
JAXLP_INLINE constexpr DType DTypeOf(F16) { return DType::kF16; }
JAXLP_INLINE constexpr DType DTypeOf(float) { return DType::kF32; }

// Calls `visit` with a value of the type that `dtype` names.
template <typename Visitor>
auto WithType(DType dtype, Visitor visit) {
  if (dtype == DType::kBF16) return visit(BF16{});
  if (dtype == DType::kF16) return visit(F16{});
  return visit(float{});
}

template <typename Visitor>
auto WithTypes(DType first, DType second, Visitor visit) {
  return WithType(first,
                  [&](auto a) { return WithType(second, [&](auto b) { return visit(a, b); }); });
}

}  // namespace jaxlp
