// From a custom call to the arguments of a head's product.
#pragma once

#include "cc/ffi/decode_quantized.h"
#include "cc/loss/product/args.h"
#include "cc/loss/product/plan.h"

namespace jaxlp::ffi {

// An attribute that picks one of three things by its position.
template <typename T>
T DecodeChoice(const xla::Dictionary& attributes, const char* name, const T (&choices)[3]) {
  const auto position = Attribute<int64_t>(attributes, name);
  Require(0 <= position && position < 3, name, "be 0, 1 or 2");
  return choices[position];
}

struct MatrixShape {
  int32_t rows, columns;
};

inline loss::Factor DecodeFactor(const Matrices& factor, MatrixShape shape,
                                 const xla::Dictionary& attributes, const char* rounding) {
  return {factor.Floats(shape.rows, shape.columns), factor.Type(),
          DecodeChoice(attributes, rounding, {DType::kF32, DType::kBF16, DType::kF16}),
          factor.quantized};
}

inline loss::ProductArgs DecodeProduct(Operands& call, const xla::Dictionary& attributes) {
  using loss::Product;
  loss::ProductArgs args = {};
  args.result =
      DecodeChoice(attributes, "result", {Product::kLogits, Product::kHidden, Product::kHead});
  args.head_transposed = Attribute<bool>(attributes, "head_transposed");
  const bool makes_logits = args.result == Product::kLogits;
  const bool makes_head = args.result == Product::kHead;

  const Matrices left(call.Input("left"));
  const Matrices right = makes_head ? Matrices(call.Input("right")) : Matrices(call, "right");
  const Operand out = call.Output("out");
  const Operand& head_array = makes_head ? out : right.values;
  const Operand addend = call.Input("addend");
  const Operand kept = call.Input("kept");
  const Operand class_limit = call.Input("class_limit");
  const Operand scale = call.Input("scale");
  args.class_start = call.Input("class_start").Optional<int32_t>(1);
  args.tokens = left.values.Leading(1);
  args.depth = head_array.FromEnd(args.head_transposed ? 1 : 0);
  args.width = head_array.FromEnd(args.head_transposed ? 0 : 1);
  Require(makes_logits || !args.class_start, "class_start", "be empty unless `out` is the logits");
  args.logits_width = args.class_start ? out.FromEnd(0) : args.width;
  Require(args.logits_width <= args.width, "out", "have no more classes than the head");

  const MatrixShape hidden = {args.tokens, args.depth};
  const MatrixShape logits = {args.tokens, args.logits_width};
  const MatrixShape head = args.head_transposed ? MatrixShape{args.depth, args.width}
                                                : MatrixShape{args.width, args.depth};
  const MatrixShape results[] = {logits, hidden, head};
  const MatrixShape out_shape = results[static_cast<int>(args.result)];
  args.left = DecodeFactor(left, makes_logits ? hidden : logits, attributes, "round_left");
  args.right = DecodeFactor(right, makes_head ? hidden : head, attributes, "round_right");
  args.out = out.Matrix(out.FloatType(), out_shape.rows, out_shape.columns);
  args.out_dtype = out.FloatType();

  args.add = addend.Optional<float>(out.Size()) != nullptr;
  Require(!args.add || args.out_dtype == DType::kF32, "out", "be f32 if there is an addend");
  if (args.add) call.overlaps().Update("addend", "out");
  args.kept = kept.Optional<uint8_t>(args.tokens);
  args.class_limit = class_limit.Optional<int32_t>(1);
  args.scale = scale.Optional<float>(1);

  const Operand scratch = call.Output("scratch");
  args.scratch_bytes = scratch.Size();
  args.scratch = reinterpret_cast<char*>(scratch.Vector<uint8_t>(scratch.Size(), /*alignment=*/16));
  const loss::ProductScratch needed(args.tokens, args.depth, args.logits_width);
  Require(args.scratch_bytes >= needed.BytesFor(/*threads=*/1), "scratch", "hold one worker");
  return args;
}

}  // namespace jaxlp::ffi
