// From a custom call to the arguments of a kernel that writes to a table's rows.
#pragma once

#include "cc/ffi/decode_rows.h"
#include "cc/rows/update_args.h"

namespace jaxlp::ffi {

inline void RequireInPlace(const char* name, const void* operand, const void* result,
                           int64_t size) {
  Require(operand == result || size == 0, name, "be aliased to its result");
}

// A row is all the axes that the values have beyond those of the ids.
inline rows::SetArgs DecodeSet(Operands& call, const xla::Dictionary&) {
  const Operand values = call.Input("values");
  const Operand ids = call.Input("ids");
  const Operand table = call.Input("table");
  const Operand result = call.Output("table");
  Require(0 < ids.Rank() && ids.Rank() <= table.Rank(), "ids", "have the table's first axes");
  const size_t row_axes = table.Rank() - ids.Rank();
  const int32_t slots = ids.Leading(0);
  const int32_t matrices = table.Leading(row_axes + 1);
  Require(ids.Leading(1) == matrices, "ids", "have a list for each matrix");

  rows::Side to = {};
  to.dtype = table.FloatType();
  to.ids = ids.Vector<int32_t>(slots);
  to.padding_id = rows::kPadding;
  to.rows = table.Leading(row_axes);
  to.rows_per_matrix = table.FromEnd(row_axes);
  to.slots_per_matrix = ids.FromEnd(0);
  to.width = table.Trailing(row_axes);
  to.data = result.Floats(to.dtype, table.Size());
  RequireInPlace("table", table.Floats(to.dtype, table.Size()), to.data, table.Size());
  return {slots, to, values.Floats(to.dtype, int64_t{slots} * to.width)};
}

}  // namespace jaxlp::ffi
