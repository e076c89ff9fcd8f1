// Sums of rows on the CPU.
#include "cc/base/long_sum.h"
#include "cc/cpu/convert.h"
#include "cc/cpu/kernels.h"
#include "cc/cpu/memory.h"
#include "cc/rows/cpu_sort.h"
#include "cc/rows/math.h"

namespace jaxlp::cpu {
namespace {

using namespace rows;
using M = Arithmetic;

// The first index in [begin, end) at which `reached` holds, or `end`.
template <typename Predicate>
int64_t Bisect(int64_t begin, int64_t end, Predicate reached) {
  while (begin < end) {
    const int64_t middle = (begin + end) / 2;
    reached(middle) ? end = middle : begin = middle + 1;
  }
  return begin;
}

// Rounds the sums of some of a row's columns into it.
template <typename Out>
JAXLP_INLINE void Finish(const SumArgs& args, int64_t row, int64_t column, int64_t length,
                         const float* sums) {
  Out* to = args.to.At<Out>(row) + column;
  const auto store = [&](auto value_at) {
    ForEachVector(0, length,
                  [&](int64_t i, auto count) { Store(to + i, value_at(i, count), count); });
  };
  if (!args.accumulate) return store([&](int64_t i, auto count) { return Load(sums + i, count); });
  const auto total = [&](int64_t i, auto count) {
    return Load(to + i, count) + Load(sums + i, count);
  };
  if (!args.seeds) return store(total);
  store([&, noise = Noise(args, row)](int64_t i, auto count) {
    return RoundStochastically<M, Out>(
        total(i, count), noise.At(Words(LaneIndex()) + static_cast<uint32_t>(column + i)));
  });
}

// The entries in the order of their rows: from a sort, or straight from slots that have that order.
struct SortedEntries {
  const Entry* entries;

  JAXLP_INLINE int32_t Row(int64_t i) const { return entries[i].row; }
  JAXLP_INLINE int32_t Source(int64_t i) const { return entries[i].source; }
  JAXLP_INLINE float Weight(int64_t i, int32_t) const { return entries[i].weight; }
};

struct AscendingSlots {
  SumArgs args;

  JAXLP_INLINE int32_t Row(int64_t i) const { return args.Target(i); }
  JAXLP_INLINE int32_t Source(int64_t i) const { return args.from.Row(i); }
  JAXLP_INLINE float Weight(int64_t i, int32_t source) const { return args.Weight(i, source); }
};

// Slices that lie well inside one run are summed first, in parallel, which spreads a frequent id or
// a huge bag over all cores. Then each row is written once, from its entries and those sums.
template <typename In, typename Entries>
class RowSums {
 public:
  RowSums(const SumArgs& args, Entries entries)
      : args_(args),
        entries_(entries),
        count_(args.slots),
        width_(args.to.width),
        slice_length_(Max(args.SliceLength(), kShortestSlice)),
        ahead_(RowsAhead(args.from.RowBytes())) {}

  void Run(Pool& pool) const {
    const int64_t rows = args_.to.rows;
    ParallelFor(pool, count_ / slice_length_, slice_length_ * args_.from.RowBytes(),
                [&](int64_t begin, int64_t end) {
                  for (int64_t slice = begin; slice < end; ++slice) {
                    const int64_t first = slice * slice_length_, last = first + slice_length_ - 1;
                    if (entries_.Row(first) != entries_.Row(last) || entries_.Row(first) == rows)
                      continue;
                    for (int64_t column = 0; column < width_; column += kChunk) {
                      SumLongRun(first, last + 1, /*use_partials=*/false, column,
                                 Min(kChunk, width_ - column), Partial(slice) + column);
                    }
                  }
                });
    // The work is the list of entries, with each row before its own if all rows are written.
    const auto row_at = [&](int64_t item) -> int64_t {
      if (args_.accumulate) return item < count_ ? entries_.Row(item) : rows;
      return Bisect(0, rows, [&](int64_t row) { return row + FirstEntry(row) >= item; });
    };
    WithType(args_.to.dtype, [&](auto out) {
      ParallelFor(pool, count_ + (args_.accumulate ? 0 : rows), args_.to.RowBytes() + kCacheLine,
                  [&](int64_t begin, int64_t end) {
                    WriteRows<decltype(out)>(row_at(begin), row_at(end));
                  });
    });
  }

 private:
  static constexpr int32_t kShortestSlice = 256;
  // Columns whose f32 sums wait in L1 to be rounded.
  static constexpr int64_t kChunk = 4096;

  float* Partial(int64_t slice) const { return args_.partials + slice * width_; }

  int64_t FirstEntry(int64_t row) const {
    return Bisect(0, count_, [&](int64_t i) { return entries_.Row(i) >= row; });
  }

  // Takes steps that double, so that a long run costs few.
  JAXLP_INLINE int64_t EndOfRun(int64_t begin, int64_t row) const {
    const auto past = [&](int64_t i) { return entries_.Row(i) != row; };
    int64_t step = 1;
    for (; begin + step < count_ && !past(begin + step); step *= 2) begin += step;
    return Bisect(begin + 1, Min(begin + step, count_), past);
  }

  template <typename Out>
  void WriteRows(int64_t row, int64_t end_row) const {
    alignas(Vec) float sums[kChunk];
    for (int64_t begin = FirstEntry(row), end; row < end_row; begin = end, ++row) {
      const int64_t next = begin < count_ ? Min<int64_t>(entries_.Row(begin), end_row) : end_row;
      if (!args_.accumulate && row < next)
        memset(args_.to.At<Out>(row), 0, (next - row) * args_.to.RowBytes());
      if ((row = next) == end_row) return;
      end = EndOfRun(begin, row);
      if (args_.accumulate) {
        PrefetchSpan(args_.to.At<Out>(entries_.Row(Min(end + ahead_, count_ - 1))),
                     Min<int64_t>(args_.to.RowBytes(), 256));
      }
      for (int64_t column = 0; column < width_; column += kChunk) {
        const int64_t length = Min(kChunk, width_ - column);
        if (end - begin <= kLongestChain) {
          SumChain(begin, end, column, length, sums);
        } else {
          SumLongRun(begin, end, /*use_partials=*/true, column, length, sums);
        }
        Finish<Out>(args_, row, column, length, sums);
      }
    }
  }

  // Adds up entries [begin, end) over at most a chunk of columns, in pieces: short chains and, with
  // `use_partials`, whole slices.
  void SumLongRun(int64_t begin, int64_t end, bool use_partials, int64_t column, int64_t length,
                  float* sums) const {
    Vec totals[kChunk / kLanes];
    Vec recent[kChunk / kLanes];
    for (int64_t v = 0; v < CeilDiv(length, kLanes); ++v) totals[v] = recent[v] = Vec{};
    const auto add = [&](const float* piece) {
      ForEachVector(0, length, [&](int64_t i, auto count) {
        recent[i / kLanes] += Load(piece + i, count);
        Carry(totals[i / kLanes], recent[i / kLanes]);
      });
    };
    for (int64_t first = begin, next; first < end; first = next) {
      const int64_t slice = first / slice_length_;
      next = Min((slice + 1) * slice_length_, end);
      if (use_partials && next - first == slice_length_) {
        add(Partial(slice) + column);
      } else {
        next = Min(next, first + kLongestChain);
        SumChain(first, next, column, length, sums);
        add(sums);
      }
    }
    ForEachVector(0, length,
                  [&](int64_t i, auto count) { Store(sums + i, totals[i / kLanes], count); });
  }

  // Adds entries [begin, end) one after another, over as many columns at a time as registers hold.
  JAXLP_INLINE void SumChain(int64_t begin, int64_t end, int64_t column, int64_t length,
                             float* sums) const {
    int64_t done = 0;
    const auto take = [&](auto vectors) {
      for (; done + vectors * kLanes <= length; done += vectors * kLanes) {
        SumColumns<vectors>(begin, end, column + done, Whole{}, sums + done);
      }
    };
    take(std::integral_constant<int, 8>{});
    take(std::integral_constant<int, 4>{});
    take(std::integral_constant<int, 1>{});
    if (done < length)
      SumColumns<1>(begin, end, column + done, static_cast<int>(length - done), sums + done);
  }

  template <int kVectors, typename Count>
  JAXLP_INLINE void SumColumns(int64_t begin, int64_t end, int64_t column, Count count,
                               float* out) const {
    const In* matrix = args_.from.At<In>(0) + column;
    Vec sums[kVectors] = {};
    static constexpr In kZeros[kVectors * kLanes] = {};
    for (int64_t i = begin; i < end; ++i) {
      const int64_t upcoming = entries_.Source(Min(i + ahead_, count_ - 1));
      PrefetchSpan(matrix + Max<int64_t>(upcoming, 0) * width_, kVectors * kLanes * sizeof(In));
      const int32_t source = entries_.Source(i);
      const Vec weight = M::Splat(entries_.Weight(i, source));
      const In* values = source >= 0 ? matrix + source * width_ : kZeros;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        sums[v] = M::Fma(weight, Load(values + v * kLanes, count), sums[v]);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) Store(out + v * kLanes, sums[v], count);
  }

  const SumArgs& args_;
  Entries entries_;
  int64_t count_, width_, slice_length_, ahead_;
};

}  // namespace

template <Isa>
void Run(Pool& pool, const SumArgs& args) {
  const int64_t bytes = args.to.rows * args.to.RowBytes();
  if (bytes == 0) return;
  if (!args.accumulate) AdviseHugePages(args.to.data, bytes);
  const auto run = [&](auto entries) {
    WithType(args.from.dtype,
             [&](auto in) { RowSums<decltype(in), decltype(entries)>(args, entries).Run(pool); });
  };
  if (args.ascending) return run(AscendingSlots{args});
  run(SortedEntries{SortEntries(pool, args.sort, args.slots, args.to.rows,
                                [args](int32_t slot) { return args.EntryAt(slot); })});
}

template void Run<kIsa>(Pool&, const SumArgs&);

}  // namespace jaxlp::cpu
