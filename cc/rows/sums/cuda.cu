// Sums of rows by id on CUDA.
#include "cc/cuda/arithmetic.h"
#include "cc/cuda/kernels.h"
#include "cc/rows/math.h"
#include "cc/rows/sort/cuda.h"
#include "cc/rows/sums/cuda_runs.h"

namespace jaxlp::cuda {
namespace {

using namespace rows;

// Adds the sums to the rows of a matrix.
template <int N>
struct AddSink {
  using Total = Sum<N>;
  static constexpr int kResidentBlocks = 3;
  Side to;
  const int32_t* seeds;

  __device__ void Write(int32_t row, uint32_t column, Total total) const {
    const int64_t index = int64_t{row} * to.width + column;
    total.Merge({LoadWritable<N>(to.dtype, to.data, index)});
    if (seeds && to.dtype != DType::kF32) {
      const Noise noise = Noise::InStack(seeds, to, row);
      const Precision precision = WithTypeOnDevice(to.dtype, [](auto t) { return PrecisionOf(t); });
#pragma unroll
      for (int i = 0; i < N; ++i) {
        total.values[i] =
            RoundStochastically<Arithmetic>(total.values[i], noise.At(column + i), precision);
      }
    }
    StoreRounded(to.dtype, to.data, index, total.values);
  }
};

template <int N>
struct PickedSource {
  static constexpr int kColumns = N;
  Side from;
  const int32_t* picks;
  uint32_t list_length;

  struct Loaded {
    Pack<float, N> values, picks;
    uint32_t place;

    __device__ Floats<N> Widen() const {
      Floats<N> picked = values.Widen();
#pragma unroll
      for (int i = 0; i < N; ++i) picked[i] = picks.words[i] == place ? picked[i] : 0;
      return picked;
    }
  };

  __device__ Loaded Load(Entry entry, uint32_t column) const {
    const int64_t index = int64_t{from.Row(entry.source)} * from.width + column;
    return {Pack<float, N>::Load(from.At<float>(0) + index),
            Pack<float, N>::Load(reinterpret_cast<const float*>(picks + index)),
            entry.source % list_length};
  }
};

struct ListedEntries {
  const Entry* entries;
  int32_t count;

  __device__ int32_t Target(int32_t slot) const { return entries[slot].row; }
  __device__ Entry EntryAt(int32_t slot) const { return entries[slot]; }
};

template <typename List>
__global__ void __launch_bounds__(kThreads) ListEntries(List list, uint32_t count, Entry* entries) {
  const uint32_t slot = blockIdx.x * kThreads + threadIdx.x;
  if (slot < count) entries[slot] = list.EntryAt(slot);
}

Runs RunsOf(Queue& queue, const Slots& slots, FillShares& shares) {
  if (!slots.ascending)
    return slots.InOrder(SortEntries(queue, slots, slots.sort, slots.to.rows, shares));
  queue.Launch(ListEntries<Slots>, CeilDiv(slots.count, kThreads), kThreads, slots, slots.count,
               slots.sort.entries);
  return slots.InOrder(slots.sort.entries);
}

}  // namespace

void StoreSums(Queue& queue, const Runs& runs, const Side& from, const Side& to,
               const Scale* scales, FillShares shares) {
  WithSourceAndPackSize(from, PackSizes(from).And(to).And(runs.partials), [&](auto in, auto n) {
    constexpr int N = decltype(n)::value;
    SumRuns(queue, runs, MatrixSource<decltype(in), N>{from}, StoreSink<N>{to, scales}, shares);
  });
}

void Run(Queue& queue, const SumArgs& args) {
  const Slots& slots = args.slots;
  const Side& to = slots.to;
  const int64_t bytes = to.rows * to.RowBytes();
  if (bytes == 0 || slots.count == 0) return queue.Zero(to.data, bytes);

  // Only a sort finds the touched rows, and only whole packs can be shared out.
  const bool has_whole_packs = PackSizes(to).Has(kPackBytes / SizeOf(to.dtype));
  const bool fills_meanwhile = args.touched && !slots.ascending && has_whole_packs;
  const bool names_every_row = !to.ids && to.rows_per_matrix == 1;
  FillShares shares;
  if (fills_meanwhile) {
    shares = FillShares(to, args.touched, FillSharesOfSort(slots.count, to.rows) + 1);
  } else if (!names_every_row) {
    queue.Zero(to.data, bytes);
  }
  const Runs runs = RunsOf(queue, slots, shares);
  StoreSums(queue, runs, slots.from, to, /*scales=*/nullptr, shares);
}

void Run(Queue& queue, const AddArgs& args) {
  const Slots& slots = args.slots;
  if (slots.to.rows * slots.to.RowBytes() == 0) return;
  FillShares none;
  const Runs runs = RunsOf(queue, slots, none);
  const PackSizes sizes = PackSizes(slots.from).And(slots.to).And(runs.partials);
  WithTypeAndPackSize(slots.from.dtype, sizes, [&](auto in, auto n) {
    constexpr int N = decltype(n)::value;
    SumRuns(queue, runs, MatrixSource<decltype(in), N>{slots.from},
            AddSink<N>{slots.to, args.seeds});
  });
}

void Run(Queue& queue, const SpreadArgs& args) {
  const Slots& slots = args.slots;
  const Side& to = slots.to;
  queue.Zero(to.data, to.rows * to.RowBytes());
  if (to.rows * to.RowBytes() == 0) return;
  queue.Launch(ListEntries<SpreadArgs>, CeilDiv(slots.count, kThreads), kThreads, args, slots.count,
               slots.sort.entries);
  const ListedEntries listed = {slots.sort.entries, slots.count};
  FillShares none;
  const Runs runs = slots.InOrder(SortEntries(queue, listed, slots.sort, to.rows, none));
  const auto spread = [&](auto n) {
    constexpr int N = decltype(n)::value;
    const PickedSource<N> source = {slots.from, args.picks,
                                    static_cast<uint32_t>(args.list_length)};
    SumRuns(queue, runs, source, StoreSink<N>{to, nullptr});
  };
  const PackSizes sizes =
      PackSizes(slots.from).And(args.picks, sizeof(int32_t)).And(to).And(slots.partials);
  sizes.Has(4) ? spread(Count<4>{}) : spread(Count<1>{});
}

}  // namespace jaxlp::cuda
