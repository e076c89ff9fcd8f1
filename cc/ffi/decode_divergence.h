// From a custom call to a divergence kernel's arguments, in the order of
// jaxlp/_loss/pair/kernels.py.
#pragma once

#include "cc/ffi/decode_logits.h"
#include "cc/loss/divergence/args.h"

namespace jaxlp::ffi {

// Without the normalizers.
inline loss::Pair DecodeSides(Operands& call, const xla::Dictionary& attributes) {
  loss::Rows rows = DecodeLogits(call.Input("logits"));
  const loss::Rows other = DecodeLogits(call.Input("other"));
  Require(other.count == rows.count, "other", "have as many rows as the logits");
  rows = DecodeUnweighted(rows, call, attributes, Min(rows.width, other.width));

  loss::Rows teacher = rows;
  teacher.dtype = other.dtype;
  teacher.logits = other.logits;
  teacher.width = other.width;
  teacher.scale = Attribute<float>(attributes, "other_scale");
  teacher.softcap = Attribute<float>(attributes, "other_softcap");

  const auto beta = Attribute<float>(attributes, "beta");
  Require(0 <= beta && beta <= 0.5f, "beta", "be from 0 to 1/2");
  return {{rows}, {teacher}, beta};
}

inline loss::Pair DecodePair(Operands& call, const xla::Dictionary& attributes) {
  const loss::Pair sides = DecodeSides(call, attributes);
  const loss::Rows& rows = sides.student.rows;
  const auto per_row = [&](const char* name) { return call.Input(name).Vector<float>(rows.count); };
  return {{rows, per_row("max"), per_row("total")},
          {sides.teacher.rows, per_row("other_max"), per_row("other_total")},
          sides.beta};
}

// Without the scratch, which is the last result.
inline loss::DivergenceArgs DecodePairSums(const loss::Pair& pair, Operands& call) {
  const auto per_row = [&](const char* name) {
    return call.Output(name).Vector<float>(pair.student.rows.count);
  };
  return {pair, per_row("divergence"), per_row("pull"), per_row("other_pull"), per_row("excess")};
}

inline loss::DivergenceArgs DecodeDivergence(Operands& call, const xla::Dictionary& attributes) {
  loss::DivergenceArgs args = DecodePairSums(DecodePair(call, attributes), call);
  args.scratch = DecodeRowScratch(call);
  return args;
}

inline loss::DivergenceTangentArgs DecodeDivergenceTangent(Operands& call,
                                                           const xla::Dictionary& attributes) {
  const loss::Pair pair = DecodePair(call, attributes);
  const loss::Rows &rows = pair.student.rows, &other = pair.teacher.rows;
  return {pair,
          call.Input("pull").Vector<float>(rows.count),
          call.Input("other_pull").Vector<float>(rows.count),
          DecodeOptionalMatrix(call.Input("tangent"), rows.dtype, rows),
          DecodeOptionalMatrix(call.Input("other_tangent"), other.dtype, other),
          call.Output("slope").Vector<float>(rows.count),
          DecodeRowScratch(call)};
}

// What follows the pulls, without the scratch.
inline loss::DivergenceGradientArgs DecodePairGradient(const loss::Pair& pair, const float* pull,
                                                       const float* other_pull, Operands& call,
                                                       const xla::Dictionary& attributes) {
  const bool of_other = Attribute<bool>(attributes, "of_other");
  const loss::Rows& rows = of_other ? pair.teacher.rows : pair.student.rows;
  const float* cotangent = call.Input("cotangent").Vector<float>(rows.count);
  return {pair, pull, other_pull, cotangent, of_other, DecodeGradientOf(rows, call)};
}

inline loss::DivergenceGradientArgs DecodeDivergenceGradient(Operands& call,
                                                             const xla::Dictionary& attributes) {
  const loss::Pair pair = DecodePair(call, attributes);
  const float* pull = call.Input("pull").Vector<float>(pair.student.rows.count);
  const float* other_pull = call.Input("other_pull").Vector<float>(pair.student.rows.count);
  auto args = DecodePairGradient(pair, pull, other_pull, call, attributes);
  AllowGradientOver("logits", args.pair.student.rows.logits, call);
  AllowGradientOver("other", args.pair.teacher.rows.logits, call);
  DecodeRowScratch(call);
  return args;
}

template <bool kWithGradient>
loss::WholeDivergenceArgs DecodeWholeDivergence(Operands& call, const xla::Dictionary& attributes) {
  const loss::Pair sides = DecodeSides(call, attributes);
  const loss::Rows& rows = sides.student.rows;
  const auto result = [&](const char* name) { return call.Output(name).Vector<float>(rows.count); };
  loss::WholeDivergenceArgs args = {result("max"), result("total"), result("other_max"),
                                    result("other_total")};
  const loss::Pair pair = {{rows, args.max, args.total},
                           {sides.teacher.rows, args.other_max, args.other_total},
                           sides.beta};
  args.sums = DecodePairSums(pair, call);
  if (kWithGradient)
    args.gradient =
        DecodePairGradient(pair, args.sums.pull, args.sums.other_pull, call, attributes);
  args.sums.scratch = DecodeRowScratch(call);
  return args;
}

}  // namespace jaxlp::ffi
