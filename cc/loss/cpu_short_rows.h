// The statistics of short rows, one row to a lane. Taken by itself, such a row would spend its time
// waiting for the two folds across lanes.
#pragma once

#include "cc/loss/cpu_spans.h"

namespace jaxlp::cpu {
namespace {

constexpr int kShortRow = 4 * kLanes;

JAXLP_INLINE bool HasShortRows(const loss::Rows& rows) {
  return rows.Classes() <= kShortRow && !(rows.smoothing && rows.class_weights);
}

// The kLanes rows from `first` on, or as many as there are.
template <typename T, typename Shape>
JAXLP_INLINE void WriteShortRows(const loss::StatisticsArgs& args, Shape shape, int64_t first) {
  const loss::Rows& rows = args.rows;
  const int count = Min<int64_t>(kLanes, rows.count - first), classes = rows.Classes();
  static constexpr T kZeros[kShortRow] = {};
  T columns[kShortRow][kLanes];
  Ints labels;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t row = first + Min(lane, count - 1);
    labels[lane] = rows.labels[row];
    const T* logits =
        labels[lane] == kSkipRow ? kZeros : static_cast<const T*>(rows.logits) + rows.Offset(row);
#pragma GCC unroll 4
    for (int j = 0; j < classes; ++j) columns[j][lane] = logits[j];
  }

  Vec z[kShortRow], max = M::Splat(-kInfinity);
  Ints argmax = Ints{} + kMaxInt32;
  for (int j = 0; j < classes; ++j) {
    z[j] = shape(Load(columns[j])).z;
    argmax = z[j] > max ? Ints{} + j : argmax;
    max = z[j] > max ? z[j] : max;
  }
  const Vec shift = Max(max, M::Splat(kLowest));
  Vec rest = {}, label_logit = {}, gap = {};
  for (int j = 0; j < classes; ++j) {
    rest += labels == j ? Vec{} : M::Exp(z[j] - shift);
    label_logit = labels == j ? z[j] : label_logit;
    if (rows.smoothing) gap += shift - z[j];
  }

  const auto write = [&](float* to, Vec values) {
    Store(to + first, labels == kSkipRow ? Vec{} : values, count);
  };
  write(args.max, shift);
  write(args.sums.rest, rest);
  write(args.sums.label_logit, label_logit);
  write(args.sums.gap, gap);
  for (int lane = 0; lane < count; ++lane) args.argmax[first + lane] = argmax[lane];
}

}  // namespace
}  // namespace jaxlp::cpu
