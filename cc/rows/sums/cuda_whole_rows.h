// Sums each run on CUDA into a sink that needs a row whole, as a row-wise optimizer does.
//
// A warp lists the runs that begin in its stretch of entries, and its teams of lanes take them in
// turn. So an entry that begins no run costs one lane one load, and the host needs no count of
// runs.
//
// For a team's packs of N columns, the sink has:
//   int32_t Locate(row, entry)        its own number for a run, which the others take as `row`,
//   void Expect(row, column)          before they are summed, as a chance to prefetch,
//   float Measure(sums)               which is added up over the row,
//   Begun Begin(row, measure)         which every lane calls, and which only reads,
//   Stepped<N> Try(row, column, sums, begun)
//                                     which also only reads, and says whether all `goes_well`,
//   void Write(row, column, stepped)
//   void Commit(row, begun)           which one lane calls, if the row is to be written.
// Where the sink `IsAllOrNothing()`, a row is written only if all its packs go well. Any other sink
// must ignore the measure.
#pragma once

#include "cc/cuda/scan.h"
#include "cc/cuda/tuning.h"
#include "cc/rows/sums/cuda_runs.h"

namespace jaxlp::cuda {

struct alignas(kPackBytes) RunStart {
  int32_t row;
  uint32_t entry, slice;
  bool crosses;  // Then its total is among the partial sums.
};

template <typename Source, int N = Source::kColumns>
__device__ __forceinline__ Floats<N> SumOfRun(const Slices& slices, const Source& source,
                                              RunStart run, uint32_t column) {
  if (run.crosses)
    return Sum<N>::Load(slices.Partial<Sum<N>>(run.slice, /*second=*/true, column)).values;

  constexpr int kBatch = N > 4 ? kLoadsInFlight / 2 : kLoadsInFlight;  // As the registers allow.
  const uint32_t end = slices.End(run.slice);
  rows::Entry batch[kBatch];
  const auto read_batch = [&](uint32_t first) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) batch[k] = slices.EntryAt(Min(first + k, end - 1));
  };
  read_batch(run.entry);

  Sum<N> total = {};
  Sum<N> recent = {};
  bool goes_on = true;
  for (uint32_t first = run.entry; goes_on; first += kBatch) {
    if (first != run.entry && (first - run.entry) % kLongestChain == 0) total.Absorb(recent);
    rows::Entry terms[kBatch] = {};
    typename Source::Loaded loaded[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      goes_on = first + k < end && batch[k].row == run.row;
      if (goes_on) terms[k] = batch[k];
      if (goes_on && batch[k].source >= 0) loaded[k] = source.Load(batch[k], column);
    }
    if (goes_on) read_batch(first + kBatch);  // So that both loads wait at the same time.
#pragma unroll
    for (int k = 0; k < kBatch; ++k) recent.Add(loaded[k].Widen(), terms[k]);
    goes_on = goes_on && batch[0].row == run.row;
  }
  total.Merge(recent);
  return total.values;
}

// Every lane of the warp calls this. A lane holds one pack at a time. Where it has more, it goes up
// them to measure, down to try and up again to write, and sums each anew except where it turns.
template <typename Source, typename Sink>
__device__ __forceinline__ void WriteRow(const Slices& slices, const Source& source,
                                         const Sink& sink, RowTeam team, RunStart run,
                                         bool has_run) {
  constexpr int N = Source::kColumns;
  const uint32_t first = team.lane * N, stride = team.lanes * N, width = slices.runs.width;
  const bool works = has_run && first < width;
  const int32_t row = sink.Locate(run.row, run.entry);
  uint32_t column = first;
  Floats<N> sums = {};
  float measure = 0;
  float recent = 0;
#pragma unroll 1
  for (; works; column += stride) {
    sink.Expect(row, column);
    sums = SumOfRun(slices, source, run, column);
    recent += sink.Measure(sums);
    Carry(measure, recent);
    if (column + stride >= width) break;
  }
  if (sink.IsAllOrNothing()) measure = team.Sum(measure);
  const auto begun = works ? sink.Begin(row, measure) : typename Sink::Begun{};

  typename Sink::template Stepped<N> stepped = {};
  bool goes_well = true;
#pragma unroll 1
  while (works) {
    stepped = sink.Try(row, column, sums, begun);
    goes_well &= stepped.goes_well;
    if (column == first) break;
    if (!sink.IsAllOrNothing()) sink.Write(row, column, stepped);
    column -= stride;
    sums = SumOfRun(slices, source, run, column);
  }
  if ((sink.IsAllOrNothing() && !team.All(goes_well)) || !works) return;

  if (team.lane == 0) sink.Commit(row, begun);
  sink.Write(row, first, stepped);
  if (!sink.IsAllOrNothing()) return;
#pragma unroll 1
  for (column += stride; column < width; column += stride) {
    sums = SumOfRun(slices, source, run, column);
    sink.Write(row, column, sink.Try(row, column, sums, begun));
  }
}

// Lists the runs that begin at the warp's 32 entries from `first` on, short of `end`. Returns how
// many there are.
__device__ __forceinline__ uint32_t ListRuns(const Slices& slices, uint32_t first, uint32_t end,
                                             RunStart* listed) {
  const uint32_t own = first + threadIdx.x % kWarp, entry = Min(own, end - 1);
  const int32_t row = slices.RowAt(entry), row_before = entry > 0 ? slices.RowAt(entry - 1) : -1;
  const bool begins = own < end && row != row_before && row != slices.runs.rows;
  const uint32_t beginners = __ballot_sync(kWholeWarp, begins);
  if (begins) {
    const uint32_t slice = entry / slices.plan.slice_length;
    listed[LanesBefore(beginners)] = {row, entry, slice, slices.FirstRow(slice + 1) == row};
  }
  __syncwarp();
  return __popc(beginners);
}

template <typename Source, typename Sink>
static __global__ void __launch_bounds__(kThreads, 3)
    WriteWholeRows(Slices slices, Source source, Sink sink, rows::WholeRowPlan plan) {
  __shared__ RunStart of_warp[kThreads / kWarp][kWarp];
  RunStart* const listed = of_warp[threadIdx.x / kWarp];
  const RowTeam team(plan.lanes_log2);
  const uint32_t teams = kWarp >> plan.lanes_log2, own = threadIdx.x % kWarp >> plan.lanes_log2;
  const int64_t warp = int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const uint32_t begin = Min<int64_t>(warp * plan.stretch, slices.runs.count);
  const uint32_t end = Min<uint32_t>(begin + plan.stretch, slices.runs.count);
#pragma unroll 1
  for (uint32_t first = begin; first < end; first += kWarp) {
    const uint32_t count = ListRuns(slices, first, end, listed);
#pragma unroll 1
    for (uint32_t done = 0; done < count; done += teams)
      WriteRow(slices, source, sink, team, listed[Min(done + own, count - 1)], done + own < count);
    __syncwarp();
  }
}

// Queues one launch. It follows `SumRuns` into `KeepCrossingRuns`, with packs of any size.
template <typename Source, typename Sink>
void SumWholeRows(Queue& queue, const rows::Runs& runs, const Source& source, const Sink& sink) {
  constexpr int N = Source::kColumns;
  const rows::WholeRowPlan plan = rows::PlanWholeRows(ChosenTuning(), runs.count, runs.width / N);
  queue.Launch(WriteWholeRows<Source, Sink>, plan.blocks, plan.threads, Slices(runs, N), source,
               sink, plan);
}

}  // namespace jaxlp::cuda
