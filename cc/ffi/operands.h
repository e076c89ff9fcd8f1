// Checked access to XLA's buffers. Nothing that a kernel is given has skipped these checks.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "cc/base/quantized.h"
#include "cc/ffi/buffer_bytes.h"
#include "cc/ffi/overlaps.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlp::ffi {

namespace xla = ::xla::ffi;

// `Handle` in handlers.h turns this into an error value.
inline void Require(bool holds, const char* subject, const char* need) {
  if (!holds) throw std::invalid_argument(std::string(subject) + " must " + need);
}

class Operand {
 public:
  Operand(const char* name, xla::AnyBuffer buffer) : name_(name), buffer_(buffer) {}

  size_t Rank() const { return buffer_.dimensions().size(); }
  int64_t Size() const { return buffer_.element_count(); }

  // The product of all the dimensions but the last `dropped`.
  int32_t Leading(size_t dropped) const {
    Require(Rank() >= dropped, name_, "have more axes");
    int64_t product = 1;
    for (size_t axis = 0; axis < Rank() - dropped; ++axis) {
      product = Min(product * Narrow(buffer_.dimensions()[axis]), int64_t{kMaxInt32} + 1);
    }
    return Narrow(product);
  }

  // The product of the last `count` dimensions.
  int32_t Trailing(size_t count) const {
    int32_t product = 1;
    for (size_t later = 0; later < count; ++later)
      product = Narrow(int64_t{product} * FromEnd(later));
    return product;
  }

  // The dimension that has `later` axes after it.
  int32_t FromEnd(size_t later) const {
    Require(Rank() > later, name_, "have more axes");
    return Narrow(buffer_.dimensions()[Rank() - 1 - later]);
  }

  DType FloatType() const {
    const xla::DataType type = buffer_.element_type();
    if (type == xla::BF16) return DType::kBF16;
    if (type == xla::F16) return DType::kF16;
    Require(type == xla::F32, name_, "be bf16, f16 or f32");
    return DType::kF32;
  }

  bool HoldsCodes() const {
    const xla::DataType type = buffer_.element_type();
    return type == xla::S8 || type == xla::S4 || type == xla::F8E4M3FN;
  }

  // Floats or codes, in any shape.
  Numbers AnyNumbers() const {
    const Storage storage = StorageType();
    return {storage, static_cast<const uint8_t*>(Aligned(CeilDiv(BitsOf(storage), 8)))};
  }

  void RequireShape(int32_t rows, int32_t width) const {
    Require(Leading(1) == rows && FromEnd(0) == width, name_, "match the other operands in shape");
  }

  // `rows` x `width` floats of type `dtype`.
  void* Matrix(DType dtype, int32_t rows, int32_t width) const {
    Require(FloatType() == dtype, name_, "have the type of its primal");
    RequireShape(rows, width);
    return Aligned(SizeOf(dtype));
  }

  // `size` floats of type `dtype`, in any shape.
  void* Floats(DType dtype, int64_t size) const {
    Require(FloatType() == dtype, name_, "match the other operands in type");
    Require(Size() == size, name_, "match the other operands in size");
    return Aligned(SizeOf(dtype));
  }

  // On a GPU, XLA promises no more than the default alignment.
  template <typename T>
  T* Vector(int64_t size, size_t alignment = sizeof(T)) const {
    constexpr bool kFloat = std::is_same_v<T, float>, kInt = std::is_same_v<T, int32_t>;
    static_assert(kFloat || kInt || std::is_same_v<T, uint8_t>);
    const xla::DataType type = kFloat ? xla::F32 : kInt ? xla::S32 : xla::U8;
    Require(buffer_.element_type() == type, name_, kFloat ? "be f32" : kInt ? "be s32" : "be u8");
    Require(Size() == size, name_, "match the other operands in size");
    return static_cast<T*>(Aligned(alignment));
  }

  // Null if the operand is empty.
  template <typename T>
  T* Optional(int64_t size) const {
    return Size() == 0 ? nullptr : Vector<T>(size);
  }

 private:
  Storage StorageType() const {
    const xla::DataType type = buffer_.element_type();
    if (type == xla::S8) return Storage::kInt8;
    if (type == xla::S4) return Storage::kInt4;
    if (type == xla::F8E4M3FN) return Storage::kFloat8;
    if (FloatType() == DType::kF32) return Storage::kF32;
    return FloatType() == DType::kBF16 ? Storage::kBF16 : Storage::kF16;
  }

  int32_t Narrow(int64_t size) const {
    Require(size <= kMaxInt32, name_, "have at most 2^31 - 1 rows and columns");
    return static_cast<int32_t>(size);
  }

  void* Aligned(uintptr_t bytes) const {
    void* data = buffer_.untyped_data();
    Require(Size() == 0 || AddressOf(data) % bytes == 0, name_, "be aligned");
    return data;
  }

  const char* name_;
  xla::AnyBuffer buffer_;
};

// A call's operands and results, handed out in order.
class Operands {
 public:
  Operands(xla::RemainingArgs args, xla::RemainingRets results, bool fuses_slices)
      : args_(args), results_(results), fuses_slices_(fuses_slices) {}

  Operand Input(const char* name) {
    const auto buffer = args_.get<xla::AnyBuffer>(inputs_taken_++);
    Require(buffer.has_value(), name, "be among the operands");
    overlaps_.AddOperand(Describe(name, *buffer));
    return {name, *buffer};
  }

  Operand Output(const char* name) {
    auto buffer = results_.get<xla::AnyBuffer>(outputs_taken_++);
    Require(buffer.has_value(), name, "be among the results");
    overlaps_.AddResult(Describe(name, **buffer));
    return {name, **buffer};
  }

  // For buffers that have been handed out.
  Overlaps& overlaps() { return overlaps_; }

  // Whether XLA may lay a result over an operand that the call does not declare as its alias.
  bool FusesSlices() const { return fuses_slices_; }

  void RequireAllTaken() const {
    Require(inputs_taken_ == args_.size() && outputs_taken_ == results_.size(), "the call",
            "have no further operands or results");
  }

 private:
  static Overlaps::Buffer Describe(const char* name, xla::AnyBuffer buffer) {
    return {name, buffer.untyped_data(), static_cast<int64_t>(buffer.element_count()),
            BytesOf(buffer)};
  }

  xla::RemainingArgs args_;
  xla::RemainingRets results_;
  bool fuses_slices_;
  Overlaps overlaps_;
  size_t inputs_taken_ = 0, outputs_taken_ = 0;
};

template <typename T>
T Attribute(const xla::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  Require(value.has_value(), name, "be an attribute of the right type");
  return *value;
}

}  // namespace jaxlp::ffi
