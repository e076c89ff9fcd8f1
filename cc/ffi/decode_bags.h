// From a custom call to the arguments of a kernel of bags, in the order of
// jaxlp/_rows/bags/kernels.py.
#pragma once

#include "cc/ffi/decode_rows.h"
#include "cc/rows/bags/args.h"

namespace jaxlp::ffi {

// `slots` is any array with a value for each. Without offsets, each list is one bag.
inline rows::Bags DecodeBags(const Operand& slots, const Operand& offsets) {
  const int32_t lists = slots.Leading(1), length = slots.FromEnd(0);
  slots.Leading(0);  // Checks their number.
  if (offsets.Size() == 0) return {nullptr, lists, length, 1};
  Require(offsets.Leading(1) == lists, "offsets", "have a list for each list of ids");
  return {offsets.Vector<int32_t>(offsets.Leading(0)), lists, length, offsets.FromEnd(0) - 1};
}

// `rows` is negative for all the rows of a matrix.
inline rows::Feature DecodeFeature(Operands& call, const rows::Side& table, int32_t matrices,
                                   int64_t mode, int64_t first_row, int64_t rows) {
  const Operand ids = call.Input("ids");
  rows::Feature feature = {};
  feature.bags = DecodeBags(ids, call.Input("offsets"));
  feature.ids = ids.Vector<int32_t>(feature.bags.Slots());
  feature.weights = call.Input("weights").Optional<float>(feature.bags.Slots());
  Require(0 <= mode && mode <= static_cast<int>(rows::Mode::kSqrtN), "modes", "be 0, 1 or 2");
  feature.mode = static_cast<rows::Mode>(mode);
  if (rows < 0) rows = table.rows_per_matrix;
  Require(0 <= first_row && first_row <= table.rows_per_matrix - rows, "a feature's rows",
          "lie in the table");
  feature.first_row = first_row;
  feature.rows = rows;
  const int32_t lists = feature.bags.lists;
  Require(matrices > 0 ? lists % matrices == 0 : lists == 0, "ids",
          "divide evenly among the matrices");
  feature.lists_per_matrix = lists / Max(matrices, 1);
  return feature;
}

// Each feature has three operands, and a value in each of three attributes.
inline void DecodeFeatures(Operands& call, const xla::Dictionary& attributes, int32_t matrices,
                           rows::PoolArgs& args) {
  using Integers = xla::Span<const int64_t>;
  const auto modes = Attribute<Integers>(attributes, "modes");
  const auto first_rows = Attribute<Integers>(attributes, "first_rows");
  const auto rows = Attribute<Integers>(attributes, "rows");
  Require(first_rows.size() == modes.size() && rows.size() == modes.size(), "the attributes",
          "have a value for each feature");
  int64_t bags = 0, entries = 0;
  for (size_t i = 0; i < modes.size(); ++i) {
    rows::Feature feature =
        DecodeFeature(call, args.table.side, matrices, modes[i], first_rows[i], rows[i]);
    feature.first_bag = bags;
    feature.first_entry = entries;
    bags += feature.bags.Count();
    entries += feature.Entries();
    Require(entries <= kMaxInt32, "ids and ragged bags", "be at most 2^31 - 1 together");
    args.features.push_back(feature);
  }
  args.to.rows = args.to.rows_per_matrix = bags;
  args.entry_count = entries;
}

inline rows::Stripes DecodeStripes(const xla::Dictionary& attributes, int32_t rows) {
  const int64_t bits = Attribute<int64_t>(attributes, "stripe_bits");
  Require(0 <= bits && bits < 31 && rows % (1 << bits) == 0, "the stripes", "divide the rows");
  return {static_cast<int32_t>(bits), rows >> bits};
}

inline rows::Table DecodeTable(const Matrices& table, const xla::Dictionary& attributes) {
  rows::Side side = {};
  side.dtype = table.Type();
  side.rows = table.values.Leading(1);
  side.rows_per_matrix = table.values.FromEnd(1);
  side.width = table.values.FromEnd(0);
  side.data = table.Floats(side.rows, side.width);
  side.quantized = table.quantized;
  side.padding_id = Attribute<int64_t>(attributes, "padding_id");
  const rows::Stripes stripes = DecodeStripes(attributes, side.rows_per_matrix);
  Require(stripes.bits == 0 || !side.quantized.Exists(), "a quantized table", "have no stripes");
  return {side, Attribute<int64_t>(attributes, "elsewhere_id"),
          Attribute<bool>(attributes, "linear") ? 0 : kNan, stripes};
}

// All but the scratch.
inline rows::PoolArgs DecodeBagsOfTable(Operands& call, const xla::Dictionary& attributes) {
  const Matrices table(call, "table");
  const Operand shrinks = call.Input("shrinks");
  rows::PoolArgs args = {};
  args.table = DecodeTable(table, attributes);
  DecodeFeatures(call, attributes, table.values.Leading(2), args);
  if (shrinks.Size() > 0) {
    Require(args.features.size() == 1, "shrinks", "come with one feature");
    args.shrinks = DecodeScales(shrinks, args.features[0].bags.Slots());
  }

  const Operand out = call.Output("pooled");
  rows::Side& to = args.to;
  to.dtype = out.FloatType();
  to.width = args.table.side.width;
  to.data = out.Matrix(to.dtype, to.rows, to.width);
  return args;
}

// `words` is how many a column takes in a partial sum.
inline rows::PoolArgs DecodePoolOrMax(Operands& call, const xla::Dictionary& attributes,
                                      int words) {
  rows::PoolArgs args = DecodeBagsOfTable(call, attributes);
  args.entries = DecodeEntries(call, args.entry_count);
  args.starts = call.Output("starts").Vector<int32_t>(args.to.rows);
  args.scales = DecodeScales(call.Output("scales"), args.to.rows);
  args.partials = DecodePartials(call, args.to.width, words);
  return args;
}

inline rows::MaxArgs DecodePicks(Operands& call, const rows::PoolArgs& pool) {
  Require(pool.features.size() == 1 && !pool.features[0].weights, "a maximum",
          "have one feature, without weights");
  const int64_t size = int64_t{pool.to.rows} * pool.to.width;
  return {pool, call.Output("picks").Vector<int32_t>(size)};
}

inline rows::PoolArgs DecodePool(Operands& call, const xla::Dictionary& attributes) {
  return DecodePoolOrMax(call, attributes, /*words=*/1);
}

inline rows::MaxArgs DecodeMax(Operands& call, const xla::Dictionary& attributes) {
  return DecodePicks(call, DecodePoolOrMax(call, attributes, /*words=*/2));
}

// The CPU lists no entries and keeps one partial sum for a slice, so its own forms take less room.
inline rows::PoolArgs DecodePoolOnCpu(Operands& call, const xla::Dictionary& attributes) {
  rows::PoolArgs args = DecodeBagsOfTable(call, attributes);
  args.starts = call.Output("starts").Vector<int32_t>(args.to.rows);
  const Operand partials = call.Output("partials");
  const int32_t slices = partials.Leading(1);
  Require(slices > 0, "partials", "hold a slice");
  args.partials = {static_cast<float*>(partials.Matrix(DType::kF32, slices, args.to.width)),
                   slices};
  return args;
}

inline rows::MaxArgs DecodeMaxOnCpu(Operands& call, const xla::Dictionary& attributes) {
  rows::PoolArgs pool = DecodeBagsOfTable(call, attributes);
  pool.starts = call.Output("starts").Vector<int32_t>(pool.to.rows);
  return DecodePicks(call, pool);
}

inline rows::LocateArgs DecodeLocate(Operands& call, const xla::Dictionary&) {
  const Operand offsets = call.Input("offsets"), out = call.Output("bags");
  const rows::Bags bags = DecodeBags(out, offsets);
  Require(bags.offsets || bags.lists == 0, "offsets", "not be empty");
  return {bags, out.Vector<int32_t>(bags.Slots())};
}

}  // namespace jaxlp::ffi
