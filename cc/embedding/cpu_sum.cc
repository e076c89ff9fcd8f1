// Sums of rows on the CPU.
#include "cc/cpu/convert.h"
#include "cc/cpu/kernels.h"
#include "cc/cpu/memory.h"
#include "cc/embedding/cpu_sort.h"
#include "cc/embedding/math.h"

namespace jaxlp::cpu {
namespace {

using namespace embedding;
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

// Slices that lie well inside one run are summed first, in parallel, which spreads a frequent id or
// a huge bag over all cores. Then each row is written once, from its entries and those sums.
template <typename In, typename Out>
class RowSums {
 public:
  RowSums(const SumArgs& args, const Entry* entries)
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
                    if (entries_[first].row != entries_[last].row || entries_[first].row == rows)
                      continue;
                    SumRun(first, last + 1, /*use_partials=*/false,
                           [&](int64_t column, Vec sum, auto count) {
                             Store(Partial(slice) + column, sum, count);
                           });
                  }
                });
    // The work is the list of entries, with each row before its own if all rows are written.
    const auto row_at = [&](int64_t item) -> int64_t {
      if (args_.accumulate) return item < count_ ? entries_[item].row : rows;
      return Bisect(0, rows, [&](int64_t row) { return row + FirstEntry(row) >= item; });
    };
    ParallelFor(pool, count_ + (args_.accumulate ? 0 : rows), args_.to.RowBytes() + kCacheLine,
                [&](int64_t begin, int64_t end) { WriteRows(row_at(begin), row_at(end)); });
  }

 private:
  static constexpr int32_t kShortestSlice = 256;
  // Columns whose f32 sums stay in L1.
  static constexpr int64_t kChunk = 4096;

  int64_t FirstEntry(int64_t row) const {
    return Bisect(0, count_, [&](int64_t i) { return entries_[i].row >= row; });
  }
  float* Partial(int64_t slice) const { return args_.partials + slice * width_; }
  Entry Upcoming(int64_t i) const { return entries_[Min(i + ahead_, count_ - 1)]; }

  void WriteRows(int64_t row, int64_t end_row) const {
    for (int64_t begin = FirstEntry(row), end = begin; row < end_row; begin = end, ++row) {
      const int64_t next = begin < count_ ? Min<int64_t>(entries_[begin].row, end_row) : end_row;
      if (!args_.accumulate && row < next)
        memset(args_.to.At<Out>(row), 0, (next - row) * args_.to.RowBytes());
      if ((row = next) == end_row) return;
      while (end < count_ && entries_[end].row == row) ++end;
      WriteRow(row, begin, end);
    }
  }

  JAXLP_INLINE void WriteRow(int64_t row, int64_t begin, int64_t end) const {
    Out* to = args_.to.At<Out>(row);
    if (!args_.accumulate) {
      return SumRun(begin, end, true,
                    [&](int64_t i, Vec sum, auto count) { Store(to + i, sum, count); });
    }
    PrefetchSpan(args_.to.At<Out>(Upcoming(end - 1).row), Min<int64_t>(args_.to.RowBytes(), 256));
    if (!args_.seeds) {
      return SumRun(begin, end, true, [&](int64_t i, Vec sum, auto count) {
        Store(to + i, Load(to + i, count) + sum, count);
      });
    }
    const Noise noise(args_, row);
    SumRun(begin, end, true, [&](int64_t i, Vec sum, auto count) {
      const Words bits = noise.At(Words(LaneIndex()) + static_cast<uint32_t>(i));
      Store(to + i, RoundStochastically<M, Out>(Load(to + i, count) + sum, bits), count);
    });
  }

  // Calls `finish(column, sum, count)` for each vector of the sum of entries [begin, end).
  template <typename Finish>
  JAXLP_INLINE void SumRun(int64_t begin, int64_t end, bool use_partials, Finish finish) const {
    alignas(Vec) float sum[kChunk];
    const Side from = args_.from;
    const bool has_slices = use_partials && end - begin >= slice_length_;
    for (int64_t column = 0; column < width_; column += kChunk) {
      const int64_t length = Min(kChunk, width_ - column);
      for (int64_t i = begin; i < end; ++i) {
        const bool first = i == begin;
        const In* upcoming = from.At<In>(Max(Upcoming(i).source, 0)) + column;
        const auto add = [&](float weight, auto term) {
          ForEachVector(0, length, [&](int64_t j, auto count) {
            Prefetch(upcoming + j);
            Store(sum + j, M::Fma(M::Splat(weight), term(j, count), first ? Vec{} : Load(sum + j)));
          });
        };
        if (has_slices && i + slice_length_ <= end && i % slice_length_ == 0) {
          const float* partial = Partial(i / slice_length_) + column;
          add(1, [&](int64_t j, auto count) { return Load(partial + j, count); });
          i += slice_length_ - 1;
        } else if (const Entry entry = entries_[i]; entry.source >= 0) {
          const In* values = from.At<In>(entry.source) + column;
          add(entry.weight, [&](int64_t j, auto count) { return Load(values + j, count); });
        } else {
          add(entry.weight, [](int64_t, auto) { return Vec{}; });
        }
      }
      ForEachVector(0, length,
                    [&](int64_t j, auto count) { finish(column + j, Load(sum + j), count); });
    }
  }

  const SumArgs& args_;
  const Entry* entries_;
  int64_t count_, width_, slice_length_, ahead_;
};

}  // namespace

template <Isa>
void Run(Pool& pool, const SumArgs& args) {
  const int64_t bytes = args.to.rows * args.to.RowBytes();
  if (bytes == 0) return;
  if (!args.accumulate) AdviseHugePages(args.to.data, bytes);
  const Entry* entries = SortEntries(pool, args.sort, args.slots, args.to.rows,
                                     [args](int32_t slot) { return args.EntryAt(slot); });
  WithTypes(args.from.dtype, args.to.dtype, [&](auto in, auto out) {
    RowSums<decltype(in), decltype(out)>(args, entries).Run(pool);
  });
}

template void Run<kIsa>(Pool&, const SumArgs&);

}  // namespace jaxlp::cpu
