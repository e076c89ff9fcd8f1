// Pools bags on CUDA. They become a list of entries, whose runs are summed like any others, so the
// work is balanced whatever the bags' lengths.
#include "cc/cuda/kernels.h"
#include "cc/rows/bags/cuda_list.h"
#include "cc/rows/sums/cuda_runs.h"

namespace jaxlp::cuda {
namespace {

using namespace rows;

// For entries whose source is a slot of one feature: its row, times its shrink if there are any.
template <typename T, int N>
struct SlotSource {
  static constexpr int kColumns = N;
  Table table;
  Feature feature;
  const Scale* shrinks;

  struct Loaded {
    Pack<T, N> pack;
    Scale shrink;

    __device__ Floats<N> Widen() const {
      Floats<N> values = pack.Widen();
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = shrink.Times(values[i]);
      return values;
    }
  };

  __device__ Loaded Load(Entry entry, uint32_t column) const {
    const uint32_t slot = entry.source;
    const int32_t id = __ldg(feature.ids + slot);
    if (!table.Names(id, feature.rows)) return {};
    const uint32_t list = table.side.IsStack() ? slot / feature.bags.length : 0;
    return {LoadFrom<T, N>(table.side, table.Row(feature, list, id), column),
            shrinks ? shrinks[slot] : Scale{1, 1}};
  }
};

// The largest term in each column, and the first entry to have it. See `Sum`.
template <int N>
struct Largest {
  static constexpr int kColumns = N;
  static constexpr int kWordsPerColumn = 2;
  // A rank is a slot plus this. The header of a bag that is not sound has rank 1, and nothing has
  // 0.
  static constexpr uint32_t kFirstSlotRank = 2;
  Floats<N> values;
  uint32_t ranks[N];

  // As it lies in the scratch, which is aligned only for N words.
  struct Halves {
    Pack<float, N> values, ranks;
  };

  __device__ void Take(int i, float value, uint32_t rank) {
    const bool is_nan = value != value, was_nan = values[i] != values[i];
    const bool ties = value == values[i] || (is_nan && was_nan);
    const bool wins = ties ? rank < ranks[i] : is_nan || value > values[i];
    if (rank != 0 && (ranks[i] == 0 || wins)) values[i] = value, ranks[i] = rank;
  }

  // The weight is 1, or 0 for padding, or NaN for a bad id or bag.
  __device__ void Add(const Floats<N>& term, Entry entry) {
    const uint32_t rank = entry.weight == 0 ? 0 : entry.source + kFirstSlotRank;
#pragma unroll
    for (int i = 0; i < N; ++i) Take(i, term[i] * entry.weight, rank);
  }

  __device__ void Merge(const Largest& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) Take(i, other.values[i], other.ranks[i]);
  }
  __device__ void Absorb(Largest& recent) { Merge(recent); }

  __device__ static Largest Load(const float* from) {
    using Half = Pack<float, N>;
    return BitCast<Largest>(Halves{Half::LoadWritable(from), Half::LoadWritable(from + N)});
  }
  __device__ void Store(float* to) const {
    const Halves halves = BitCast<Halves>(*this);
    halves.values.Store(to);
    halves.ranks.Store(to + N);
  }
};

template <int N>
struct MaxSink {
  using Total = Largest<N>;
  static constexpr int kResidentBlocks = 3;
  Side to;
  int32_t* picks;
  Bags bags;

  __device__ void Write(int32_t row, uint32_t column, const Total& total) const {
    const int64_t index = int64_t{row} * to.width + column;
    StoreRounded(to.dtype, to.data, index, total.values);
    const uint32_t first_rank = row / bags.per_list * bags.length + Total::kFirstSlotRank;
    Pack<float, N> places;
#pragma unroll
    for (int i = 0; i < N; ++i)
      places.words[i] = total.ranks[i] < first_rank ? ~0u : total.ranks[i] - first_rank;
    places.Store(reinterpret_cast<float*>(picks + index));
  }
};

struct BagWriter {
  int32_t* out;
  int32_t length;

  __device__ void Bag(uint32_t, uint32_t, int32_t, bool) const {}
  __device__ void Slot(uint32_t list, uint32_t k, uint32_t place, bool is_held) const {
    out[list * length + place] = is_held ? k : ~k;
  }
};

__global__ void __launch_bounds__(kThreads) LocateSlots(LocateArgs args, BagPlan plan) {
  WalkBags(args.bags, plan, blockIdx.x, BagWriter{args.out, args.bags.length});
}

Listing ListEntries(Queue& queue, const PoolArgs& args, bool by_slot) {
  const Listing listing = {args.table, args.entries, args.starts, args.scales, by_slot};
  const auto blocks_for = [](const Feature& feature, BagPlan plan) {
    if (feature.bags.offsets) return plan.Blocks(feature.bags.lists);
    return CeilDiv(feature.Entries(), kThreads);
  };
  InLaunches(args.features, blocks_for, [&](const LaunchFeatures& some, int64_t blocks) {
    queue.Launch(ListBags, blocks, kThreads, some, listing);
  });
  return listing;
}

// Returns null if no bag has a divisor.
const Scale* FindScales(Queue& queue, const PoolArgs& args, const Listing& listing) {
  bool divides = false;
  for (const Feature& feature : args.features) divides |= feature.mode != Mode::kSum;
  if (!divides) return nullptr;
  const auto blocks_for = [](const Feature& feature, BagPlan) {
    return CeilDiv(feature.bags.Count(), kDivisorsPerBlock);
  };
  InLaunches(args.features, blocks_for, [&](const LaunchFeatures& some, int64_t blocks) {
    queue.Launch(ScaleBags, blocks, kThreads, some, listing);
  });
  return args.scales;
}

// These threads hold more for each column, so they take at most four. `picks` may be null.
template <template <int> typename Sink, typename... Fields>
void SumFromSlots(Queue& queue, const PoolArgs& args, const int32_t* picks,
                  const Fields&... fields_of_sink) {
  const PackSizes sizes =
      PackSizes(args.table.side).And(args.to).And(picks, sizeof(int32_t)).And(args.partials);
  WithSourceAndPackSize<4>(args.table.side, sizes, [&](auto in, auto n) {
    constexpr int N = decltype(n)::value;
    const SlotSource<decltype(in), N> source = {args.table, args.features[0], args.shrinks};
    SumRuns(queue, args.AsRuns(), source, Sink<N>{fields_of_sink...});
  });
}

}  // namespace

const Scale* ListEntriesAndScales(Queue& queue, const PoolArgs& args) {
  return FindScales(queue, args, ListEntries(queue, args, /*by_slot=*/args.shrinks != nullptr));
}

void Run(Queue& queue, const PoolArgs& args) {
  if (args.to.width == 0) return;
  const Scale* scales = ListEntriesAndScales(queue, args);
  if (args.shrinks) return SumFromSlots<StoreSink>(queue, args, /*picks=*/nullptr, args.to, scales);
  StoreSums(queue, args.AsRuns(), args.table.side, args.to, scales);
}

void Run(Queue& queue, const MaxArgs& args) {
  const PoolArgs& pool = args.pool;
  if (pool.to.width == 0) return;
  ListEntries(queue, pool, /*by_slot=*/true);
  SumFromSlots<MaxSink>(queue, pool, args.picks, pool.to, args.picks, pool.features[0].bags);
}

void Run(Queue& queue, const LocateArgs& args) {
  const BagPlan plan = PlanBags(args.bags.per_list, args.bags.length);
  if (args.bags.length > 0)
    queue.Launch(LocateSlots, plan.Blocks(args.bags.lists), kThreads, args, plan);
}

}  // namespace jaxlp::cuda
