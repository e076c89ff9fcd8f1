// The sums of short rows, one row to a lane. Taken by itself, such a row would spend its time
// waiting for the folds across lanes.
#pragma once

#include "cc/loss/cpu_blocks.h"
#include "cc/loss/sums.h"

namespace jaxlp::cpu {
namespace {

// The kLanes rows from `first` on, or as many as there are.
class ShortRows {
 public:
  static constexpr int kMaxClasses = 4 * kLanes;
  static constexpr loss::SumSet kSet = loss::kTopSums | loss::kSmoothingSums;

  static bool Suit(const loss::Softmax& softmax) {
    const Rows& rows = softmax.rows;
    return rows.Classes() <= kMaxClasses && (softmax.Wanted() & ~kSet) == 0 &&
           !(rows.smoothing && rows.class_weights);
  }

  // Reads the logits and finds their maxima.
  ShortRows(const loss::Softmax& softmax, int64_t first)
      : rows_(softmax.rows),
        set_(softmax.Wanted()),
        around_top_(softmax.around_top),
        first_(first),
        count_(Min<int64_t>(kLanes, rows_.count - first)),
        classes_(rows_.Classes()),
        labels_(Ints(Read(reinterpret_cast<const float*>(rows_.labels)))),
        s_(Read(rows_.row_scale, 1)) {
    const bool can_skip = rows_.skip_label == static_cast<int32_t>(rows_.skip_label);
    skipped_ = can_skip ? labels_ == static_cast<int32_t>(rows_.skip_label) : Ints{};
    Transpose(rows_.logits, u_);
    if (rows_.IsShaped()) {
      const loss::Shaper<M> shape(rows_);
      for (int j = 0; j < classes_; ++j) {
        const loss::Logit<Vec> logit = shape(u_[j]);
        u_[j] = logit.u;
        slopes_[j] = logit.slope;
      }
    }
    Vec top = M::Splat(-kInfinity), label_logit = top;
    Ints argmax = Ints{} + kMaxInt32;
    for (int j = 0; j < classes_; ++j) {
      argmax = u_[j] > top ? Ints{} + j : argmax;
      top = Max(top, u_[j]);
      label_logit = labels_ == j ? u_[j] : label_logit;
    }
    top_ = top;
    argmax_ = argmax;
    label_logit_ = label_logit;
  }

  // Writes all but `picked`. Returns `rest` with the label as the pivot.
  Vec WriteSums(const loss::SumsArgs& args) const {
    const bool around_top = around_top_ && !args.report_around_label;
    const Ints pivot = around_top ? argmax_ : labels_;
    loss::Sums<M, kSet> sums;
    for (int j = 0; j < classes_; ++j) sums.Add(set_, ElementAt(j, pivot));

    Write(args.max, Shift());
    if (args.argmax) Write(reinterpret_cast<float*>(args.argmax), Vec(argmax_));
    Write(args.sums, sums);
    const Vec pivot_logit = around_top ? top_ : label_logit_;
    Write(args.sums.pivot_logit, (0 <= pivot) & (pivot < classes_) ? pivot_logit : Vec{});
    const Vec rest = sums[loss::kRest];
    return around_top ? loss::RestAroundLabel<M>(rest, top_, label_logit_, s_) : rest;
  }

  void WriteTangents(const loss::TangentArgs& args) {
    if (args.given_max) top_ = Max(top_, Read(args.given_max));
    Vec dx[kMaxClasses], at_pivot = {};
    Transpose(args.tangent, dx);
    const Ints pivot = around_top_ ? argmax_ : labels_;
    loss::Sums<M, kSet> tangents;
    for (int j = 0; j < classes_; ++j) {
      const Vec du =
          loss::Logit<Vec>{u_[j]}.UnlessMasked(rows_.IsShaped() ? slopes_[j] * dx[j] : dx[j]);
      tangents.AddTangent(set_, ElementAt(j, pivot), du);
      at_pivot = pivot == j ? du : at_pivot;
    }
    Write(args.tangents, tangents);
    Write(args.tangents.pivot_logit, at_pivot);
  }

  // `rest` is from `WriteSums`.
  loss::Cotangents<M> CotangentsOf(const loss::Factors<loss::PerRow>& factors, Vec rest) const {
    const loss::Factors<Vec> lanes = {Read(factors.nll), Read(factors.lse),
                                      Read(factors.lse_squared), Read(factors.logit)};
    return loss::CotangentsOf<M, loss::kAllSums>(lanes, Shift(), s_, rest, label_logit_);
  }

 private:
  JAXLP_INLINE Vec Shift() const { return Max(top_, M::Splat(kLowest)); }

  JAXLP_INLINE loss::Element<M> ElementAt(int column, Ints pivot) const {
    auto x = loss::Element<M>::Of(u_[column], Shift(), s_);
    x.e = pivot == column ? Vec{} : x.e;
    return x;
  }

  void Transpose(const void* array, Vec* to) const {
    WithType(rows_.dtype, [&](auto type) {
      using T = decltype(type);
      static constexpr T kZeros[kMaxClasses] = {};
      const int classes = classes_;
      T columns[kMaxClasses][kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const bool is_read = lane < count_ && !skipped_[lane];
        const T* row =
            is_read ? static_cast<const T*>(array) + rows_.Offset(first_ + lane) : kZeros;
#pragma GCC unroll 4
        for (int j = 0; j < classes; ++j) columns[j][lane] = row[j];
      }
      for (int j = 0; j < classes; ++j) to[j] = Load(columns[j]);
    });
  }

  // These two move bits, so they serve integers too.
  Vec Read(const float* array) const {
    Vec values = {};
    count_ == kLanes ? memcpy(&values, array + first_, sizeof(values))
                     : memcpy(&values, array + first_, count_ * sizeof(float));
    return values;
  }
  void Write(float* array, Vec values) const {
    if (!array) return;
    values = skipped_ ? Vec{} : values;
    count_ == kLanes ? memcpy(array + first_, &values, sizeof(values))
                     : memcpy(array + first_, &values, count_ * sizeof(float));
  }

  Vec Read(loss::PerRow per_row, float absent = 0) const {
    return per_row.values && per_row.stride ? Read(per_row.values)
                                            : M::Splat(per_row.At(0, absent));
  }

  JAXLP_INLINE void Write(const loss::SumArrays<float>& arrays,
                          const loss::Sums<M, kSet>& sums) const {
    loss::Reducers<M>::ForEach(loss::kAllSums, [&](auto reducer) JAXLP_INLINE_LAMBDA {
      Write(arrays.of[reducer.kSum], sums[reducer.kSum]);
    });
    Write(arrays.pivot_target, Vec{});
  }

  const Rows& rows_;
  const loss::SumSet set_;
  const bool around_top_;
  const int64_t first_;
  const int count_, classes_;
  const Ints labels_;
  const Vec s_;
  Ints skipped_, argmax_;
  Vec top_, label_logit_;
  Vec u_[kMaxClasses], slopes_[kMaxClasses];
};

}  // namespace
}  // namespace jaxlp::cpu
