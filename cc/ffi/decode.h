// From a custom call to a kernel's arguments. jaxlp/_primitives/ builds the calls, in this order.
#pragma once

#include "cc/cross_entropy/args.h"
#include "cc/embedding/args.h"
#include "cc/ffi/operands.h"

namespace jaxlp::ffi {

inline cross_entropy::Rows DecodeRows(Operands& call, const xla::Dictionary& attributes) {
  const Operand logits = call.Input("logits");
  cross_entropy::Rows rows = {};
  rows.dtype = logits.FloatType();
  rows.count = logits.Leading(1);
  rows.width = logits.FromEnd(0);
  rows.logits = logits.Matrix(rows.dtype, rows.count, rows.width);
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
  return rows;
}

inline cross_entropy::Sums<float> DecodeSumResults(Operands& call, int32_t count) {
  return {call.Output("rest").Vector<float>(count), call.Output("label_logit").Vector<float>(count),
          call.Output("gap").Vector<float>(count)};
}

inline void* DecodeRowScratch(Operands& call) {
  return call.Output("scratch").Vector<float>(cross_entropy::kScratchBytes / sizeof(float));
}

inline cross_entropy::StatisticsArgs DecodeStatistics(Operands& call,
                                                      const xla::Dictionary& attributes) {
  const cross_entropy::Rows rows = DecodeRows(call, attributes);
  return {rows,
          Attribute<bool>(attributes, "find_argmax"),
          call.Output("max").Vector<float>(rows.count),
          DecodeSumResults(call, rows.count),
          call.Output("argmax").Vector<int32_t>(rows.count),
          DecodeRowScratch(call)};
}

inline cross_entropy::TangentArgs DecodeTangent(Operands& call, const xla::Dictionary& attributes) {
  const cross_entropy::Rows rows = DecodeRows(call, attributes);
  return {rows, call.Input("max").Vector<float>(rows.count),
          call.Input("tangent").Matrix(rows.dtype, rows.count, rows.width),
          DecodeSumResults(call, rows.count), DecodeRowScratch(call)};
}

inline cross_entropy::GradientArgs DecodeGradient(Operands& call,
                                                  const xla::Dictionary& attributes) {
  const cross_entropy::Rows rows = DecodeRows(call, attributes);
  const auto per_row = [&](const char* name) { return call.Input(name).Vector<float>(rows.count); };
  return {rows,
          per_row("max"),
          {per_row("rest"), per_row("label_logit"), per_row("gap")},
          call.Output("gradient").Matrix(rows.dtype, rows.count, rows.width)};
}

inline embedding::Lookup DecodeLookup(const Operand& table, const Operand& ids,
                                      const xla::Dictionary& attributes) {
  const int32_t count = ids.Leading(0), tables = table.Leading(2);
  Require(tables > 0 ? count % tables == 0 : count == 0, "ids", "divide evenly among the tables");
  return {ids.Vector<int32_t>(count),
          count,
          count / Max(tables, 1),
          table.Leading(1),
          table.FromEnd(1),
          table.FromEnd(0),
          Attribute<int64_t>(attributes, "padding_id")};
}

inline embedding::GatherArgs DecodeGather(Operands& call, const xla::Dictionary& attributes) {
  const Operand table = call.Input("table"), ids = call.Input("ids"), out = call.Output("out");
  const embedding::Lookup lookup = DecodeLookup(table, ids, attributes);
  return {lookup,
          Attribute<bool>(attributes, "linear"),
          table.FloatType(),
          out.FloatType(),
          table.Matrix(table.FloatType(), lookup.rows, lookup.width),
          out.Matrix(out.FloatType(), lookup.count, lookup.width)};
}

inline embedding::ScatterArgs DecodeScatter(Operands& call, const xla::Dictionary& attributes) {
  using namespace embedding;
  const Operand updates = call.Input("updates"), ids = call.Input("ids"),
                table = call.Output("table");
  ScatterArgs args = {};
  const Lookup& lookup = args.lookup = DecodeLookup(table, ids, attributes);
  args.updates_dtype = updates.FloatType();
  args.table_dtype = table.FloatType();
  args.updates = updates.Matrix(args.updates_dtype, lookup.count, lookup.width);
  args.table = table.Matrix(args.table_dtype, lookup.rows, lookup.width);

  args.entries = reinterpret_cast<Entry*>(
      call.Output("entries").Vector<int32_t>(int64_t{4} * lookup.count, alignof(Entry)));
  args.digit_counts = call.Output("digit_counts").Vector<int32_t>(kMaxSortTiles * kDigits);
  args.touched = call.Output("touched").Vector<uint8_t>(lookup.rows);
  const Operand partials = call.Output("partials");
  args.max_slices = partials.Leading(1) / 2;
  Require(args.max_slices > 0, "partials", "hold a slice");
  args.partials =
      static_cast<float*>(partials.Matrix(DType::kF32, 2 * args.max_slices, lookup.width));
  return args;
}

}  // namespace jaxlp::ffi
