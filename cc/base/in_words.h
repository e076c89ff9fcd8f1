#pragma once

#include "cc/base/portable.h"

namespace jaxlp {

// A value that needs only the alignment of a 32-bit word, which is all that XLA's scratch has.
// It has no constructor, so shuffles and shared memory can take it too.
template <typename T>
struct InWords {
  uint32_t words[sizeof(T) / sizeof(uint32_t)];

  JAXLP_INLINE T Get() const { return BitCast<T>(*this); }
  JAXLP_INLINE void Set(T value) { *this = BitCast<InWords>(value); }
};

}  // namespace jaxlp
