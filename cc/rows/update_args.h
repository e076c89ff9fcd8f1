// What the kernels that write to some of a table's rows compute, on every back end.
#pragma once

#include "cc/rows/args.h"

namespace jaxlp::rows {

// The row of `to` that slot i names becomes `values[i]`. No two slots name the same row.
struct SetArgs {
  int32_t slots;
  Side to;
  const void* values;  // [slots, width], of the type of `to`
};

}  // namespace jaxlp::rows
