// Sums each run of sorted entries on CUDA, from a source into a sink: first along each slice, and
// then over the slices that a run crosses. A thread has N columns.
//
// A `Source` has `kColumns`, which is N, and `Loaded Load(entry, column)`; `Loaded` has `Widen()`.
// A `Sink` has the type `Total`, such as `Sum<N>`, and `Write(row, column, total)`. Its
// `kResidentBlocks` is how many blocks a multiprocessor should hold, which limits the registers.
#pragma once

#include "cc/base/long_sum.h"
#include "cc/rows/cuda_fill.h"

namespace jaxlp::cuda {

template <typename T, int N>
struct MatrixSource {
  static constexpr int kColumns = N;
  using Loaded = Pack<T, N>;
  rows::Side from;

  __device__ Loaded Load(rows::Entry entry, uint32_t column) const {
    return LoadFrom<T, N>(from, entry.source, column);
  }
};

// What a thread has gathered of a run. All zeros stand for nothing.
template <int N>
struct Sum {
  static constexpr int kColumns = N;
  static constexpr int kWordsPerColumn = 1;
  Floats<N> values;

  __device__ void Add(const Floats<N>& term, rows::Entry entry) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = fmaf(entry.weight, term[i], values[i]);
  }

  __device__ void Merge(const Sum& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += other.values[i];
  }

  // Takes over `recent`, which keeps what is still to be merged.
  __device__ void Absorb(Sum& recent) {
#pragma unroll
    for (int i = 0; i < N; ++i) Carry(values[i], recent.values[i]);
  }

  __device__ static Sum Load(const float* from) {
    return {Pack<float, N>::LoadWritable(from).Widen()};
  }
  __device__ void Store(float* to) const { Pack<float, N>::Round(values).Store(to); }
};

// A sink that wants no rows. It leaves the total of each run that crosses slices as the second
// partial sum of the run's first slice, and skips the other runs.
template <int N>
struct KeepCrossingRuns {
  using Total = Sum<N>;
  static constexpr int kResidentBlocks = 4;
};

template <typename Sink>
inline constexpr bool kWantsRows = !std::is_same_v<Sink, KeepCrossingRuns<Sink::Total::kColumns>>;

// The sorted entries, cut into slices. A run that crosses an end of a slice leaves a partial sum
// there: the first for a run that came from the slice before, else the second.
struct Slices {
  rows::Runs runs;
  rows::SumPlan plan;
  FlatRows packs;

  Slices(const rows::Runs& runs, int columns)
      : runs(runs),
        plan(rows::PlanSum(runs.count, runs.SliceLength(), runs.width / columns)),
        packs(runs.width / columns) {}

  __device__ uint32_t Begin(uint32_t slice) const { return slice * plan.slice_length; }
  __device__ uint32_t End(uint32_t slice) const {
    return Min<uint32_t>(Begin(slice + 1), runs.count);
  }

  __device__ int32_t RowAt(uint32_t i) const { return __ldg(&runs.entries[i].row); }
  __device__ rows::Entry EntryAt(uint32_t i) const {
    return {RowAt(i), __ldg(&runs.entries[i].source), __ldg(&runs.entries[i].weight)};
  }

  // Slices outside the list have a row that no entry has.
  __device__ int32_t FirstRow(uint32_t slice) const {
    return slice < plan.slices ? RowAt(Begin(slice)) : -1;
  }
  __device__ int32_t LastRow(uint32_t slice) const {
    return slice < plan.slices ? RowAt(End(slice) - 1) : -1;
  }

  // The first entry from `begin` on that has this row. The one before `end` has it.
  __device__ uint32_t FirstOfRun(int32_t row, uint32_t begin, uint32_t end) const {
    for (--end; begin < end;) {
      const uint32_t middle = begin + (end - begin) / 2;
      if (RowAt(middle) == row) {
        end = middle;
      } else {
        begin = middle + 1;
      }
    }
    return begin;
  }

  template <typename Total>
  __device__ float* Partial(uint32_t slice, bool second, uint32_t column) const {
    const int64_t element = int64_t{2 * slice + second} * runs.width + column;
    return runs.partials.data + element * Total::kWordsPerColumn;
  }

  // This thread's slice, as `row`, and its pack.
  __device__ Place PlaceOfThread() const {
    return packs.At(int64_t{blockIdx.x} * kThreads + threadIdx.x);
  }
};

// A source that loads more than a pack needs more registers.
template <typename Source, typename Sink>
inline constexpr int kResidentBlocks =
    Min(Sink::kResidentBlocks, sizeof(typename Source::Loaded) > kPackBytes ? 3 : 4);

template <typename Source, typename Sink>
static __global__ void __launch_bounds__(kThreads, (kResidentBlocks<Source, Sink>))
    SumSlices(Slices slices, Source source, Sink sink, ZeroFill fill) {
  using namespace rows;
  using Total = typename Sink::Total;
  if (blockIdx.x >= slices.plan.blocks) return fill.Run(blockIdx.x - slices.plan.blocks);
  const Place place = slices.PlaceOfThread();
  const uint32_t slice = place.row, column = place.pack * Source::kColumns;
  if (slice >= slices.plan.slices) return;
  const uint32_t begin = slices.Begin(slice), end = slices.End(slice);
  const int32_t row_before = slices.LastRow(slice - 1), row_after = slices.FirstRow(slice + 1);
  const auto crosses = [&](int32_t row) { return row == row_before || row == row_after; };

  int32_t row = slices.FirstRow(slice);
  Total total = {};
  // What a long run has added up before `total`. Registers are all taken, and short runs never
  // look.
  __shared__ Total carried[kThreads];
  int32_t carried_row = kPadding;
  const auto carry = [&] {
    if (carried_row != row) carried[threadIdx.x] = {};
    carried_row = row;
    carried[threadIdx.x].Absorb(total);
  };
  const auto finish_run = [&] {
    if (row == slices.runs.rows) return;
    if (row == carried_row) total.Merge(carried[threadIdx.x]);
    if (crosses(row)) return total.Store(slices.Partial<Total>(slice, row != row_before, column));
    if constexpr (kWantsRows<Sink>) sink.Write(row, column, total);
  };

  for (uint32_t first = begin; first < end; first += kLoadsInFlight) {
    if (!kWantsRows<Sink> && !crosses(row)) {
      // Only the last run can still matter, so go on with the batch in which it begins.
      if (slices.LastRow(slice) != row_after) return;
      first += (slices.FirstOfRun(row_after, first, end) - first) / kLoadsInFlight * kLoadsInFlight;
    }
    if (first != begin && (first - begin) % kLongestChain == 0) carry();
    Entry batch[kLoadsInFlight];
    typename Source::Loaded loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) batch[k] = slices.EntryAt(Min(first + k, end - 1));
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (batch[k].source >= 0 && (kWantsRows<Sink> || crosses(batch[k].row)))
        loaded[k] = source.Load(batch[k], column);
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (batch[k].row != row) {
        finish_run();
        row = batch[k].row;
        total = {};
      }
      if (first + k < end) total.Add(loaded[k].Widen(), batch[k]);
    }
  }
  finish_run();
}

}  // namespace jaxlp::cuda
