// The first release's custom calls for the loss, which exported functions still name.
#pragma once

#include "cc/ffi/decode_loss.h"

namespace jaxlp::ffi::released {

inline loss::Rows DecodeUnscaledRows(Operands& call, const xla::Dictionary& attributes) {
  loss::Rows rows = DecodeClasses(DecodeLogits(call.Input("logits")), call, attributes);
  rows.skip_label = -1;
  return rows;
}

// That release's size, or today's `row_scratch_bytes`.
inline loss::RowScratch DecodeScratch(Operands& call) {
  const Operand scratch = call.Output("scratch");
  const bool is_old = scratch.Size() * sizeof(float) == loss::kReleasedScratchBytes;
  return DecodeRowScratch(scratch, is_old ? loss::kReleasedScratchBytes : loss::kScratchBytes);
}

inline loss::SumsArgs DecodeStatistics(Operands& call, const xla::Dictionary& attributes) {
  const loss::Rows rows = DecodeUnscaledRows(call, attributes);
  loss::SumsArgs args = {{rows, /*around_top=*/Attribute<bool>(attributes, "find_argmax")}};
  args.max = call.Output("max").Vector<float>(rows.count);
  args.sums = DecodeLabelResults(call, rows.count);
  args.argmax = call.Output("argmax").Vector<int32_t>(rows.count);
  args.scratch = DecodeScratch(call);
  args.report_around_label = true;
  return args;
}

inline loss::TangentArgs DecodeTangent(Operands& call, const xla::Dictionary& attributes) {
  const loss::Rows rows = DecodeUnscaledRows(call, attributes);
  loss::TangentArgs args = {{{rows}}};
  args.given_max = call.Input("max").Vector<float>(rows.count);
  args.tangent = call.Input("tangent").Matrix(rows.dtype, rows.count, rows.width);
  args.tangents = DecodeLabelResults(call, rows.count);
  args.primal.scratch = DecodeScratch(call);
  return args;
}

inline loss::GradientArgs DecodeGradient(Operands& call, const xla::Dictionary& attributes) {
  const loss::Rows rows = DecodeUnscaledRows(call, attributes);
  loss::GradientArgs args = {{rows}, call.Input("max").Vector<float>(rows.count)};
  args.cotangents = DecodeLabelCotangents(call, rows.count);
  args.gradient = DecodeGradientOf(rows, call);
  AllowGradientOver("logits", args.softmax.rows.logits, call);
  return args;
}

}  // namespace jaxlp::ffi::released
