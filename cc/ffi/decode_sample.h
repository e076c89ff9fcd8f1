// From a custom call to the sampling kernels' arguments.
#pragma once

#include "cc/ffi/decode_logits.h"
#include "cc/loss/sample/args.h"

namespace jaxlp::ffi {

inline loss::Weighing DecodeWeighing(Operands& call, const xla::Dictionary& attributes) {
  loss::Weighing weighing = {DecodeLogits(call.Input("logits"))};
  loss::Rows& rows = weighing.rows;
  rows = DecodeUnweighted(rows, call, attributes, rows.width);
  weighing.max = call.Input("max").Vector<float>(rows.count);
  weighing.rest = call.Input("rest").Vector<float>(rows.count);
  weighing.pivots = call.Input("pivots").Vector<int32_t>(rows.count);
  weighing.depth = DecodePerRow(call.Input("depth"), rows.count);
  return weighing;
}

inline loss::SampleArgs DecodeSample(Operands& call, const xla::Dictionary& attributes) {
  loss::SampleArgs args = {DecodeWeighing(call, attributes)};
  const int32_t count = args.weighing.rows.count;
  args.most = call.Input("most").Optional<int32_t>(count);
  args.top_p = DecodePerRow(call.Input("top_p"), count);
  args.points = call.Input("points").Vector<float>(int64_t{count} * 2);
  args.ids = call.Output("ids").Vector<int32_t>(count);
  args.logits = call.Output("drawn_logits").Vector<float>(count);
  args.others = call.Output("others").Optional<int32_t>(count);
  args.weights = call.Output("weights").Vector<float>(args.others ? count : 0);
  const bool has_filter = args.weighing.depth.values || args.most || args.top_p.values;
  Require(args.others || !has_filter || count == 0, "others", "be wanted with a filter");
  return args;
}

inline loss::TallyArgs DecodeTally(Operands& call, const xla::Dictionary& attributes) {
  loss::TallyArgs args = {DecodeWeighing(call, attributes)};
  const int64_t count = args.weighing.rows.count;
  args.prefixes = call.Input("prefixes").Vector<int32_t>(count);
  const auto known_digits = Attribute<int64_t>(attributes, "known_digits");
  Require(0 <= known_digits && known_digits <= 3, "known_digits", "be from 0 to 3");
  args.known_digits = known_digits;
  args.counts = call.Output("counts").Vector<int32_t>(count * loss::kDigits);
  args.weights = call.Output("weights").Vector<float>(count * loss::kDigits);
  return args;
}

}  // namespace jaxlp::ffi
