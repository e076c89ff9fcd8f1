// A thread's part in the passes over a row in packs: for its sums, and for its gradient.
//
// A thread loads a round of packs at once. What is unusual, such as a logit beyond the cap, loads
// them again from L1 one by one, which leaves it their registers. A tangent or a gradient that is
// out of step with the logits is unusual too.
#pragma once

#include "cc/loss/softmax/cuda_batch.h"
#include "cc/loss/softmax/cuda_packs.h"

namespace jaxlp::cuda {
namespace {

// The loss spends its time on usual rounds, which test the range and rescale only once.
template <typename T, int kRuns, typename Shape>
__device__ __forceinline__ auto UsualBatch(const Loaded<T, kRuns>& logits, const Shape& shape) {
  Batch<kRuns * kPackSize<T>> batch = {logits.Widen()};
  batch.top = logits.Extreme();
  if constexpr (!Shape::kIsIdentity) {
#pragma unroll
    for (float& x : batch.u.at) x = shape.UsualNear(x);
    // Near logits of 16 bits lie too far apart for rounding to change their order.
    batch.top = sizeof(T) == 2 ? shape.UsualNear(batch.top) : Largest(batch.u);
  }
  return batch;
}

template <typename T, typename RowTotal, typename Where, typename Shape>
__device__ __forceinline__ void AddUsual(RowTotal& total, Where places, Round<T> logits,
                                         const Shape& shape) {
  if constexpr (RowTotal::kAroundTop && sizeof(T) == 2) {
    // To find the top, a batch must be unpacked as a whole, and the registers hold only half.
    constexpr int kHalf = kLoadsInFlight / 2;
    places.template ForEachPart<kHalf>(
        [&](auto half) { total.AddUsual(half, UsualBatch(logits.template Pop<kHalf>(), shape)); });
  } else {
    total.AddUsual(places, UsualBatch(logits, shape));
  }
}

// Any round of logits that are not shaped, without smoothing. In a warp of short rows, some thread
// nearly always has a label or a row's end. Masking those keeps all the threads on one path.
template <typename T, typename RowTotal, typename Where>
__device__ __forceinline__ void AddMasked(RowTotal& total, const RowOptions& row, Where places,
                                          Round<T> logits, const Unshaped<M>& shape) {
  if constexpr (RowTotal::kAroundTop) {
    if (!places.IsWhole()) logits.Mask(places, /*column=*/-1);
    AddUsual(total, places, logits, shape);
  } else {
    float top_with_label = -kInfinity;
    if (!total.IsUsual(row, places)) {
      top_with_label = logits.Extreme();
      logits.Mask(places, row.label);
    }
    auto batch = UsualBatch(logits, shape);
    batch.top = fmaxf(batch.top, top_with_label);
    total.AddUsual(places, batch);
  }
}

// The sums of a kept row.
template <typename T, SumSet kBase>
__device__ __forceinline__ Total<kBase, false> Scan(const Rows& rows, const Shaper<M>& shaper,
                                                    const Seat& seat, HeldRounds<T> held) {
  const T* logits = RowOf<T>(rows.logits, rows, seat);
  const RowOptions row(rows, seat.row);
  const Cut<T> cut(rows, logits, seat);
  Total<kBase, false> total = {rows.RowScale(seat.row)};
  cut.ForEachEdge([&](Places<1, 1> place) {
    total.Add(row, place, Batch<1>::Of(shaper, LoadRun(logits, place)));
  });
  const auto body = cut.template Body<kLoadsInFlight>();
  const auto scan = [&](const auto& shape) {
    AddRounds(total, body.Count(), [&](int round) {
      const auto places = body[round];
      const Round<T> loaded = Round<T>::From(logits, places);
      if (held.Has(round)) held.Put(loaded);
      if constexpr (std::decay_t<decltype(shape)>::kIsIdentity) {
        if (!row.smoothing) return AddMasked(total, row, places, loaded, shape);
      } else if (total.IsUsual(row, places) & shape.IsUsual() & loaded.AreNear(shape)) {
        return AddUsual(total, places, loaded, shape);
      }
      places.ForEachPart([&](auto run) {
        total.Add(row, run, Batch<kPackSize<T>>::Of(shape, LoadRun(logits, run)));
      });
    });
  };
  rows.IsShaped() ? scan(shaper) : scan(Unshaped<M>(rows));
  return total;
}

// Of the logits, and as many of their tangent.
constexpr int kTangentPacks = 3;

// The sums with their tangents, around the label.
template <typename T>
__device__ __forceinline__ Total<kPlainSums, true> Scan(const TangentArgs& args,
                                                        const Shaper<M>& shaper, const Seat& seat) {
  const Rows& rows = args.primal.softmax.rows;
  const T* logits = RowOf<T>(rows.logits, rows, seat);
  const T* tangent = RowOf<T>(args.tangent, rows, seat);
  const RowOptions row(rows, seat.row);
  const Cut<T> cut(rows, logits, seat);
  Total<kPlainSums, true> total = {rows.RowScale(seat.row)};
  const auto add = [&](const auto& shape, auto run, const auto& x, const auto& dx) {
    total.Add(row, run, Batch<decltype(run)::kSize>::Of(shape, x, dx));
  };
  const auto load_and_add = [&](auto run) {
    add(shaper, run, LoadRun(logits, run), LoadRunAnywhere(tangent, run));
  };
  cut.ForEachEdge(load_and_add);
  const auto body = cut.template Body<kTangentPacks>();
  const bool is_in_step = IsInStep<T>(rows, args.tangent);
  AddRounds(total, body.Count(), [&](int round) {
    const auto places = body[round];
    if (!is_in_step) return places.ForEachPart(load_and_add);
    auto x = Loaded<T, kTangentPacks>::From(logits, places);
    auto dx = Loaded<T, kTangentPacks>::From(tangent, places);
    if (!rows.IsShaped()) {
      places.ForEachPart(
          [&](auto run) { add(Unshaped<M>(rows), run, x.Pop().Widen(), dx.Pop().Widen()); });
    } else if (x.AreNear(shaper)) {
      places.ForEachPart(
          [&](auto run) { add(NearShaper{shaper}, run, x.Pop().Widen(), dx.Pop().Widen()); });
    } else {
      places.ForEachPart(load_and_add);
    }
  });
  return total;
}

// The gradient of one run of stored logits. `row.label` is the pivot.
template <SumSet kPulled, typename Shape, int N>
__device__ __forceinline__ Floats<N> Pull(const Cotangents<M, kPulled>& cotangents,
                                          const Shape& shape, const RowOptions& row,
                                          Places<1, N> places, const Floats<N>& x) {
  const Logits<N> logits = ShapeAll(shape, x);
  Floats<N> pull = {};
  const auto add = [&](SumSet set, const Floats<N>& weights) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto element = cotangents.ElementOf(logits.at[i].u, {x[i], weights[i]});
      pull[i] = cotangents.sums.Pull(set, element, pull[i]);
    }
  };
  add(kTopSums, {});
  const bool has_pivot = places.Contains(row.label);
  // Without these two, the gradient of a masked logit vanishes by itself.
  if (Shape::kIsIdentity && !has_pivot && !row.smoothing) return pull;
  if (has_pivot) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      pull[i] = i == row.label - places.first ? cotangents.pivot_logit : pull[i];
  }
  if (row.smoothing) add(kSmoothingSums, WeightsAt(row.weights, places));
#pragma unroll
  for (int i = 0; i < N; ++i) pull[i] *= logits.at[i].slope;
  return pull;
}

// The same for any logits. It finishes one before the next, which takes fewer registers.
template <SumSet kPulled, int N>
__device__ __forceinline__ Floats<N> Pull(const Cotangents<M, kPulled>& cotangents,
                                          const Shaper<M>& shaper, const RowOptions& row,
                                          Places<1, N> places, Floats<N> x) {
  const float* weights = row.smoothing ? row.weights : nullptr;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float weight = weights ? __ldg(weights + places.first + i) : 1;
    const bool is_pivot = i == row.label - places.first;
    x[i] = cotangents.OfAnyLogit(kPulled, shaper, {x[i], weight}, is_pivot);
  }
  return x;
}

// The gradient of a kept row's classes. A thread reads the same columns as in `Scan`, and no other
// touches them, so the gradient may take the logits' place.
template <typename T, SumSet kPulled>
__device__ __forceinline__ void WriteClasses(const Cotangents<M, kPulled>& cotangents,
                                             const Rows& rows, const Shaper<M>& shaper,
                                             const Seat& seat, HeldRounds<T> held,
                                             Gradient gradient) {
  const T* logits = RowOf<T>(rows.logits, rows, seat);
  const RowOptions row(rows, seat.row);
  const int64_t offset = rows.Offset(seat.row);
  const auto write = [&](const auto& shape, auto run, const auto& x) {
    Store<T>(gradient, offset + run.first, Pull(cotangents, shape, row, run, x));
  };
  const Cut<T> cut(rows, logits, seat);
  cut.ForEachEdge([&](Places<1, 1> place) { write(shaper, place, LoadRun(logits, place)); });
  const auto body = cut.template Body<kLoadsInFlight>();
  if (!IsInStep<T>(rows, gradient.data, GradientBytes<T>(gradient))) {
#pragma unroll 1
    for (int round = 0; round < body.Count(); ++round) {
      body[round].ForEachPart([&](auto run) {
        const auto pull = Pull(cotangents, shaper, row, run, LoadRun(logits, run));
        Store<T, /*kAnywhere=*/true>(gradient, offset + run.first, pull);
      });
    }
    return;
  }
  // Backwards, since the columns that were read last are the likeliest to be in L2.
#pragma unroll 1
  for (int round = body.Count() - 1; round >= 0; --round) {
    const auto places = body[round];
    Round<T> loaded = held.Has(round) ? held.Get(round) : Round<T>::From(logits, places);
    if (!rows.IsShaped()) {
      places.ForEachPart([&](auto run) { write(Unshaped<M>(rows), run, loaded.Pop().Widen()); });
    } else if (loaded.AreNear(shaper)) {
      places.ForEachPart([&](auto run) { write(NearShaper{shaper}, run, loaded.Pop().Widen()); });
    } else {
      int k = 0;
      places.ForEachPart([&](auto run) {
        write(shaper, run, held.Has(round) ? held.Get(round, k++).Widen() : LoadRun(logits, run));
      });
    }
  }
}

// The gradient of a row's padding, or of all of a skipped row.
template <typename T>
__device__ __forceinline__ void WriteZeros(const Rows& rows, const Seat& seat, Gradient gradient) {
  if (!seat.Exists(rows)) return;
  const uint32_t live = rows.Skips(seat.row) ? 0 : rows.Classes();
  if (live == rows.width) return;
  const int64_t offset = rows.Offset(seat.row);
  const uint32_t phase = PhaseOf(gradient.data, GradientBytes<T>(gradient)) + offset;
  Walk<T, 1>(
      seat.team, phase, live, rows.width,
      [](auto n, uint32_t) { return Floats<decltype(n)::value>{}; },
      [&](auto zeros, uint32_t column) { Store<T>(gradient, offset + column, zeros); });
}

}  // namespace
}  // namespace jaxlp::cuda
