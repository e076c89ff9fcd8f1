// From a custom call to an embedding kernel's arguments, in the order of
// jaxlp/_rows/sums/kernels.py and jaxlp/_rows/bags/kernels.py.
#pragma once

#include "cc/ffi/decode_quantized.h"
#include "cc/rows/plan.h"
#include "cc/rows/slots/args.h"

namespace jaxlp::ffi {

// Ids and weights are empty where they are left out. A side without ids has no axis of rows.
inline rows::Side DecodeSide(const Matrices& source, const Operand& ids, int32_t slots,
                             int32_t width, int64_t padding_id) {
  const Operand& matrices = source.values;
  const bool indexed = ids.Size() > 0;
  const int32_t count = matrices.Leading(indexed ? 2 : 1), rows = matrices.Leading(1);
  Require(count > 0 ? slots % count == 0 : slots == 0, "ids", "divide evenly among the matrices");
  return {source.Type(),
          source.Floats(rows, width),
          ids.Optional<int32_t>(slots),
          padding_id,
          rows,
          indexed ? matrices.FromEnd(1) : 1,
          slots / Max(count, 1),
          width,
          source.quantized};
}

inline rows::Entry* DecodeEntries(Operands& call, int64_t count) {
  const int64_t words = count * sizeof(rows::Entry) / sizeof(int32_t);
  return reinterpret_cast<rows::Entry*>(call.Output("entries").Vector<int32_t>(words));
}

inline rows::SortSpace DecodeSortSpace(Operands& call, int32_t slots) {
  constexpr int64_t kCounters = rows::kMaxSortTiles * rows::kDigits;
  return {DecodeEntries(call, int64_t{2} * slots),
          call.Output("digit_counts").Vector<int32_t>(kCounters)};
}

inline rows::Scale* DecodeScales(const Operand& scales, int64_t count) {
  return reinterpret_cast<rows::Scale*>(scales.Vector<float>(2 * count));
}

inline rows::GatherArgs DecodeGather(Operands& call, const xla::Dictionary& attributes) {
  const Matrices table(call, "table");
  const Operand ids = call.Input("ids"), out = call.Output("out");
  const int32_t slots = ids.Leading(0), width = table.values.FromEnd(0);
  rows::Side from =
      DecodeSide(table, ids, slots, width, Attribute<int64_t>(attributes, "padding_id"));
  // A lookup's value, unlike its tangent, has the stored row for padding and NaNs for bad ids.
  const bool linear = Attribute<bool>(attributes, "linear");
  if (!linear && 0 <= from.padding_id && from.padding_id < from.rows_per_matrix)
    from.padding_id = int64_t{1} << 32;
  return {slots, from, linear ? 0 : kNan, out.FloatType(),
          out.Matrix(out.FloatType(), slots, width)};
}

inline rows::DotArgs DecodeDot(Operands& call, const xla::Dictionary& attributes) {
  const Matrices left(call, "left"), right(call.Input("right"));
  const Operand left_ids = call.Input("left_ids"), right_ids = call.Input("right_ids");
  const Operand out = call.Output("out");
  const int32_t slots = out.Leading(0), width = left.values.FromEnd(0);
  return {
      slots,
      DecodeSide(left, left_ids, slots, width, Attribute<int64_t>(attributes, "left_padding_id")),
      DecodeSide(right, right_ids, slots, width,
                 Attribute<int64_t>(attributes, "right_padding_id")),
      out.Vector<float>(slots)};
}

// `words` is how many a column takes.
inline rows::Partials DecodePartials(Operands& call, int32_t width, int words = 1) {
  const Operand partials = call.Output("partials");
  const int32_t slices = partials.Leading(1) / (2 * words);
  Require(0 < slices && slices <= rows::kMaxSlices, "partials", "hold 1 to 65536 slices");
  return {static_cast<float*>(partials.Matrix(DType::kF32, 2 * words * slices, width)), slices};
}

inline rows::Slots DecodeSlots(const Matrices& from, Operands& call,
                               const xla::Dictionary& attributes) {
  const Matrices to(call.Output("to"));
  const Operand from_ids = call.Input("from_ids"), to_ids = call.Input("to_ids");
  const Operand weights = call.Input("weights");
  const int32_t count = Max(Max(from_ids.Leading(0), to_ids.Leading(0)), weights.Leading(0));
  const int32_t width = from.values.FromEnd(0);
  rows::Slots slots = {};
  slots.count = count;
  slots.from =
      DecodeSide(from, from_ids, count, width, Attribute<int64_t>(attributes, "from_padding_id"));
  slots.to = DecodeSide(to, to_ids, count, width, Attribute<int64_t>(attributes, "to_padding_id"));
  slots.weights = weights.Optional<float>(count);
  slots.bad_value = Attribute<bool>(attributes, "linear") ? 0 : kNan;
  slots.ascending = Attribute<bool>(attributes, "ascending");
  slots.sort = DecodeSortSpace(call, count);
  slots.partials = DecodePartials(call, width);
  return slots;
}

inline rows::SumArgs DecodeSum(Operands& call, const xla::Dictionary& attributes) {
  const rows::Slots slots = DecodeSlots(Matrices(call, "from"), call, attributes);
  return {slots, call.Output("touched").Optional<uint8_t>(slots.to.rows)};
}

inline rows::AddArgs DecodeAdd(Operands& call, const xla::Dictionary& attributes) {
  const rows::Slots slots = DecodeSlots(Matrices(call.Input("from")), call, attributes);
  const rows::Side& to = slots.to;
  const Operand table = call.Input("table"), seeds = call.Input("seeds");
  table.Matrix(to.dtype, to.rows, to.width);  // Checks its type and shape.
  call.overlaps().Update("table", "to");
  if (slots.count == 0) return {slots, nullptr};
  return {slots, seeds.Optional<int32_t>(int64_t{2} * (slots.count / to.slots_per_matrix))};
}

inline rows::SpreadArgs DecodeSpread(Operands& call, const xla::Dictionary& attributes) {
  const rows::Slots slots = DecodeSlots(Matrices(call.Input("from")), call, attributes);
  Require(slots.from.dtype == DType::kF32 && !slots.ascending, "from", "be f32, and in no order");
  const int64_t size = int64_t{slots.from.rows} * slots.from.width;
  // Each list of slots reads its own matrix of `from`.
  return {slots, call.Input("picks").Vector<int32_t>(size), slots.from.slots_per_matrix};
}

inline rows::ShrinkArgs DecodeShrink(Operands& call, const xla::Dictionary& attributes) {
  const Matrices table(call, "table");
  const Operand ids = call.Input("ids");
  const int32_t slots = ids.Leading(0);
  const int64_t padding_id = Attribute<int64_t>(attributes, "padding_id");
  return {slots, DecodeSide(table, ids, slots, table.values.FromEnd(0), padding_id),
          Attribute<float>(attributes, "max_norm"), DecodeScales(call.Output("shrinks"), slots)};
}

inline rows::DistinctArgs DecodeDistinct(Operands& call, const xla::Dictionary&) {
  const Operand ids = call.Input("ids");
  const int32_t length = ids.FromEnd(0);
  return {ids.Leading(1),
          length,
          call.Input("table_shape").FromEnd(1),
          ids.Vector<int32_t>(ids.Size()),
          call.Output("distinct").Vector<int32_t>(ids.Size()),
          call.Output("places").Vector<int32_t>(ids.Size()),
          DecodeSortSpace(call, length)};
}

}  // namespace jaxlp::ffi
