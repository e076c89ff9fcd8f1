// A matrix whose elements are (code - zero point) * scale, computed in f32.
//
// Its codes lie in row-major order without gaps. Two int4 share a byte, the first in its low half,
// so a row may begin in the middle of one.
#pragma once

#include <type_traits>

#include "cc/base/dtype.h"

namespace jaxlp {

enum class Storage { kF32, kBF16, kF16, kInt8, kInt4, kFloat8 };

struct Int8 {
  static constexpr int kBits = 8;
};
struct Int4 {
  static constexpr int kBits = 4;
};
// With four bits of exponent and three of mantissa, and a NaN but no infinity.
struct Float8 {
  static constexpr int kBits = 8;
};
// Stands for the element type of a quantized matrix, in code that does not care which of the three.
struct AnyCode {};

JAXLP_INLINE constexpr bool IsCode(Storage storage) { return storage >= Storage::kInt8; }

JAXLP_INLINE constexpr int BitsOf(Storage storage) {
  if (IsCode(storage)) return storage == Storage::kInt4 ? 4 : 8;
  return storage == Storage::kF32 ? 32 : 16;
}

// Calls `visit` with a value of the type of code that `storage` names.
template <typename Visitor>
JAXLP_INLINE auto WithCode(Storage storage, Visitor visit) {
  if (storage == Storage::kInt8) return visit(Int8{});
  if (storage == Storage::kInt4) return visit(Int4{});
  return visit(Float8{});
}

// Of the code in the top byte, for one float or a vector. No step is subnormal, which XLA flushes.
template <typename Real, typename Bits>
JAXLP_INLINE Real Float8Value(Bits top) {
  constexpr uint32_t kMagnitude = 0x7f << 20, kRebias = (127 - 7) << 23, kSign = 1u << 31;
  const Bits magnitude = top >> 4 & kMagnitude;
  const Real if_normal = BitCast<Real>(magnitude + kRebias);
  const Real if_subnormal = if_normal + if_normal - 0x1p-6f;  // The smaller only where it applies.
  const Bits nan = magnitude == kMagnitude ? ~Bits{} : Bits{};
  return BitCast<Real>(BitCast<Bits>(Min(if_normal, if_subnormal)) | (top & kSign) | nan);
}

// Of the code in the top bits.
template <typename Code>
JAXLP_INLINE float ValueOfCode(uint32_t top) {
  if constexpr (std::is_same_v<Code, Float8>) {
    return Float8Value<float>(top);
  } else {
    return static_cast<int32_t>(top) >> (32 - Code::kBits);
  }
}

template <typename Code>
JAXLP_INLINE float CodeAt(const uint8_t* codes, uint64_t index) {
  constexpr int kPerByte = 8 / Code::kBits;
  const uint32_t byte = codes[index / kPerByte];
  return ValueOfCode<Code>(byte << (32 - Code::kBits * (1 + index % kPerByte)));
}

// An array of any of those types.
struct Numbers {
  Storage storage;
  const uint8_t* data;

  template <typename T>
  JAXLP_INLINE const T* As() const {
    return reinterpret_cast<const T*>(data);
  }
  JAXLP_INLINE const uint8_t* ByteOf(uint64_t index) const {
    return data + index * BitsOf(storage) / 8;
  }

  JAXLP_INLINE float At(int64_t index) const {
    if (storage == Storage::kF32) return As<float>()[index];
    if (storage == Storage::kBF16) return Widened(As<BF16>()[index]);
    if (storage == Storage::kF16) return Widened(As<F16>()[index]);
    if (storage == Storage::kInt8) return CodeAt<Int8>(data, index);
    return storage == Storage::kInt4 ? CodeAt<Int4>(data, index) : CodeAt<Float8>(data, index);
  }
};

// How many rows or columns a block has. It divides any int32 position by one multiplication.
struct BlockSize {
  uint32_t size, reciprocal, shift;

  JAXLP_INLINE static BlockSize Of(uint32_t size) {
    const uint32_t shift = 31 + BitWidth(size - 1);
    return {size, static_cast<uint32_t>(CeilDiv(int64_t{1} << shift, size)), shift};
  }

  JAXLP_INLINE uint32_t BlockOf(uint32_t position) const {
    return uint64_t{position} * reciprocal >> shift;
  }
};

// One number for each block of a matrix.
struct Grid {
  Numbers numbers;
  int32_t rows, columns;
  BlockSize height, width;

  JAXLP_INLINE bool Exists() const { return numbers.data != nullptr; }

  // These take a row and a column of the matrix.
  JAXLP_INLINE int64_t IndexOf(int32_t row, int32_t column) const {
    return int64_t{height.BlockOf(row)} * columns + width.BlockOf(column);
  }
  JAXLP_INLINE float At(int32_t row, int32_t column) const {
    return numbers.At(IndexOf(row, column));
  }
};

// All zeros stand for a matrix that is not quantized.
struct Quantized {
  Numbers codes;
  int32_t width;
  // From each multiple of this on, as many columns share their scale and their zero point.
  int32_t run;
  Grid scales, zero_points;

  JAXLP_INLINE bool Exists() const { return IsCode(codes.storage); }
  JAXLP_INLINE bool HasZeroPoints() const { return zero_points.Exists(); }

  JAXLP_INLINE int64_t IndexOf(int64_t row, int64_t column) const { return row * width + column; }
  JAXLP_INLINE float ZeroPointAt(int32_t row, int32_t column) const {
    return HasZeroPoints() ? zero_points.At(row, column) : 0;
  }
};

}  // namespace jaxlp
