// From a custom call to a loss kernel's arguments, in the order of jaxlp/_loss/kernels.py.
#pragma once

#include "cc/ffi/operands.h"
#include "cc/loss/args.h"

namespace jaxlp::ffi {

// Everything but the logits themselves.
inline loss::Rows DecodeClasses(Operands& call, const xla::Dictionary& attributes, int32_t count,
                                int32_t width) {
  loss::Rows rows = {};
  rows.count = count;
  rows.width = width;
  rows.labels = call.Input("labels").Vector<int32_t>(rows.count);

  const auto classes = Attribute<int64_t>(attributes, "num_classes");
  Require(0 <= classes && classes <= rows.width, "num_classes",
          "be 0 for all, or at most the width");
  rows.classes = classes > 0 ? classes : rows.width;
  rows.scale = Attribute<float>(attributes, "scale");
  rows.softcap = Attribute<float>(attributes, "softcap");
  rows.smoothing = Attribute<bool>(attributes, "smoothing");

  const Operand weights = call.Input("class_weights");
  if (weights.Size() > 0) {
    const int32_t sets = weights.Leading(1);
    Require(rows.count % sets == 0, "class_weights", "divide the rows evenly");
    rows.class_weights = weights.Vector<float>(int64_t{sets} * rows.classes);
    rows.rows_per_weights = rows.count / sets;
  }
  rows.class_limit = call.Input("class_limit").Optional<int32_t>(1);
  return rows;
}

inline loss::Rows DecodeRows(Operands& call, const xla::Dictionary& attributes) {
  const Operand logits = call.Input("logits");
  loss::Rows rows = DecodeClasses(call, attributes, logits.Leading(1), logits.FromEnd(0));
  rows.dtype = logits.FloatType();
  rows.logits = logits.Matrix(rows.dtype, rows.count, rows.width);
  return rows;
}

inline loss::Sums<float> DecodeSumResults(Operands& call, int32_t count) {
  return {call.Output("rest").Vector<float>(count), call.Output("label_logit").Vector<float>(count),
          call.Output("gap").Vector<float>(count)};
}

inline void* DecodeRowScratch(Operands& call) {
  return call.Output("scratch").Vector<float>(loss::kScratchBytes / sizeof(float));
}

inline loss::StatisticsArgs DecodeStatisticsOf(const loss::Rows& rows, Operands& call,
                                               const xla::Dictionary& attributes) {
  return {rows, Attribute<bool>(attributes, "find_argmax"),
          call.Output("max").Vector<float>(rows.count), DecodeSumResults(call, rows.count),
          call.Output("argmax").Vector<int32_t>(rows.count)};
}

inline loss::StatisticsArgs DecodeStatistics(Operands& call, const xla::Dictionary& attributes) {
  auto args = DecodeStatisticsOf(DecodeRows(call, attributes), call, attributes);
  args.scratch = DecodeRowScratch(call);
  return args;
}

inline loss::TangentArgs DecodeTangent(Operands& call, const xla::Dictionary& attributes) {
  const loss::Rows rows = DecodeRows(call, attributes);
  return {rows, call.Input("max").Vector<float>(rows.count),
          call.Input("tangent").Matrix(rows.dtype, rows.count, rows.width),
          DecodeSumResults(call, rows.count), DecodeRowScratch(call)};
}

inline loss::GradientArgs DecodeCotangentsOf(const loss::Rows& rows, Operands& call) {
  const auto per_row = [&](const char* name) { return call.Input(name).Vector<float>(rows.count); };
  return {rows, per_row("max"), {per_row("rest"), per_row("label_logit"), per_row("gap")}};
}

inline loss::GradientArgs DecodeGradient(Operands& call, const xla::Dictionary& attributes) {
  auto args = DecodeCotangentsOf(DecodeRows(call, attributes), call);
  const Operand gradient = call.Output("gradient");
  args.dtype = args.rows.dtype == DType::kF32 ? gradient.FloatType() : args.rows.dtype;
  args.gradient = gradient.Matrix(args.dtype, args.rows.count, args.rows.width);
  return args;
}

}  // namespace jaxlp::ffi
