// From a custom call to the top-k kernel's arguments.
#pragma once

#include "cc/ffi/operands.h"
#include "cc/loss/top_k_args.h"

namespace jaxlp::ffi {

inline loss::TopKArgs DecodeTopK(Operands& call, const xla::Dictionary& attributes) {
  loss::TopKArgs args = {};
  loss::Rows& rows = args.rows;
  const Operand logits = call.Input("logits");
  rows.dtype = logits.FloatType();
  rows.count = logits.Leading(1);
  rows.width = logits.FromEnd(0);
  rows.logits = logits.Matrix(rows.dtype, rows.count, rows.width);
  rows.class_limit = call.Input("class_limit").Optional<int32_t>(1);

  const auto classes = Attribute<int64_t>(attributes, "num_classes");
  Require(0 <= classes && classes <= rows.width, "num_classes",
          "be 0 for all, or at most the width");
  rows.classes = classes > 0 ? classes : rows.width;
  rows.scale = Attribute<float>(attributes, "scale");
  rows.softcap = Attribute<float>(attributes, "softcap");

  const Operand top = call.Output("top");
  args.k = top.FromEnd(0);
  args.top = top.Vector<float>(int64_t{rows.count} * args.k);
  args.classes = call.Output("classes").Vector<int32_t>(int64_t{rows.count} * args.k);
  void* scratch = call.Output("scratch").Vector<float>(loss::kTopKScratchBytes / sizeof(float),
                                                       alignof(loss::Candidate));
  args.scratch = static_cast<loss::Candidate*>(scratch);
  return args;
}

}  // namespace jaxlp::ffi
