// Gives a handler its buffers as XLA's GPU runtime may: at any aligned element, apart from a
// declared alias or over an operand, and dirty. Each call meets one such placement.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <random>
#include <string_view>
#include <vector>

#include "cc/base/portable.h"
#include "cc/emulator/simt.h"
#include "cc/ffi/buffer_bytes.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlp::emulator {

// Where a result lies, if its handler lets it share an operand's memory.
enum class Sharing { kApart, kSame, kBefore, kAfter };

struct Placement {
  static constexpr int kNone = -1, kSome = -2;

  // Counts the operands and results that are not empty, and wraps around.
  int misaligned;
  Sharing sharing;
};

// Set by a test that wants one placement for every call.
inline std::optional<Placement> fixed_placement;

// The operands that a gradient may lie over, although no alias says so.
struct Overwriter {
  std::string_view target;
  size_t gradient;
  std::vector<size_t> operands;
};

inline const Overwriter kOverwriters[] = {
    {"jaxlp_softmax_gradient", 0, {0, 6}},    {"jaxlp_softmax_with_gradient", 10, {0}},
    {"jaxlp_softmax_curvature", 0, {0, 6}},   {"jaxlp_divergence_gradient", 0, {0, 1}},
    {"jaxlp_cross_entropy_gradient", 0, {0}}, {"jaxlp_soft_targets_with_gradient", 10, {0}},
};

// While this lives, a call's buffers are copies. Each has an allocation that ends where it does, so
// that AddressSanitizer sees an overrun, which it cannot in XLA's arena.
class PlacedBuffers {
 public:
  PlacedBuffers(std::string_view target, const XLA_FFI_CallFrame& frame) {
    for (int64_t i = 0; i < frame.args.size; ++i) operands_.emplace_back(frame.args.args[i]);
    for (int64_t i = 0; i < frame.rets.size; ++i) results_.emplace_back(frame.rets.rets[i]);
    // The same first operand always lies in the same place, so a repeated call adds in the same
    // order, and no test depends on which others ran.
    const std::string_view first = operands_.empty() ? "" : operands_[0].Original();
    random_.seed(std::hash<std::string_view>()(first) + Seed());
    const Placement placement = fixed_placement.value_or(DrawPlacement());
    Misalign(placement.misaligned);

    dirt_ = Below(2) ? '\xff' : '\x7f';  // NaNs and -1, or huge numbers.
    for (size_t i = 0; i < results_.size() && placement.sharing != Sharing::kApart; ++i) {
      if (Buffer* operand = PartnerOf(target, i)) Share(*operand, results_[i], placement.sharing);
    }
    for (Buffer& operand : operands_) Place(operand);
    for (Buffer& result : results_) Place(result);
    for (Buffer& operand : operands_) Copy(operand.original, operand.placed->data, operand.bytes);
  }

  // Call it before this ends, since XLA's results may lie over its operands.
  bool ChangedAnOperand() const {
    return std::any_of(operands_.begin(), operands_.end(), [](const Buffer& operand) {
      return !operand.is_shared && operand.Placed() != operand.Original();
    });
  }

  ~PlacedBuffers() {
    for (Buffer& result : results_) Copy(result.placed->data, result.original, result.bytes);
    for (Buffer& operand : operands_) operand.placed->data = operand.original;
    for (Buffer& result : results_) result.placed->data = result.original;
  }

 private:
  static constexpr size_t kAlignment = 256;  // Of XLA's own allocations.

  struct Buffer {
    XLA_FFI_Buffer* placed;
    char* original;
    size_t elements, bytes;
    size_t offset = 0;  // From an aligned address.
    bool is_shared = false;

    explicit Buffer(void* opaque)
        : placed(static_cast<XLA_FFI_Buffer*>(opaque)),
          original(static_cast<char*>(placed->data)),
          elements(xla::ffi::AnyBuffer(placed).element_count()),
          bytes(ffi::BytesOf(xla::ffi::AnyBuffer(placed))) {}

    size_t ElementBytes() const { return CeilDiv(bytes, elements); }
    std::string_view Original() const { return {original, bytes}; }
    std::string_view Placed() const { return {static_cast<char*>(placed->data), bytes}; }
    bool IsLike(const Buffer& other) const {
      return bytes > 0 && bytes == other.bytes && elements == other.elements;
    }
  };

  static void Copy(const void* from, void* to, size_t bytes) {
    if (bytes > 0) memcpy(to, from, bytes);
  }

  size_t Below(size_t limit) { return random_() % limit; }

  // One misaligned buffer sends a whole kernel down its narrow path, so half the calls have none.
  Placement DrawPlacement() {
    const int single = Below(1 << 16);
    const int choices[] = {Placement::kNone, Placement::kNone, Placement::kSome, single};
    return {choices[Below(4)], static_cast<Sharing>(Below(4))};
  }

  void Misalign(int which) {
    std::vector<Buffer*> buffers;
    for (auto* list : {&operands_, &results_}) {
      for (Buffer& buffer : *list) {
        if (buffer.bytes > 0) buffers.push_back(&buffer);
      }
    }
    if (which == Placement::kNone || buffers.empty()) return;
    if (which == Placement::kSome) {
      for (Buffer* buffer : buffers) buffer->offset = Below(32) * buffer->ElementBytes();
    } else {
      Buffer* buffer = buffers[which % buffers.size()];
      buffer->offset = (2 * Below(16) + 1) * buffer->ElementBytes();
    }
  }

  // The declared alias, or else an operand that a gradient may overwrite. Null if there is none.
  Buffer* PartnerOf(std::string_view target, size_t index) {
    const Buffer& result = results_[index];
    for (Buffer& operand : operands_) {
      if (operand.IsLike(result) && operand.original == result.original) return &operand;
    }
    for (const Overwriter& overwriter : kOverwriters) {
      if (overwriter.target != target || overwriter.gradient != index) continue;
      std::vector<Buffer*> alike;
      for (const size_t i : overwriter.operands) {
        if (i < operands_.size() && operands_[i].IsLike(result)) alike.push_back(&operands_[i]);
      }
      if (!alike.empty()) return alike[Below(alike.size())];
    }
    return nullptr;
  }

  // A shift moves the result and not the operand, and is a multiple of the alignment if it can be.
  void Share(Buffer& operand, Buffer& result, Sharing sharing) {
    const size_t unit =
        operand.bytes > kAlignment && Below(2) ? kAlignment : operand.ElementBytes();
    const size_t shift = sharing == Sharing::kSame ? 0 : unit * (1 + Below(operand.bytes / unit));
    const size_t before = sharing == Sharing::kBefore ? shift : 0;
    const size_t after = shift - before;
    const size_t start = RoundUp(before, kAlignment) + operand.offset;
    char* data = Allocate(start + operand.bytes + after) + start;
    operand.placed->data = data;
    result.placed->data = data - before + after;
    operand.is_shared = result.is_shared = true;
  }

  void Place(Buffer& buffer) {
    if (buffer.is_shared) return;
    buffer.placed->data =
        buffer.bytes == 0 ? nullptr : Allocate(buffer.offset + buffer.bytes) + buffer.offset;
  }

  char* Allocate(size_t bytes) {
    void* data = nullptr;
    if (posix_memalign(&data, kAlignment, bytes) != 0) throw std::bad_alloc();
    allocations_.emplace_back(data, &free);
    return static_cast<char*>(memset(data, dirt_, bytes));
  }

  std::vector<Buffer> operands_, results_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> allocations_;
  std::mt19937_64 random_;
  char dirt_;
};

}  // namespace jaxlp::emulator
