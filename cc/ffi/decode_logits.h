// The operands and attributes that the loss's custom calls have in common.
#pragma once

#include "cc/ffi/operands.h"
#include "cc/loss/rows.h"

namespace jaxlp::ffi {

inline loss::PerRow DecodePerRow(const Operand& operand, int32_t count) {
  if (operand.Size() == 1) return {operand.Vector<float>(1), 0};
  return {operand.Optional<float>(count), 1};
}

// Rows with their logits and nothing else.
inline loss::Rows DecodeLogits(const Operand& logits) {
  loss::Rows rows = {};
  rows.dtype = logits.FloatType();
  rows.count = logits.Leading(1);
  rows.width = logits.FromEnd(0);
  rows.logits = logits.Matrix(rows.dtype, rows.count, rows.width);
  return rows;
}

// How many of `width` columns are classes, and their scale and cap.
inline loss::Rows DecodeShaping(loss::Rows rows, const xla::Dictionary& attributes, int32_t width) {
  const auto classes = Attribute<int64_t>(attributes, "num_classes");
  Require(0 <= classes && classes <= width, "num_classes", "be 0 for all, or at most the width");
  rows.classes = classes > 0 ? classes : width;
  rows.scale = Attribute<float>(attributes, "scale");
  rows.softcap = Attribute<float>(attributes, "softcap");
  return rows;
}

// `rows` has its count and width.
inline loss::Rows DecodeClasses(loss::Rows rows, Operands& call,
                                const xla::Dictionary& attributes) {
  rows.labels = call.Input("labels").Vector<int32_t>(rows.count);
  rows = DecodeShaping(rows, attributes, rows.width);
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

inline loss::Rows DecodeScaleAndSkip(loss::Rows rows, Operands& call,
                                     const xla::Dictionary& attributes) {
  rows.row_scale = DecodePerRow(call.Input("row_scale"), rows.count);
  rows.skip_label = Attribute<int64_t>(attributes, "skip_label");
  return rows;
}

// For a kernel that takes no smoothing and no class weights. `rows` has its count and width.
inline loss::Rows DecodeUnweighted(loss::Rows rows, Operands& call,
                                   const xla::Dictionary& attributes, int32_t width) {
  rows.labels = call.Input("labels").Vector<int32_t>(rows.count);
  rows.class_limit = call.Input("class_limit").Optional<int32_t>(1);
  return DecodeScaleAndSkip(DecodeShaping(rows, attributes, width), call, attributes);
}

// An operand with the shape of the logits, or null if it is empty.
inline const void* DecodeOptionalMatrix(const Operand& operand, DType dtype,
                                        const loss::Rows& rows) {
  return operand.Size() == 0 ? nullptr : operand.Matrix(dtype, rows.count, rows.width);
}

inline loss::Gradient DecodeGradientOf(const loss::Rows& rows, Operands& call) {
  const Operand gradient = call.Output("gradient");
  const DType dtype = rows.dtype == DType::kF32 ? gradient.FloatType() : rows.dtype;
  return {dtype, gradient.Matrix(dtype, rows.count, rows.width)};
}

// XLA may write a gradient over an operand of its shape. Only the CUDA kernels are ready for that.
inline void AllowGradientOver(const char* operand, const void*& data, Operands& call) {
  if (call.FusesSlices()) call.overlaps().Overwrite(operand, data, "gradient");
}

inline loss::RowScratch DecodeRowScratch(const Operand& scratch, int64_t bytes) {
  return {scratch.Vector<float>(bytes / sizeof(float)), bytes};
}

inline loss::RowScratch DecodeRowScratch(Operands& call) {
  return DecodeRowScratch(call.Output("scratch"), loss::kScratchBytes);
}

}  // namespace jaxlp::ffi
