// Pools bags on the CPU.
#include "cc/cpu/kernels.h"
#include "cc/rows/bags/cpu_walk.h"
#include "cc/rows/sums/cpu_quantized.h"

namespace jaxlp::cpu {
namespace {

using namespace rows;

// A shorter bag is summed by one thread, which saves waking the others twice.
constexpr int64_t kShortestSharedBag = 2048;

RangeSums RangesOf(const PoolArgs& args, const Feature& feature) {
  return RangeSums(args.AsRuns(), feature.first_entry, kShortestSharedBag);
}

template <typename Use>
void WithQuantizedChains(const PoolArgs& args, const SlotList& slots, Use use) {
  const Quantized& matrix = args.table.side.quantized;
  // Shorter runs would leave most of each vector empty.
  if (args.shrinks || matrix.run < Min(kLanes, matrix.width))
    return use(ChainSummerOf(DequantizedTerms(matrix, slots)));
  WithCode(matrix.codes.storage, [&](auto code) {
    using Code = decltype(code);
    if (matrix.HasZeroPoints())
      return use(CodeSummer<CodeChain<Code, true>, SlotList>(matrix, slots));
    use(CodeSummer<CodeChain<Code, false>, SlotList>(matrix, slots));
  });
}

// Calls `use(chains)` with what sums a feature's slots, in the lists that read this one's matrix.
template <typename Use>
void WithChains(const PoolArgs& args, const Feature& feature, int32_t list, Use use) {
  if (args.table.side.quantized.Exists())
    return WithQuantizedChains(args, SlotList(args, feature, list), use);
  WithType(args.table.side.dtype, [&](auto in) {
    using In = decltype(in);
    if (args.shrinks) return use(ChainSummerOf(ShrunkTerms<In>(args, feature, list)));
    if (args.table.stripes.bits > 0)
      return use(ChainSummerOf(SlotTerms<In, true>(args, feature, list)));
    use(ChainSummerOf(SlotTerms<In, false>(args, feature, list)));
  });
}

void PrepareLongBags(Pool& pool, const PoolArgs& args, const Feature& feature) {
  const BagFinder finder(args, feature);
  const RangeSums ranges = RangesOf(args, feature);
  const auto prepare = [&](int64_t begin, int64_t end) {
    for (int64_t slice = begin; slice < end; ++slice) {
      const Span slots = ranges.Slice(slice), bag = finder.Around(slots.begin).slots;
      if (bag.Length() < kShortestSharedBag || slots.begin < bag.begin || bag.end < slots.end)
        continue;
      WithChains(args, feature, slots.begin / feature.bags.length,
                 [&](const ChainSummer& chains) { ranges.PrepareSlice(chains, slice); });
    }
  };
  const int64_t length = ranges.SliceLength();
  ParallelFor(pool, feature.bags.Slots() / length, length * args.table.side.RowBytes(), prepare);
}

void Divide(const PoolArgs& args, const Feature& feature, const BagBatch& batch, float* sums) {
  const int64_t width = args.to.width;
  for (int k = 0; k < batch.count; ++k, sums += width) {
    if (feature.mode == Mode::kSum && batch.is_sound[k]) continue;
    const Span slots = batch.slots[k];
    const double measure = args.table.Measure(feature, slots.begin, slots.end, /*step=*/1);
    const Scale scale = batch.is_sound[k] ? ScaleOfBag(feature.mode, measure) : Scale{1, kNan};
    ForEachVector(0, width, [=](int64_t i, auto count) {
      Store(sums + i, scale.Times(Load(sums + i, count)), count);
    });
  }
}

// Shares out the bags, and stores what `fill(feature, batch, values)` makes of each batch.
template <typename Fill>
void StoreBatches(Pool& pool, const PoolArgs& args, Fill fill) {
  const StoreSink sink(args.to);
  const Batches batches(pool, args.to.width);
  const int64_t entry_bytes = args.table.side.RowBytes() + kCacheLine;
  ParallelFor(pool, args.entry_count, entry_bytes, [&](int64_t begin, int64_t end, int worker) {
    batches.With(worker, [&](float* values) {
      for (const Feature& feature : args.features) {
        const int64_t after = feature.first_entry + feature.Entries();
        if (end <= feature.first_entry || after <= begin) continue;
        BagFinder(args, feature).InBatches(begin, end, batches.Rows(), [&](const BagBatch& batch) {
          fill(feature, batch, values);
          sink.Write(batch.rows, batch.count, values);
        });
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
  const int32_t end = bag.slots.end;
  int32_t slot = bag.slots.begin;
  while (slot < end && terms.At(slot, column).weight == 0) ++slot;
  const float of_nothing = bag.is_sound ? 0 : kNan;
  for (int v = 0; v < kVectors; ++v) {
    largest[v] = Arithmetic::Splat(slot < end ? -kInfinity : of_nothing);
    places[v] = Ints{} + (slot < end ? slot - first_slot : -1);
  }
  for (; slot < end; ++slot) {
    terms.LookNearAhead(slot, column, kVectors * kLanes * sizeof(typename Terms::Element));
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

constexpr int kVectorsOfMaxima = 4;

template <typename T>
auto TermsOfMaxima(const PoolArgs& args, const Feature& feature, int32_t list) {
  if constexpr (std::is_same_v<T, AnyCode>) {
    return DequantizedTerms<SlotList, kVectorsOfMaxima>(args.table.side.quantized,
                                                        SlotList(args, feature, list));
  } else {
    return ShrunkTerms<T>(args, feature, list);
  }
}

template <typename T>
void MaxOfBags(const MaxArgs& args, const Feature& feature, const BagBatch& batch, float* values) {
  const auto terms = TermsOfMaxima<T>(args.pool, feature, batch.first_list);
  const int64_t width = args.pool.to.width;
  for (int k = 0; k < batch.count; ++k, values += width) {
    const Bag bag = {batch.slots[k], batch.is_sound[k]};
    const int32_t first_slot = batch.rows[k] / feature.bags.per_list * feature.bags.length;
    int32_t* picks = args.picks + batch.rows[k] * width;
    int64_t column = 0;
    for (; column + kVectorsOfMaxima * kLanes <= width; column += kVectorsOfMaxima * kLanes)
      MaxOfColumns<kVectorsOfMaxima>(terms, bag, first_slot, column, Whole{}, values, picks);
    for (; column + kLanes <= width; column += kLanes)
      MaxOfColumns<1>(terms, bag, first_slot, column, Whole{}, values, picks);
    if (const int rest = width - column; rest > 0)
      MaxOfColumns<1>(terms, bag, first_slot, column, rest, values, picks);
  }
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
  for (const Feature& feature : args.features) {
    if (BagFinder(args, feature).FindStarts() >= kShortestSharedBag)
      PrepareLongBags(pool, args, feature);
  }
  StoreBatches(pool, args, [&](const Feature& feature, const BagBatch& batch, float* sums) {
    const RangeSums ranges = RangesOf(args, feature);
    WithChains(args, feature, batch.first_list, [&](const ChainSummer& chains) {
      ranges.Sum(chains, batch.slots, batch.count, sums);
    });
    Divide(args, feature, batch, sums);
  });
}

template <Isa>
void Run(Pool& pool, const MaxArgs& args) {
  if (args.pool.to.width == 0) return;
  BagFinder(args.pool, args.pool.features[0]).FindStarts();
  StoreBatches(pool, args.pool, [&](const Feature& feature, const BagBatch& batch, float* values) {
    WithSourceType(args.pool.table.side,
                   [&](auto in) { MaxOfBags<decltype(in)>(args, feature, batch, values); });
  });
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
