// A copy that has to precede a kernel which works in place.
#pragma once

#include "cc/base/portable.h"

namespace jaxlp {

// The two ranges may overlap. Both hold whole elements of at least two bytes.
struct Move {
  const void* from;
  void* to;
  int64_t bytes;
};

}  // namespace jaxlp
