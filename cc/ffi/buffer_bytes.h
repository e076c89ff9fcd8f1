// The size of one of XLA's buffers.
#pragma once

#include "cc/base/portable.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlp::ffi {

// XLA packs two int4 into a byte, although its header counts a byte for each.
inline int64_t BytesOf(::xla::ffi::AnyBuffer buffer) {
  if (buffer.element_type() == ::xla::ffi::S4) return CeilDiv(buffer.element_count(), 2);
  return buffer.size_bytes();
}

}  // namespace jaxlp::ffi
