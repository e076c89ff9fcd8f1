// Pools bags on the CPU.
#include "cc/rows/cpu_bags.h"

#include "cc/cpu/kernels.h"

namespace jaxlp::cpu {
namespace {

using namespace rows;

// A shorter bag is summed by one thread, which saves waking the others twice.
constexpr int64_t kShortestSharedBag = 2048;

RangeSums RangesOf(const PoolArgs& args, const Feature& feature) {
  return RangeSums(args.AsRuns(), feature.first_entry, kShortestSharedBag);
}

template <typename Terms>
void PrepareLongBags(Pool& pool, const PoolArgs& args, const Feature& feature) {
  const BagFinder finder(args, feature);
  const RangeSums ranges = RangesOf(args, feature);
  const int64_t length = ranges.SliceLength();
  const auto prepare = [&](int64_t begin, int64_t end) {
    for (int64_t slice = begin; slice < end; ++slice) {
      const int64_t slot = slice * length;
      const Bag bag = finder.Around(slot);
      if (bag.end - bag.begin >= kShortestSharedBag && bag.begin <= slot &&
          slot + length <= bag.end)
        ranges.PrepareSlice(Terms(args, feature, slot / feature.bags.length), slice);
    }
  };
  ParallelFor(pool, feature.bags.Slots() / length, length * args.table.side.RowBytes(), prepare);
}

void Divide(const PoolArgs& args, const Feature& feature, Bag bag, float* sums) {
  const double measure = args.table.Measure(feature, bag.begin, bag.end, /*step=*/1);
  const Scale scale = bag.is_sound ? ScaleOfBag(feature.mode, measure) : Scale{1, kNan};
  ForEachVector(0, args.to.width, [=](int64_t i, auto count) {
    Store(sums + i, scale.Times(Load(sums + i, count)), count);
  });
}

// Pools the bags that begin in a range of entries, `batch` at a time.
template <typename Terms>
void SumBags(const PoolArgs& args, const Feature& feature, int64_t begin, int64_t end,
             const Sink& sink, int batch, float* sums) {
  const RangeSums ranges = RangesOf(args, feature);
  const int64_t width = args.to.width;
  int32_t rows[Batches::kMostRows];
  int count = 0;
  const auto sum_bag = [&](const Terms& terms, Bag bag, int32_t row) {
    ranges.Sum(terms, bag.begin, bag.end, sums + count * width);
    if (feature.mode != Mode::kSum || !bag.is_sound)
      Divide(args, feature, bag, sums + count * width);
    rows[count++] = row;
    if (count < batch) return;
    sink.Write(rows, count, sums);
    count = 0;
  };
  BagFinder(args, feature).ForEach<Terms>(args, begin, end, sum_bag);
  sink.Write(rows, count, sums);
}

template <typename Terms>
void PoolFeatures(Pool& pool, const PoolArgs& args) {
  for (const Feature& feature : args.features) {
    if (BagFinder(args, feature).FindStarts() >= kShortestSharedBag && feature.bags.Count() > 0)
      PrepareLongBags<Terms>(pool, args, feature);
  }
  const StoreSink sink(args.to);
  const Batches batches(pool, args.to.width);
  const int64_t entry_bytes = args.table.side.RowBytes() + kCacheLine;
  ParallelFor(pool, args.entry_count, entry_bytes, [&](int64_t begin, int64_t end, int worker) {
    batches.With(worker, [&](float* sums) {
      for (const Feature& feature : args.features) {
        const int64_t after = feature.first_entry + feature.bags.lists * feature.EntriesPerList();
        if (feature.first_entry < end && begin < after)
          SumBags<Terms>(args, feature, begin, end, sink, batches.Rows(), sums);
      }
    });
  });
}

// Over as many columns as registers hold. `first_slot` is that of the bag's list.
template <int kVectors, typename Terms, typename Count>
JAXLP_INLINE void MaxOfColumns(const Terms& terms, Bag bag, int32_t first_slot, int64_t column,
                               Count count, float* values, int32_t* picks) {
  Vec largest[kVectors];
  Ints places[kVectors];
  int32_t slot = bag.begin;
  while (slot < bag.end && terms.At(slot, column).weight == 0) ++slot;
  const float of_nothing = bag.is_sound ? 0 : kNan;
  for (int v = 0; v < kVectors; ++v) {
    largest[v] = Arithmetic::Splat(slot < bag.end ? -kInfinity : of_nothing);
    places[v] = Ints{} + (slot < bag.end ? slot - first_slot : -1);
  }
  for (; slot < bag.end; ++slot) {
    PrefetchSpan(terms.Upcoming(slot, column), kVectors * kLanes * sizeof(typename Terms::Element));
    auto term = terms.At(slot, column);
    if (term.weight == 0) continue;
    term.shrink.factor *= term.weight;  // Which is 1, or NaN for a bad id.
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Vec value = term.Load(v * kLanes, count);
      const Ints is_larger = ~(value <= largest[v]) & (largest[v] == largest[v]);
      largest[v] = is_larger ? value : largest[v];
      places[v] = is_larger ? Ints{} + (slot - first_slot) : places[v];
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    Store(values + column + v * kLanes, largest[v], count);
    memcpy(picks + column + v * kLanes, &places[v], count * sizeof(int32_t));
  }
}

template <typename Terms>
void MaxOfBags(const MaxArgs& args, int64_t begin, int64_t end, const Sink& sink, float* values) {
  const Feature& feature = args.pool.features[0];
  const int64_t width = args.pool.to.width;
  const auto max_of_bag = [&](const Terms& terms, Bag bag, int32_t row) {
    const int32_t first_slot = row / feature.bags.per_list * feature.bags.length;
    int32_t* picks = args.picks + row * width;
    int64_t column = 0;
    for (; column + 4 * kLanes <= width; column += 4 * kLanes)
      MaxOfColumns<4>(terms, bag, first_slot, column, Whole{}, values, picks);
    ForEachVector(column, width, [&](int64_t i, auto count) {
      MaxOfColumns<1>(terms, bag, first_slot, i, count, values, picks);
    });
    sink.Write(&row, 1, values);
  };
  BagFinder(args.pool, feature).ForEach<Terms>(args.pool, begin, end, max_of_bag);
}

void LocateInList(const Bags& bags, const int32_t* offsets, int32_t* out) {
  int32_t start = 0, slot = 0;
  for (int32_t k = 0; k < bags.per_list; ++k) {
    start = Max(start, bags.Reach(offsets[k]));
    for (; slot < start; ++slot) out[slot] = ~Max(k - 1, 0);
    if (!bags.IsSound({offsets[k], offsets[k + 1]}, start)) continue;
    for (const int32_t end = offsets[k + 1]; slot < end; ++slot) out[slot] = k;
  }
  for (; slot < bags.length; ++slot) out[slot] = ~Max(bags.per_list - 1, 0);
}

}  // namespace

template <Isa>
void Run(Pool& pool, const PoolArgs& args) {
  if (args.to.width == 0) return;
  WithType(args.table.side.dtype, [&](auto in) {
    if (args.shrinks) return PoolFeatures<ShrunkTerms<decltype(in)>>(pool, args);
    if (args.table.stripes.bits > 0) return PoolFeatures<SlotTerms<decltype(in), true>>(pool, args);
    PoolFeatures<SlotTerms<decltype(in), false>>(pool, args);
  });
}

template <Isa>
void Run(Pool& pool, const MaxArgs& args) {
  const Side& table = args.pool.table.side;
  if (table.width == 0) return;
  BagFinder(args.pool, args.pool.features[0]).FindStarts();
  const StoreSink sink(args.pool.to);
  const Batches batches(pool, table.width);
  const auto run = [&](int64_t begin, int64_t end, int worker) {
    batches.With(worker, [&](float* values) {
      WithType(table.dtype, [&](auto in) {
        MaxOfBags<ShrunkTerms<decltype(in)>>(args, begin, end, sink, values);
      });
    });
  };
  ParallelFor(pool, args.pool.entry_count, table.RowBytes() + kCacheLine, run);
}

template <Isa>
void Run(Pool& pool, const LocateArgs& args) {
  const Bags& bags = args.bags;
  ParallelFor(pool, bags.lists, bags.length * sizeof(int32_t), [&](int64_t begin, int64_t end) {
    for (int64_t list = begin; list < end; ++list)
      LocateInList(bags, bags.OffsetsOf(list), args.out + list * bags.length);
  });
}

template void Run<kIsa>(Pool&, const PoolArgs&);
template void Run<kIsa>(Pool&, const MaxArgs&);
template void Run<kIsa>(Pool&, const LocateArgs&);

}  // namespace jaxlp::cpu
