// A thread's part in the passes over a row in packs: for its sums, and for its gradient.
//
// A thread loads a round of packs at once. What is unusual, such as a logit beyond the cap, loads
// them again from L1 one by one, which leaves it their registers.
#pragma once

#include "cc/loss/cuda_batch.h"
#include "cc/loss/cuda_packs.h"

namespace jaxlp::cuda {
namespace {

// Adds a usual round at once, and returns false instead if that cannot be done. The loss spends its
// time here, so it tests the range and rescales only once for all of the round's logits.
template <typename T, typename RowTotal, typename Where>
__device__ __forceinline__ bool AddAtOnce(RowTotal& total, Unshaped<M>, const Round<T>& logits,
                                          Where places) {
  Batch<Where::kSize> batch = {logits.Widen()};
  batch.top = logits.Extreme();
  total.AddUsual(places, batch);
  return true;
}

template <typename T, typename RowTotal, typename Where>
__device__ __forceinline__ bool AddAtOnce(RowTotal& total, const Shaper<M>& shape,
                                          const Round<T>& logits, Where places) {
  if (!logits.AreNear(shape) || !shape.Ascends()) return false;
  Batch<Where::kSize> batch = {logits.Widen()};
#pragma unroll
  for (float& x : batch.u.at) x = shape.Near(x).u;
  // Near logits of 16 bits lie too far apart for rounding to change their order.
  batch.top = sizeof(T) == 2 ? shape.Near(logits.Extreme()).u : Largest(batch.u);
  total.AddUsual(places, batch);
  return true;
}

// The sums of a kept row.
template <typename T, SumSet kBase>
__device__ __forceinline__ Total<kBase, false> Scan(const Rows& rows, const Shaper<M>& shaper,
                                                    const Seat& seat, HeldRounds<T> held) {
  const T* logits = RowOf<T>(rows.logits, rows, seat);
  const RowOptions row(rows, seat.row);
  const Cut<T> cut(rows, seat);
  Total<kBase, false> total = {rows.RowScale(seat.row)};
  cut.ForEachEdge([&](Places<1, 1> place) {
    total.Add(row, place, Batch<1>::Of(shaper, LoadRun(logits, place)));
  });
  const auto body = cut.template Body<kLoadsInFlight>();
  const auto scan = [&](const auto& shape) {
    AddRounds(total, body.Count(), [&](int round) {
      const auto places = body[round];
      const Round<T> loaded = Round<T>::From(logits, places);
      if (round < held.count) held.Put(round, loaded);
      if (total.IsUsual(row, places) && AddAtOnce(total, shape, loaded, places)) return;
      places.ForEachRun([&](auto run) {
        total.Add(row, run, Batch<kPackSize<T>>::Of(shape, LoadRun(logits, run)));
      });
    });
  };
  rows.IsShaped() ? scan(shaper) : scan(Unshaped<M>(rows));
  return total;
}

// The logits and their tangent share the loads that are in flight.
constexpr int kTangentPacks = kLoadsInFlight / 2;

// The sums with their tangents, around the label.
template <typename T>
__device__ __forceinline__ Total<kPlainSums, true> Scan(const TangentArgs& args,
                                                        const Shaper<M>& shaper, const Seat& seat) {
  const Rows& rows = args.primal.softmax.rows;
  const T* logits = RowOf<T>(rows.logits, rows, seat);
  const T* tangent = RowOf<T>(args.tangent, rows, seat);
  const RowOptions row(rows, seat.row);
  const Cut<T> cut(rows, seat);
  Total<kPlainSums, true> total = {rows.RowScale(seat.row)};
  const auto add = [&](const auto& shape, auto run, const auto& x, const auto& dx) {
    total.Add(row, run, Batch<decltype(run)::kSize>::Of(shape, x, dx));
  };
  const auto load_and_add = [&](auto run) {
    add(shaper, run, LoadRun(logits, run), LoadRun(tangent, run));
  };
  cut.ForEachEdge(load_and_add);
  const auto body = cut.template Body<kTangentPacks>();
  AddRounds(total, body.Count(), [&](int round) {
    const auto places = body[round];
    auto x = Loaded<T, kTangentPacks>::From(logits, places);
    auto dx = Loaded<T, kTangentPacks>::From(tangent, places);
    if (!rows.IsShaped()) {
      places.ForEachRun([&](auto run) { add(Unshaped<M>(rows), run, x.Pop(), dx.Pop()); });
    } else if (x.AreNear(shaper)) {
      places.ForEachRun([&](auto run) { add(NearShaper{shaper}, run, x.Pop(), dx.Pop()); });
    } else {
      places.ForEachRun(load_and_add);
    }
  });
  return total;
}

// The gradient of one run of stored logits, a term at a time. `row.label` is the pivot.
template <SumSet kPulled, typename Shape, int N>
__device__ __forceinline__ Floats<N> Pull(const Cotangents<M, kPulled>& cotangents, bool has_moment,
                                          const Shape& shape, const RowOptions& row,
                                          Places<1, N> places, const Floats<N>& x) {
  const Logits<N> logits = ShapeAll(shape, x);
  Floats<N> pull = {};
  const auto add = [&](auto reducer, const Floats<N>& weights) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto element = Element<M>::Of(logits.at[i].u, cotangents.max, cotangents.s, weights[i]);
      pull[i] = reducer.AddSlope(pull[i], cotangents.sums[reducer.kSum], element);
    }
  };
  add(Rest<M>{}, {});
  if (Has(kPulled, kMoment) && has_moment) add(Moment<M>{}, {});
  const bool has_pivot = places.Contains(row.label);
  // Without these two, the gradient of a masked logit vanishes by itself.
  if (Shape::kIsIdentity && !has_pivot && !row.smoothing) return pull;
  if (has_pivot) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      pull[i] = i == row.label - places.first ? cotangents.pivot_logit : pull[i];
  }
  if (row.smoothing) add(Gap<M>{}, WeightsAt(row.weights, places));
#pragma unroll
  for (int i = 0; i < N; ++i) pull[i] *= logits.at[i].slope;
  return pull;
}

// The gradient of a kept row's classes. A thread reads the same columns as in `Scan`, and no other
// touches them, so the gradient may take the logits' place.
template <typename T, SumSet kPulled>
__device__ __forceinline__ void WriteClasses(const Cotangents<M, kPulled>& cotangents,
                                             bool has_moment, const Rows& rows,
                                             const Shaper<M>& shaper, const Seat& seat,
                                             HeldRounds<T> held, Gradient gradient) {
  const T* logits = RowOf<T>(rows.logits, rows, seat);
  const RowOptions row(rows, seat.row);
  const auto write = [&](const auto& shape, auto places, const auto& x) {
    Store<T>(gradient, rows.Offset(seat.row) + places.first,
             Pull(cotangents, has_moment, shape, row, places, x));
  };
  const Cut<T> cut(rows, seat);
  const auto load_and_write = [&](auto run) { write(shaper, run, LoadRun(logits, run)); };
  cut.ForEachEdge(load_and_write);
  const auto body = cut.template Body<kLoadsInFlight>();
  // Backwards, since the columns that were read last are the likeliest to be in L2.
#pragma unroll 1
  for (int round = body.Count() - 1; round >= 0; --round) {
    const auto places = body[round];
    Round<T> loaded = round < held.count ? held.Get(round) : Round<T>::From(logits, places);
    if (!rows.IsShaped()) {
      places.ForEachRun([&](auto run) { write(Unshaped<M>(rows), run, loaded.Pop()); });
    } else if (loaded.AreNear(shaper)) {
      places.ForEachRun([&](auto run) { write(NearShaper{shaper}, run, loaded.Pop()); });
    } else {
      places.ForEachRun([&](auto run) { write(shaper, run, loaded.Pop()); });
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
  Walk<T, 1>(
      seat.team, offset, live, rows.width,
      [](auto n, uint32_t) { return Floats<decltype(n)::value>{}; },
      [&](auto zeros, uint32_t column) { Store<T>(gradient, offset + column, zeros); });
}

}  // namespace
}  // namespace jaxlp::cuda
