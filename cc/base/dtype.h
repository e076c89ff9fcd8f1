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

// One element at a time. Each back end has quicker ways for a loop over a row.
JAXLP_INLINE float Widened(BF16 half) { return BitCast<float>(uint32_t{half.bits} << 16); }

JAXLP_INLINE float Widened(F16 half) {
  const uint32_t magnitude = half.bits & 0x7fff;
  const uint32_t rebias = magnitude >= 0x7c00 ? 224 << 23 : 112 << 23;
  const float value =
      magnitude < 0x400 ? magnitude * 0x1p-24f : BitCast<float>((magnitude << 13) + rebias);
  return half.bits & 0x8000 ? -value : value;
}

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
