// From a custom call to a linear loss kernel's arguments, in the order of
// jaxlp/_loss/fused.py.
#pragma once

#include <utility>

#include "cc/ffi/decode_loss.h"
#include "cc/loss/head_args.h"

namespace jaxlp::ffi {

inline std::pair<loss::Projection, loss::Rows> DecodeProjection(Operands& call,
                                                                const xla::Dictionary& attributes) {
  const Operand hidden = call.Input("hidden"), head = call.Input("head");
  const bool transposed = Attribute<bool>(attributes, "head_transposed");
  const int32_t tokens = hidden.Leading(1), depth = hidden.FromEnd(0),
                width = head.FromEnd(transposed ? 0 : 1);
  Require(depth > 0 && depth % 2 == 0, "hidden", "have an even width");
  const void* head_data = transposed ? head.Matrix(DType::kBF16, depth, width)
                                     : head.Matrix(DType::kBF16, width, depth);
  loss::Rows rows = {};
  rows.count = tokens;
  rows.width = width;
  rows = DecodeScaleAndSkip(DecodeClasses(rows, call, attributes), call, attributes);
  return {{static_cast<const BF16*>(hidden.Matrix(DType::kBF16, tokens, depth)),
           static_cast<const BF16*>(head_data), transposed, depth},
          rows};
}

inline void DecodeBuffers(const Operand& logits, const Operand& scratch, const loss::Rows& rows,
                          loss::Projection& projection) {
  projection.logits = logits.Vector<float>(RoundUp(rows.width, loss::kLogitsBlock) * rows.count);
  const int64_t bytes = loss::Scratch(rows.count, projection.depth, rows.width).bytes;
  projection.scratch = reinterpret_cast<char*>(scratch.Vector<uint8_t>(bytes, /*alignment=*/16));
}

inline loss::ForwardArgs DecodeLinearForward(Operands& call, const xla::Dictionary& attributes) {
  const auto [projection, rows] = DecodeProjection(call, attributes);
  loss::ForwardArgs args = {projection, call.Input("bias").Optional<float>(rows.width), {{rows}}};
  args.loss.max = call.Output("max").Vector<float>(rows.count);
  args.loss.sums = DecodeLabelResults(call, rows.count);
  const Operand logits = call.Output("logits");
  DecodeBuffers(logits, call.Output("scratch"), rows, args.projection);
  return args;
}

inline loss::BackwardArgs DecodeLinearBackward(Operands& call, const xla::Dictionary& attributes) {
  const auto [projection, rows] = DecodeProjection(call, attributes);
  const int64_t depth = projection.depth;
  const loss::GradientArgs of_logits = {
      {rows}, call.Input("max").Vector<float>(rows.count), DecodeLabelCotangents(call, rows.count)};
  loss::BackwardArgs args = {projection, of_logits,
                             call.Output("hidden_gradient").Optional<float>(rows.count * depth),
                             call.Output("head_gradient").Optional<float>(rows.width * depth),
                             call.Output("bias_gradient").Optional<float>(rows.width)};
  DecodeBuffers(call.Input("logits"), call.Output("scratch"), rows, args.projection);
  const float* so_far = call.Input("head_gradient_so_far").Optional<float>(rows.width * depth);
  Require(!so_far || so_far == args.head_gradient, "head_gradient_so_far",
          "be aliased to the result");
  args.add_to_head_gradient = so_far != nullptr;
  return args;
}

}  // namespace jaxlp::ffi
