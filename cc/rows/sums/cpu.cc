// Sums of rows by id on the CPU.
#include "cc/rows/sort/cpu.h"

#include "cc/cpu/kernels.h"
#include "cc/rows/math.h"
#include "cc/rows/sums/cpu_quantized.h"
#include "cc/rows/sums/cpu_runs.h"

namespace jaxlp::cpu {
namespace {

using namespace rows;

// Adds `sum_at(column, count)` to each vector of a row.
template <typename Out, typename SumAt>
JAXLP_INLINE void AddToRow(const Side& matrices, const int32_t* seeds, int32_t row, SumAt sum_at) {
  Out* const to = matrices.At<Out>(row);
  const auto add = [&](auto round) {
    StoreEach(to, matrices.width, [&](int64_t i, auto count) {
      return round(Load(to + i, count) + sum_at(i, count), i);
    });
  };
  if (!seeds || std::is_same_v<Out, float>) return add([](Vec total, int64_t) { return total; });
  add([noise = Noise::InStack(seeds, matrices, row)](Vec total, uint32_t column) {
    return RoundStochastically<Arithmetic, Out>(total, noise.At(Words(LaneIndex()) + column));
  });
}

// Adds the sums to the rows of a matrix.
class AddSink final : public Sink {
 public:
  explicit AddSink(const AddArgs& args) : to_(args.slots.to), seeds_(args.seeds) {}

  void Expect(const int32_t* rows, int count) const override {
    for (int k = 0; k < count; ++k) PrefetchRow(to_, rows[k]);
  }

  void Write(const int32_t* rows, int count, const float* sums) const override {
    WithType(to_.dtype, [&](auto out) {
      for (int k = 0; k < count; ++k, sums += to_.width) {
        AddToRow<decltype(out)>(to_, seeds_, rows[k],
                                [=](int64_t i, auto count) { return Load(sums + i, count); });
      }
    });
  }

 private:
  Side to_;
  const int32_t* seeds_;
};

// Whether each slot adds a row as it is, to a row of its own. The rows of `take_rows` do.
bool NeedsNoSums(const Slots& slots) {
  const bool may_lack_sources = slots.from.ids || slots.from.RowInMatrix(0) < 0;
  if (may_lack_sources || slots.weights) return false;
  for (int32_t slot = 0, last = -1; slot < slots.count; ++slot) {
    const int32_t row = slots.to.Row(slot);
    if (0 <= row && row <= last) return false;
    last = Max(last, row);
  }
  return true;
}

// One loop keeps memory busy while it computes, which a sum and then a sink cannot.
template <typename In, typename Out>
void AddEachSlot(const AddArgs args, int32_t begin, int32_t end) {
  const Side &from = args.slots.from, &to = args.slots.to;
  const int64_t ahead = RowsAhead(to.RowBytes());
  for (int32_t slot = begin; slot < end; ++slot) {
    const int32_t later = Min<int64_t>(slot + ahead, end - 1);
    if (const int32_t row = to.Row(later); row >= 0) {
      PrefetchRow(to, row);
      PrefetchRow(from, from.Row(later));
    }
    const int32_t row = to.Row(slot);
    if (row < 0) continue;
    const In* const values = from.At<In>(from.Row(slot));
    // A sum starts from 0, which takes the sign off a zero.
    AddToRow<Out>(to, args.seeds, row,
                  [=](int64_t i, auto count) { return Load(values + i, count) + 0.0f; });
  }
}

// Entries whose source is a slot, as the `Terms` of cpu_chains.h.
class PickedTerms {
 public:
  using Element = float;

  struct Picked : Term<float> {
    const int32_t* picks;
    int32_t place;

    template <typename Count>
    JAXLP_INLINE Vec Load(int64_t offset, Count count) const {
      const Ints places = Ints(cpu::Load(reinterpret_cast<const float*>(picks) + offset, count));
      return places == place ? Term<float>::Load(offset, count) : Vec{};
    }
  };

  PickedTerms(const SpreadArgs& args, const Entry* entries) : args_(args), entries_(entries) {}

  JAXLP_INLINE void LookAhead(int64_t i, int64_t column, int64_t bytes) const {
    const Picked term = At(Min<int64_t>(i + kAhead, args_.slots.count - 1), column);
    PrefetchSpan(term.picks, bytes);
    PrefetchSpan(term.values, bytes);
  }

  JAXLP_INLINE Picked At(int64_t i, int64_t column) const {
    const int32_t slot = entries_[i].source;
    if (slot < 0) return {{kZeros<float>, 0}, kZeros<int32_t>, 0};
    const Side& from = args_.slots.from;
    const int64_t index = int64_t{from.Row(slot)} * from.width + column;
    return {{from.At<float>(0) + index, entries_[i].weight},
            args_.picks + index,
            slot % args_.list_length};
  }

 private:
  static constexpr int kAhead = 8;

  const SpreadArgs& args_;
  const Entry* entries_;
};

// Entries as the `List` of cpu_quantized.h.
struct EntryList {
  const Entry* entries;
  int64_t last;

  JAXLP_INLINE Entry At(int64_t i) const { return entries[i]; }
  JAXLP_INLINE int32_t SomeRowFor(int64_t i) const { return Max(entries[Min(i, last)].source, 0); }
  JAXLP_INLINE Scale ShrinkAt(int64_t) const { return {1, 1}; }
};

// The sort finds out by itself whether the slots ascend.
void SumSlots(Pool& pool, const Slots& slots, const Sink& sink) {
  if (slots.to.rows * slots.to.RowBytes() == 0) return;
  const Entry* entries = SortEntries(pool, slots.sort, slots.count,
                                     [slots](int32_t slot) { return slots.EntryAt(slot); });
  if (slots.from.quantized.Exists()) {
    const DequantizedTerms terms(slots.from.quantized, EntryList{entries, slots.count - 1});
    return SumChainsOfRuns(pool, slots.InOrder(entries), ChainSummerOf(terms), sink);
  }
  WithType(slots.from.dtype, [&](auto in) {
    using In = decltype(in);
    const MatrixSource<In> source = {slots.from.At<In>(0), slots.from.width};
    SumRuns(pool, slots.InOrder(entries), source, sink);
  });
}

}  // namespace

template <Isa>
void Run(Pool& pool, const SumArgs& args) {
  SumSlots(pool, args.slots, StoreSink(args.slots.to));
}

template <Isa>
void Run(Pool& pool, const AddArgs& args) {
  const Slots& slots = args.slots;
  if (!NeedsNoSums(slots)) return SumSlots(pool, slots, AddSink(args));
  WithTypes(slots.from.dtype, slots.to.dtype, [&](auto in, auto out) {
    ParallelFor(pool, slots.count, slots.to.RowBytes() + kCacheLine,
                [&](int64_t begin, int64_t end) {
                  AddEachSlot<decltype(in), decltype(out)>(args, begin, end);
                });
  });
}

template <Isa>
void Run(Pool& pool, const SpreadArgs& args) {
  const Slots& slots = args.slots;
  if (slots.to.rows * slots.to.RowBytes() == 0) return;
  const Entry* entries = SortEntries(pool, slots.sort, slots.count,
                                     [args](int32_t slot) { return args.EntryAt(slot); });
  const ChainSummerOf chains(PickedTerms{args, entries});
  SumChainsOfRuns(pool, slots.InOrder(entries), chains, StoreSink(slots.to));
}

template void Run<kIsa>(Pool&, const SpreadArgs&);
template void Run<kIsa>(Pool&, const SumArgs&);
template void Run<kIsa>(Pool&, const AddArgs&);

}  // namespace jaxlp::cpu
