// Adds a block of a row to the softmax sums: one pass for its maximum, then one for the reducers.
#pragma once

#include "cc/loss/cpu_blocks.h"
#include "cc/loss/partial.h"

namespace jaxlp::cpu {
namespace {

using loss::SumSet;

// What a block is made from. All but the logits may be null.
struct Sources {
  Stream logits, tangent, targets, targets_tangent;
};

// What the reducers read. Whole vectors of all but the weights can be read.
struct Block {
  int length;
  const float* u;
  const float* du;  // It may be anything where u is -inf.
  const float *weights, *mass, *d_mass;
};

enum class Also { kNothing, kTangents, kKeepExponentials };

// Adds to the sums in kSet. With kKeepExponentials, `kept` gets whole vectors of e.
template <SumSet kSet, Also kAlso, typename Partial>
JAXLP_INLINE void AddVectors(const Block block, const Sources sources, float s,
                             Partial& partial, float* kept = nullptr) {
  constexpr bool kTangent = kAlso == Also::kTangents;
  constexpr bool kReadsWeights = (kSet & ~loss::kTopSums & ~loss::kTargetSums) != 0;
  struct Lanes {
    loss::Sums<M, kSet> sums, tangents;
  };
  constexpr bool kReadsMass = (kSet & loss::kTargetSums) != 0;
  const Vec shift = M::Splat(partial.Shift()), scale = M::Splat(s);

  const auto add = [&](Lanes& lanes, int64_t i, auto count) JAXLP_INLINE_LAMBDA {
    sources.logits.PrefetchAfter(i);
    if (kTangent && sources.tangent.data) sources.tangent.PrefetchAfter(i);
    if (kReadsMass && sources.targets.data) sources.targets.PrefetchAfter(i);
    const loss::Logit<Vec> logit = {Load(block.u + i)};
    const auto x = loss::Element<M>::Of(logit.u, shift, scale, WeightsAt(block.weights, i, count),
                                        kReadsMass ? Load(block.mass + i) : Vec{});
    lanes.sums.Add(kSet, x);
    if constexpr (kAlso == Also::kKeepExponentials) Store(kept + i, x.e);
    if constexpr (kTangent) {
      lanes.tangents.AddTangent(kSet, x, logit.UnlessMasked(Load(block.du + i)),
                                kReadsMass ? Load(block.d_mass + i) : Vec{});
    }
  };
  const auto merge = [&](Lanes& lanes, const Lanes& other) JAXLP_INLINE_LAMBDA {
    lanes.sums.Merge(kSet, other.sums);
    if constexpr (kTangent) lanes.tangents.Merge(kSet, other.tangents);
  };

  Lanes total;
  const int64_t length = kReadsWeights ? block.length : RoundUp(block.length, kLanes);
  for (int64_t i = 0; i < length;) {
    // Two chains, so that an addition does not wait for the one before it.
    Lanes even, odd;
    const int64_t end = Min<int64_t>(i + 2 * kLanes * kLongestChain, length);
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      add(even, i, Whole{});
      add(odd, i + kLanes, Whole{});
    }
    for (; i < end; i += kLanes) {
      if constexpr (kReadsWeights) {
        add(even, i, static_cast<int>(Min<int64_t>(end - i, kLanes)));
      } else {
        add(even, i, Whole{});
      }
    }
    merge(even, odd);
    merge(total, even);
  }
  const auto fold = [&](auto& into, const loss::Sums<M, kSet>& lanes) JAXLP_INLINE_LAMBDA {
    into.Update(kSet, [&](auto reducer, float sum) JAXLP_INLINE_LAMBDA {
      return sum + SumOfLanes(lanes[reducer.kSum]);
    });
  };
  fold(partial.sums, total.sums);
  if constexpr (kTangent) fold(partial.tangents, total.tangents);
}

// The first index of a value that is there.
JAXLP_INLINE int IndexOf(float value, const Floats& values) {
  int index = 0;
  while (M::AllBelowOne(Load(values.at + index) == value ? M::Splat(1) : Vec{})) index += kLanes;
  while (values.at[index] != value) ++index;
  return index;
}

template <bool kTangent>
class SumsOfBlock {
 public:
  using Partial = loss::Partial<Scalar, loss::kAllSums, kTangent>;

  // If `kept` is not null, it gets whole vectors of e * du / dx, measured from the new maximum.
  // Only the label's is left out. That needs a set without targets, and no tangent.
  SumsOfBlock(const loss::Softmax& softmax, Span span, const Sources& sources, float* kept)
      : rows_(softmax.rows),
        set_(softmax.Wanted()),
        span_(span),
        sources_(sources),
        s_(rows_.RowScale(span.row)),
        kept_(kept) {}

  void AddTo(Partial& partial) {
    const float top = Convert();
    const Block block = {Length(), u_.at,     du_.at, span_.Weights(rows_),
                                mass_.at, d_mass_.at};

    const int32_t label = rows_.labels[span_.row];
    const bool around_top = partial.IsAroundTop(set_),
               has_new_top = around_top && top > partial.max;
    int pivot = !around_top && span_.Holds(label) ? label - span_.begin : -1;
    if (has_new_top) {
      pivot = IndexOf(top, u_);
      partial.ReleaseTop(set_, s_);
      partial.argmax = span_.begin + pivot;
      partial.top = HeldAt(pivot);
    }
    RaiseMax(partial, top);

    if (rows_.smoothing)
      AddVectors<loss::kSmoothingSums, kAlso>(block, sources_, s_, partial);
    if (pivot >= 0) LeaveOut(pivot);
    AddExponentials(block, partial);
    if (kept_ && has_new_top) kept_[pivot] = 1;
    if (kept_ && rows_.IsShaped()) {
      for (int i = 0; i < Length(); i += kLanes)
        Store(kept_ + i, Load(kept_ + i) * Load(slopes_.at + i));
    }
  }

 private:
  static constexpr Also kAlso = kTangent ? Also::kTangents : Also::kNothing;

  int Length() const { return span_.length; }
  bool HasMass() const { return (set_ & ~loss::kTopSums & ~loss::kSmoothingSums) != 0; }

  // Returns the largest u.
  JAXLP_INLINE float Convert() {
    const float top =
        Shape(rows_, sources_.logits, Length(), u_, kTangent || kept_ ? &slopes_ : nullptr);
    if (kTangent) {
      Widen(sources_.tangent, Length(), du_);
      if (rows_.IsShaped()) MultiplyBy(slopes_.at, RoundUp(Length(), kLanes), du_);
    }
    if (HasMass()) {
      const float* weights = span_.Weights(rows_);
      Widen(sources_.targets, Length(), mass_);
      if (weights) MultiplyBy(weights, Length(), mass_);
      if (kTangent) Widen(sources_.targets_tangent, Length(), d_mass_);
      if (kTangent && weights) MultiplyBy(weights, Length(), d_mass_);
    }
    return top;
  }

  JAXLP_INLINE void RaiseMax(Partial& partial, float top) const {
    if (partial.max == -kInfinity) {
      partial.max = top;  // Sums of nothing but -inf do not depend on the maximum.
    } else if (top > partial.max) {
      partial.RaiseMax(set_, s_, top);
    }
  }

  JAXLP_INLINE loss::Held HeldAt(int index) const {
    return {HasMass() ? mass_.at[index] : 0, kTangent ? du_.at[index] : 0,
            kTangent && HasMass() ? d_mass_.at[index] : 0};
  }

  // A masked class without mass adds nothing.
  JAXLP_INLINE void LeaveOut(int index) {
    u_.Set(index, -kInfinity);
    if (HasMass()) mass_.Set(index, 0);
  }

  // The usual sets have loops of their own. The last loop has every other reducer.
  JAXLP_INLINE void AddExponentials(const Block& block, Partial& partial) const {
    const SumSet set = set_ & ~loss::kSmoothingSums;
    const auto add = [&](auto constant) JAXLP_INLINE_LAMBDA {
      constexpr SumSet kSet = decltype(constant)::value;
      if constexpr (!kTangent) {
        if (kept_)
          return AddVectors<kSet, Also::kKeepExponentials>(block, sources_, s_, partial,
                                                           kept_);
      }
      AddVectors<kSet, kAlso>(block, sources_, s_, partial);
    };
    if (set == loss::kPlainSums) return add(std::integral_constant<SumSet, loss::kPlainSums>{});
    if (set == loss::kTopSums) return add(std::integral_constant<SumSet, loss::kTopSums>{});
    AddVectors<loss::kAllSums & ~loss::kSmoothingSums, kAlso>(block, sources_, s_, partial);
  }

  const Rows& rows_;
  const SumSet set_;
  const Span span_;
  const Sources& sources_;
  const float s_;
  float* const kept_;
  Floats u_, slopes_, du_, mass_, d_mass_;
};

}  // namespace
}  // namespace jaxlp::cpu
