// Sums of rows on CUDA: sort the entries, add up each slice, then merge the runs that cross slices.
#include "cc/base/long_sum.h"
#include "cc/cuda/arithmetic.h"
#include "cc/cuda/kernels.h"
#include "cc/rows/cuda_sort.h"
#include "cc/rows/math.h"

namespace jaxlp::cuda {
namespace {

using namespace rows;

template <int N>
__device__ void Add(Floats<N>& sum, const Floats<N>& term, float weight = 1) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] = fmaf(weight, term[i], sum[i]);
}

template <int N>
__device__ void CarryEach(Floats<N>& total, Floats<N>& recent) {
#pragma unroll
  for (int i = 0; i < N; ++i) Carry(total[i], recent[i]);
}

// The sorted entries, cut into slices. A run of equal rows that crosses an end of a slice leaves a
// partial sum there: the first for a run that came from the slice before, else the second.
struct Slices {
  const Entry* __restrict__ entries;
  uint32_t total;
  SumPlan plan;

  __device__ uint32_t Begin(uint32_t slice) const { return slice * plan.slice_length; }
  __device__ uint32_t End(uint32_t slice) const { return Min(Begin(slice + 1), total); }
  // Slices outside the list have a row that no entry has.
  __device__ int32_t FirstRow(uint32_t slice) const {
    return slice < plan.slices ? entries[Begin(slice)].row : -1;
  }
  __device__ int32_t LastRow(uint32_t slice) const {
    return slice < plan.slices ? entries[End(slice) - 1].row : -1;
  }
};

template <typename Out, bool kAccumulate, int N>
__device__ void WriteRow(const SumArgs& args, int32_t row, uint32_t column, Floats<N> sum) {
  Out* to = args.to.At<Out>(row) + column;
  if (kAccumulate) Add(sum, Pack<Out, N>::LoadWritable(to).Widen());
  if (kAccumulate && args.seeds) {
    const Noise noise(args, row);
#pragma unroll
    for (int i = 0; i < N; ++i)
      sum[i] = RoundStochastically<Arithmetic, Out>(sum[i], noise.At(column + i));
  }
  Pack<Out, N>::Round(sum).Store(to);
}

// A thread adds up N columns along one slice.
template <typename In, typename Out, int N, bool kAccumulate>
__global__ void __launch_bounds__(kThreads, kAccumulate ? 3 : 4)
    SumSlices(SumArgs args, Slices slices, ZeroFill fill) {
  if (blockIdx.x >= slices.plan.blocks) return fill.Run(blockIdx.x - slices.plan.blocks);
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x,
                packs_per_row = args.to.width / N;
  const int64_t slice = thread / packs_per_row;
  if (slice >= slices.plan.slices) return;
  const uint32_t column = (thread - slice * packs_per_row) * N, end = slices.End(slice);
  const int32_t row_before = slices.LastRow(slice - 1), row_after = slices.FirstRow(slice + 1);

  int32_t row = slices.FirstRow(slice);
  Floats<N> sum = {};
  // What a long run has added up before `sum`. Registers are all taken, and short runs never look.
  __shared__ Floats<N> carried[kThreads];
  int32_t carried_row = kPadding;
  const auto carry = [&] {
    if (carried_row != row) carried[threadIdx.x] = {};
    carried_row = row;
    CarryEach(carried[threadIdx.x], sum);
  };
  const auto finish_run = [&] {
    if (row == args.to.rows) return;
    if (row == carried_row) Add(sum, carried[threadIdx.x]);
    if (row == row_before || row == row_after) {
      Pack<float, N>::Round(sum).Store(args.PartialSum(slice, row != row_before) + column);
    } else {
      WriteRow<Out, kAccumulate>(args, row, column, sum);
    }
  };

  constexpr int kInFlight = sizeof(Pack<In, N>) > kPackBytes ? kLoadsInFlight / 2 : kLoadsInFlight;
  const uint32_t begin = slices.Begin(slice);
  for (uint32_t first = begin; first < end; first += kInFlight) {
    if (first != begin && (first - begin) % kLongestChain == 0) carry();
    Entry batch[kInFlight];
    Pack<In, N> packs[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) batch[k] = slices.entries[Min(first + k, end - 1)];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (batch[k].source >= 0)
        packs[k] = Pack<In, N>::Load(args.from.At<In>(batch[k].source) + column);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (batch[k].row != row) {
        finish_run();
        row = batch[k].row;
        sum = {};
      }
      if (first + k < end) Add(sum, packs[k].Widen(), batch[k].weight);
    }
  }
  finish_run();
}

struct Range {
  uint32_t begin, end;
};

// The slices that hold `row`. The whole block searches, in a coarse round and a fine one.
__device__ Range SlicesOfRun(const Slices& slices, int32_t row) {
  Range run = {0, 0};
  for (const uint32_t step : {static_cast<uint32_t>(kThreads), 1u}) {
    const uint32_t last = slices.LastRow(run.begin + threadIdx.x * step + step - 1);
    const uint32_t first = slices.FirstRow(run.end + threadIdx.x * step + step - 1);
    run.begin += step * __syncthreads_count(last < static_cast<uint32_t>(row));
    run.end += step * __syncthreads_count(first <= static_cast<uint32_t>(row));
  }
  return run;
}

// There is a block for each boundary between slices. Those that one run crosses share its columns,
// so a long run takes no longer than a short one.
template <typename Out, int N, bool kAccumulate>
__global__ void __launch_bounds__(kThreads)
    MergeSlices(SumArgs args, Slices slices, ZeroFill fill) {
  const uint32_t boundaries = slices.plan.slices - 1;
  if (blockIdx.x >= boundaries) return fill.Run(blockIdx.x - boundaries);
  const int32_t row = slices.LastRow(blockIdx.x);
  if (row != slices.FirstRow(blockIdx.x + 1) || row == args.to.rows) return;
  const Range run = SlicesOfRun(slices, row);
  if (run.begin > blockIdx.x || run.end < blockIdx.x + 2 || run.end > boundaries + 1)
    return;  // `ascending` was untrue.

  const uint32_t packs = args.to.width / N, length = run.end - run.begin;
  const uint32_t share = (packs + length - 2) / (length - 1),
                 begin = (blockIdx.x - run.begin) * share;
  // Threads lie `lanes` along the row and `ways` along the run.
  const uint32_t lanes = 1 << BitWidth(Min<uint32_t>(share, kThreads) - 1), ways = kThreads / lanes;
  const uint32_t way = threadIdx.x / lanes, end = Min(begin + share, packs);
  __shared__ Floats<N> sums[kThreads];
  for (uint32_t first = begin; first < end; first += lanes) {
    const uint32_t pack = first + threadIdx.x % lanes;
    Floats<N> sum = {};
    Floats<N> recent = {};
#pragma unroll 4
    for (uint32_t i = way; i < (pack < end ? length : 0); i += ways) {
      Add(recent, Pack<float, N>::Load(args.PartialSum(run.begin + i, i == 0) + pack * N).Widen());
      CarryEach(sum, recent);
    }
    for (uint32_t half = Min(ways, 1u << BitWidth(length - 1)) / 2; half > 0; half /= 2) {
      if (way >= half && way < 2 * half) sums[threadIdx.x] = sum;
      __syncthreads();
      if (way < half) Add(sum, sums[threadIdx.x + half * lanes]);
    }
    if (way == 0 && pack < end) WriteRow<Out, kAccumulate>(args, row, pack * N, sum);
  }
}

template <typename In, typename Out, int N, bool kAccumulate>
void SumAndMerge(Queue& queue, const SumArgs& args, const Entry* entries, FillShares& shares) {
  const Slices slices = {entries, static_cast<uint32_t>(args.slots),
                         PlanSum(args.slots, args.SliceLength(), args.to.width / N)};
  const ZeroFill merge_fill = shares.Next(/*touched_known=*/true), sum_fill = shares.Remainder();
  queue.Launch(SumSlices<In, Out, N, kAccumulate>, slices.plan.blocks + sum_fill.Blocks(kThreads),
               kThreads, args, slices, sum_fill);
  queue.Launch(MergeSlices<Out, N, kAccumulate>,
               slices.plan.slices - 1 + merge_fill.Blocks(kThreads), kThreads, args, slices,
               merge_fill);
}

}  // namespace

void Run(Queue& queue, const SumArgs& args) {
  const int64_t bytes = args.to.rows * args.to.RowBytes();
  if (bytes == 0 || args.slots == 0) return queue.Zero(args.to.data, args.accumulate ? 0 : bytes);

  FillShares shares(args, /*launches=*/2 * SortPasses(args.to.rows) + 1);
  const bool names_every_row = !args.to.ids && args.to.rows_per_matrix == 1;
  if (!args.accumulate && !names_every_row && !shares.Possible()) queue.Zero(args.to.data, bytes);
  const Entry* entries = SortEntries(queue, args, shares);

  WithTypesAndPackSize(
      args.from.dtype, args.to.dtype, args.to.width, [&](auto in, auto out, auto n) {
        constexpr int N = decltype(n)::value;
        if (args.accumulate)
          return SumAndMerge<decltype(in), decltype(out), N, true>(queue, args, entries, shares);
        SumAndMerge<decltype(in), decltype(out), N, false>(queue, args, entries, shares);
      });
}

}  // namespace jaxlp::cuda
