// The embedding lookup and its transpose on CUDA.
#include "cc/cuda/kernels.h"
#include "cc/embedding/cuda_fill.h"
#include "cc/embedding/cuda_sort.h"

#ifndef SFLY
#define SFLY 8
#endif
#ifndef SMINB
#define SMINB 3
#endif

namespace jaxlp::cuda {
namespace {

using namespace embedding;

template <typename In, typename Out, int N>
__global__ void __launch_bounds__(kThreads) GatherRows(GatherArgs args) {
  const Lookup& lookup = args.lookup;
  const FlatTile tile(blockIdx.x, lookup.width / N);
  const uint32_t count = lookup.count;
  int32_t sources[kPacksPerThread];
  Pack<In, N> packs[kPacksPerThread];
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    sources[k] = lookup.Source(Min(tile[k].row, count - 1), args.linear);
  }
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    packs[k] = Pack<In, N>::Filled(sources[k] == kNans ? kNan : 0);
    const int64_t offset = int64_t{sources[k]} * lookup.width + tile[k].pack * N;
    if (sources[k] >= 0) packs[k] = Pack<In, N>::Load(static_cast<const In*>(args.table) + offset);
  }
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    if (tile[k].row < count)
      packs[k].template Cast<Out>().Store(static_cast<Out*>(args.out) + tile[k].index * N);
  }
}

template <int N>
__device__ void Add(Floats<N>& sum, const Floats<N>& term) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] += term[i];
}

// A slice of the sorted entries. A run of equal rows that crosses one of its ends leaves a partial
// sum: the first slot holds a run that came from the slice before, the second one that starts here.
struct Slice {
  uint32_t begin, end;
  int32_t row_before, row_after;  // -1 at the ends of the list

  __device__ Slice(const Entry* entries, uint32_t count, uint32_t length, uint32_t index)
      : begin(index * length),
        end(Min(begin + length, count)),
        row_before(begin > 0 ? entries[begin - 1].row : -1),
        row_after(end < count ? entries[end].row : -1) {}
};

__device__ float* PartialSum(const ScatterArgs& args, int64_t slice, int slot, uint32_t column) {
  return args.partials + (2 * slice + slot) * args.lookup.width + column;
}

template <typename Out, int N>
__device__ void WriteRow(const ScatterArgs& args, int64_t row, uint32_t column,
                         const Floats<N>& sum) {
  Pack<Out, N>::Round(sum).Store(static_cast<Out*>(args.table) + row * args.lookup.width + column);
}

// A thread adds up N columns along one slice.
template <typename In, typename Out, int N>
__global__ void __launch_bounds__(kThreads, SMINB)
    SumSlices(ScatterArgs args, const Entry* __restrict__ entries, SumPlan plan, ZeroFill fill) {
  if (blockIdx.x >= plan.sum_blocks) return fill.Run(blockIdx.x - plan.sum_blocks);
  const Lookup& lookup = args.lookup;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x,
                packs_per_row = lookup.width / N;
  const int64_t index = thread / packs_per_row;
  if (index >= plan.slices) return;
  const uint32_t column = (thread - index * packs_per_row) * N;
  const In* updates = static_cast<const In*>(args.updates) + column;
  const Slice slice(entries, lookup.count, plan.slice_length, index);

  int32_t row = entries[slice.begin].row;
  Floats<N> sum = {};
  const auto finish_run = [&] {
    if (row == slice.row_before || row == slice.row_after) {
      Pack<float, N>::Round(sum).Store(PartialSum(args, index, row != slice.row_before, column));
    } else {
      WriteRow<Out>(args, row, column, sum);
    }
  };

  // There are few threads, so each keeps more loads in flight than elsewhere.
  constexpr int kInFlight = sizeof(Pack<In, N>) > kPackBytes ? SFLY / 2 : SFLY;
  for (uint32_t first = slice.begin; first < slice.end && row < lookup.rows; first += kInFlight) {
    Entry batch[kInFlight];
    Pack<In, N> packs[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) batch[k] = entries[Min(first + k, slice.end - 1)];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      packs[k] = Pack<In, N>::Load(updates + int64_t{batch[k].position} * lookup.width);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (batch[k].row != row) {
        finish_run();
        row = batch[k].row;
        sum = {};
      }
      if (first + k < slice.end) Add(sum, packs[k].Widen());
    }
  }
  if (row < lookup.rows) finish_run();
}

// Finishes each run that crosses slices, in the blocks of the slice where it starts.
template <typename Out, int N>
__global__ void __launch_bounds__(kThreads)
    MergeSlices(ScatterArgs args, const Entry* __restrict__ entries, SumPlan plan, ZeroFill fill) {
  if (blockIdx.x >= plan.merge_blocks) return fill.Run(blockIdx.x - plan.merge_blocks);
  const uint32_t index = blockIdx.x / plan.merge_chunks, chunk = blockIdx.x % plan.merge_chunks;
  const Slice slice(entries, args.lookup.count, plan.slice_length, index);
  const int32_t row = entries[slice.end - 1].row;
  if (row != slice.row_after || row == slice.row_before || row == args.lookup.rows) return;

  uint32_t end = index + 1;  // Of the slices that the run reaches.
  for (int found = kThreads; found == kThreads; end += found) {
    const uint32_t next = end + threadIdx.x;
    found = __syncthreads_count(next < plan.slices && entries[next * plan.slice_length].row == row);
  }

  const uint32_t lanes = plan.merge_lanes, ways = kThreads / lanes, way = threadIdx.x / lanes;
  const uint32_t column = (chunk * lanes + threadIdx.x % lanes) * N;
  const bool in_row = column < args.lookup.width;
  Floats<N> sum = {};
  if (in_row) {
#pragma unroll 4
    for (uint32_t other = index + way; other < end; other += ways) {
      Add(sum, Pack<float, N>::Load(PartialSum(args, other, other == index, column)).Widen());
    }
  }
  __shared__ Floats<N> sums[kThreads];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (way != 0 || !in_row) return;
  for (uint32_t other = 1; other < Min(ways, end - index); ++other)
    Add(sum, sums[other * lanes + threadIdx.x]);
  WriteRow<Out>(args, row, column, sum);
}

// Calls `visit` with values of both types, and the number of elements that a thread takes at once:
// a pack of the narrower type where rows are whole packs, otherwise one.
template <typename Visitor>
void WithTypesAndPackSize(DType in, DType out, int32_t width, Visitor visit) {
  WithTypes(in, out, [&](auto a, auto b) {
    constexpr int N = Max(kPackSize<decltype(a)>, kPackSize<decltype(b)>);
    if (width % N == 0) return visit(a, b, std::integral_constant<int, N>{});
    return visit(a, b, std::integral_constant<int, 1>{});
  });
}

}  // namespace

void Run(Queue& queue, const GatherArgs& args) {
  const Lookup& lookup = args.lookup;
  WithTypesAndPackSize(
      args.table_dtype, args.out_dtype, lookup.width, [&](auto in, auto out, auto n) {
        constexpr int N = decltype(n)::value;
        const int64_t blocks = BlocksForPacks(int64_t{lookup.count} * (lookup.width / N), kThreads);
        queue.Launch(GatherRows<decltype(in), decltype(out), N>, blocks, kThreads, args);
      });
}

void Run(Queue& queue, const ScatterArgs& args) {
  const Lookup& lookup = args.lookup;
  const int64_t table_bytes = int64_t{lookup.rows} * lookup.width * SizeOf(args.table_dtype);
  if (table_bytes == 0 || lookup.count == 0) return queue.Zero(args.table, table_bytes);

  FillShares shares(args, /*launches=*/2 * args.SortPasses() + 1);
  if (!shares.Possible()) queue.Zero(args.table, table_bytes);
  const Entry* entries = SortEntries(queue, args, shares);
  const ZeroFill merge_fill = shares.Next(/*touched_known=*/true), sum_fill = shares.Remainder();

  WithTypesAndPackSize(
      args.updates_dtype, args.table_dtype, lookup.width, [&](auto in, auto out, auto n) {
        constexpr int N = decltype(n)::value;
        const SumPlan plan = PlanSum(lookup.count, args.SliceLength(), lookup.width / N);
        queue.Launch(SumSlices<decltype(in), decltype(out), N>,
                     plan.sum_blocks + sum_fill.Blocks(kThreads), kThreads, args, entries, plan,
                     sum_fill);
        queue.Launch(MergeSlices<decltype(out), N>, plan.merge_blocks + merge_fill.Blocks(kThreads),
                     kThreads, args, entries, plan, merge_fill);
      });
}

}  // namespace jaxlp::cuda
