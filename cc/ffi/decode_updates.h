// From a custom call to the arguments of a kernel that writes a table's rows, or measures
// their gradients.
#pragma once

#include "cc/ffi/decode_bags.h"
#include "cc/rows/step/args.h"

namespace jaxlp::ffi {

// A row is all the axes that the values have beyond those of the ids.
inline rows::SetArgs DecodeSet(Operands& call, const xla::Dictionary&) {
  const Operand values = call.Input("values");
  const Operand ids = call.Input("ids");
  const Operand table = call.Input("table");
  const Operand result = call.Output("table");
  Require(0 < ids.Rank() && ids.Rank() <= table.Rank(), "ids", "have the table's first axes");
  const size_t row_axes = table.Rank() - ids.Rank();
  const int32_t slots = ids.Leading(0);
  const int32_t matrices = table.Leading(row_axes + 1);
  Require(ids.Leading(1) == matrices, "ids", "have a list for each matrix");

  rows::Side to = {};
  to.dtype = table.FloatType();
  to.ids = ids.Vector<int32_t>(slots);
  to.padding_id = rows::kPadding;
  to.rows = table.Leading(row_axes);
  to.rows_per_matrix = table.FromEnd(row_axes);
  to.slots_per_matrix = ids.FromEnd(0);
  to.width = table.Trailing(row_axes);
  to.data = result.Floats(to.dtype, table.Size());
  call.overlaps().Update("table", "table");
  return {slots, to, values.Floats(to.dtype, int64_t{slots} * to.width)};
}

// Null if the optimizer has none.
inline rows::Moment DecodeMoment(Operands& call, const xla::Dictionary& attributes,
                                 const char* name, const Operand& moment, int64_t size) {
  const auto numbers = Attribute<xla::Span<const float>>(attributes, name);
  Require(numbers.size() == 2, name, "be a decay and a gain");
  const Operand result = call.Output(name);
  if (moment.Size() == 0 && result.Size() == 0) return {};
  float* const data = result.Vector<float>(size);
  moment.Vector<float>(size);  // Checks its type and size.
  call.overlaps().Update(name, name);
  return {data, numbers[0], numbers[1]};
}

inline rows::TrainedRows DecodeTrainedRows(Operands& call, const xla::Dictionary& attributes) {
  const Operand table = call.Input("table");
  rows::TrainedRows trained = {};
  trained.dtype = table.FloatType();
  trained.rows = table.Leading(1);
  trained.width = table.FromEnd(0);
  trained.table = call.Output("table").Matrix(trained.dtype, trained.rows, trained.width);
  call.overlaps().Update("table", "table");

  const Operand first = call.Input("first_moments");
  const Operand second = call.Input("second_moments");
  rows::Optimizer& optimizer = trained.optimizer;
  optimizer.row_wise = second.Rank() == 1 && second.Size() > 0;
  optimizer.first = DecodeMoment(call, attributes, "first_moments", first, table.Size());
  optimizer.second = DecodeMoment(call, attributes, "second_moments", second,
                                  optimizer.row_wise ? trained.rows : table.Size());
  optimizer.eps = Attribute<float>(attributes, "eps");

  // Functions that 0.3.0 exported have three factors, and the weight decay as an attribute.
  const Operand factors = call.Input("factors");
  trained.has_fixed_decay = factors.Size() == 3;
  if (trained.has_fixed_decay) trained.fixed_decay = Attribute<float>(attributes, "weight_decay");
  trained.factors = factors.Vector<float>(trained.has_fixed_decay ? 3 : 4);
  trained.seeds = call.Input("seeds").Optional<int32_t>(2);
  trained.first_row = call.Input("first_row").Optional<int32_t>(1);
  return trained;
}

// Each feature has one more operand, after those of all features. Returns the number of pages.
inline int32_t DecodeGradients(Operands& call, rows::RowGradients& args) {
  constexpr int kBags = rows::GradientPages::kBags;
  int64_t pages = 0;
  for (rows::Feature& feature : args.pool.features) {
    const Operand gradient = call.Input("gradient");
    if (args.gradients.empty()) args.pages.dtype = gradient.FloatType();
    const int32_t bags = feature.bags.Count();
    args.gradients.push_back(gradient.Matrix(args.pages.dtype, bags, args.held.width));
    feature.first_bag = pages * kBags;
    pages += CeilDiv(bags, kBags);
    Require(pages * kBags <= kMaxInt32, "bags", "be at most 2^31 - 1 together");
  }
  return pages;
}

inline int32_t DecodeCount(const xla::Dictionary& attributes, const char* name) {
  const int64_t count = Attribute<int64_t>(attributes, name);
  Require(0 <= count && count <= kMaxInt32, name, "be from 0 to 2^31 - 1");
  return count;
}

inline rows::RowGradients DecodeRowGradients(Operands& call, const xla::Dictionary& attributes,
                                             const rows::HeldRows& held) {
  rows::RowGradients args = {};
  args.held = held;
  const int32_t all_rows = DecodeCount(attributes, "all_rows");
  rows::PoolArgs& pool = args.pool;
  pool.table.side.rows = pool.table.side.rows_per_matrix = all_rows;
  pool.table.stripes = {0, all_rows};
  pool.table.side.padding_id = pool.table.elsewhere_id = rows::kPadding;
  DecodeFeatures(call, attributes, /*matrices=*/1, pool);
  for (size_t i = 1; i < pool.features.size(); ++i) {
    const rows::Feature &feature = pool.features[i], &before = pool.features[i - 1];
    Require(feature.SharesRowsWith(before) || feature.first_row >= before.first_row + before.rows,
            "features", "be in the order of their tables");
  }
  const int32_t pages = DecodeGradients(call, args);
  const int32_t bags = pages * rows::GradientPages::kBags;

  args.sort = DecodeSortSpace(call, pool.entry_count);
  pool.entries = args.sort.entries;
  pool.starts = call.Output("starts").Vector<int32_t>(bags);
  pool.scales = DecodeScales(call.Output("scales"), bags);
  pool.partials = DecodePartials(call, held.width);
  Require(static_cast<size_t>(pool.partials.max_slices) >= pool.features.size(), "partials",
          "hold a slice for each feature");
  args.pages.width = held.width;
  args.pages.pages = reinterpret_cast<InWords<const void*>*>(
      call.Output("pages").Vector<int32_t>(int64_t{2} * pages));
  return args;
}

inline rows::StepArgs DecodeStep(Operands& call, const xla::Dictionary& attributes) {
  rows::TrainedRows trained = DecodeTrainedRows(call, attributes);
  trained.stripes = DecodeStripes(attributes, DecodeCount(attributes, "all_rows"));
  return {DecodeRowGradients(call, attributes, trained), trained};
}

inline rows::SquaresArgs DecodeSquares(Operands& call, const xla::Dictionary& attributes) {
  const Operand squares = call.Output("squares");
  const int32_t rows = DecodeCount(attributes, "all_rows");
  const rows::HeldRows all = {rows, DecodeCount(attributes, "width"), {0, rows}, nullptr};
  const rows::RowGradients gradients = DecodeRowGradients(call, attributes, all);
  return {gradients, squares.Vector<float>(gradients.pool.entry_count)};
}

}  // namespace jaxlp::ffi
