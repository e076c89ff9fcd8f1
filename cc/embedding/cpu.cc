// The embedding lookup and its transpose on the CPU.
#include "cc/cpu/convert.h"
#include "cc/cpu/kernels.h"
#include "cc/cpu/memory.h"

namespace jaxlp::cpu {
namespace {

using namespace embedding;

// Rows lie at random addresses, which the hardware cannot predict.
constexpr int kRowsAhead = 4;
constexpr int64_t kPrefetchBytes = 512;
// What a row costs apart from its columns, in bytes moved.
constexpr int kRowOverhead = 64;

template <typename In, typename Out>
void GatherRows(const GatherArgs& args, int64_t begin, int64_t end) {
  const Lookup lookup = args.lookup;
  const int64_t width = lookup.width;
  const In* table = static_cast<const In*>(args.table);
  for (int64_t position = begin; position < end; ++position) {
    const int32_t ahead = lookup.Source(Min(position + kRowsAhead, end - 1), args.linear);
    if (ahead >= 0)
      PrefetchSpan(table + ahead * width, Min<int64_t>(width * sizeof(In), kPrefetchBytes));

    Out* to = static_cast<Out*>(args.out) + position * width;
    const int32_t source = lookup.Source(position, args.linear);
    if (source < 0) {
      const Vec filler = Arithmetic::Splat(source == kNans ? kNan : 0);
      ForEachVector(0, width, [&](int64_t i, auto count) { Store(to + i, filler, count); });
    } else if (const In* from = table + source * width; std::is_same_v<In, Out>) {
      memcpy(to, from, width * sizeof(In));
    } else {
      ForEachVector(0, width,
                    [&](int64_t i, auto count) { Store(to + i, Load(from + i, count), count); });
    }
  }
}

// A stable radix sort by row. Tiles are counted and placed in parallel.
const Entry* SortEntries(Pool& pool, const ScatterArgs& args) {
  const int64_t count = args.lookup.count;
  const int64_t length = Max<int64_t>(CeilDiv(count, kMaxSortTiles), 32768),
                tiles = CeilDiv(count, length);
  Entry *from = args.entries, *to = from + count;
  const auto for_each_tile = [&](auto visit) {
    ParallelFor(pool, tiles, length * sizeof(Entry), [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        visit(args.digit_counts + tile * kDigits, tile * length, Min((tile + 1) * length, count));
      }
    });
  };
  for (int pass = 0; pass < args.SortPasses(); ++pass) {
    for_each_tile([&](int32_t* counts, int32_t begin, int32_t end) {
      memset(counts, 0, kDigits * sizeof(int32_t));
      for (int32_t i = begin; i < end; ++i) {
        if (pass == 0) from[i] = {args.lookup.Target(i), i};
        ++counts[DigitOf(from[i], pass)];
      }
    });
    int32_t slot = 0;
    for (int digit = 0; digit < kDigits; ++digit) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        int32_t& counter = args.digit_counts[tile * kDigits + digit];
        slot += counter;
        counter = slot - counter;
      }
    }
    for_each_tile([&](int32_t* slots, int32_t begin, int32_t end) {
      for (int32_t i = begin; i < end; ++i) to[slots[DigitOf(from[i], pass)]++] = from[i];
    });
    Entry* const sorted = to;
    to = from, from = sorted;
  }
  return from;
}

// The first index in [begin, end) at which `reached` holds, or `end`.
template <typename Predicate>
int64_t Bisect(int64_t begin, int64_t end, Predicate reached) {
  while (begin < end) {
    const int64_t middle = (begin + end) / 2;
    reached(middle) ? end = middle : begin = middle + 1;
  }
  return begin;
}

// Slices that hold a single row are summed first, in parallel, which spreads a frequent id over all
// cores. Then each row of the table is written once, from its entries and those sums.
template <typename In, typename Out>
class Scatter {
 public:
  Scatter(const ScatterArgs& args, const Entry* entries)
      : args_(args),
        entries_(entries),
        count_(args.lookup.count),
        width_(args.lookup.width),
        slice_length_(args.SliceLength()) {}

  void Run(Pool& pool) const {
    ParallelFor(pool, count_ / slice_length_, slice_length_ * width_ * sizeof(In),
                [&](int64_t begin, int64_t end) {
                  for (int64_t slice = begin; slice < end; ++slice) {
                    const int64_t first = slice * slice_length_, last = first + slice_length_ - 1;
                    if (entries_[first].row == entries_[last].row &&
                        entries_[first].row < args_.lookup.rows) {
                      SumRun(first, last + 1, /*use_partials=*/false, Partial(slice));
                    }
                  }
                });
    // The work is a list of all rows, each followed by its entries.
    const int64_t rows = args_.lookup.rows;
    const auto row_at = [&](int64_t item) {
      return Bisect(0, rows, [&](int64_t row) { return row + FirstEntry(row) >= item; });
    };
    ParallelFor(pool, rows + count_, width_ * sizeof(Out) + kRowOverhead,
                [&](int64_t begin, int64_t end) { WriteRows(row_at(begin), row_at(end)); });
  }

 private:
  // Columns whose f32 sums stay in L1.
  static constexpr int64_t kChunk = 4096;

  int64_t FirstEntry(int64_t row) const {
    return Bisect(0, count_, [&](int64_t i) { return entries_[i].row >= row; });
  }
  float* Partial(int64_t slice) const { return args_.partials + slice * width_; }
  const In* Update(int64_t i) const {
    return static_cast<const In*>(args_.updates) + entries_[i].position * width_;
  }

  void WriteRows(int64_t row, int64_t end_row) const {
    Out* table = static_cast<Out*>(args_.table);
    for (int64_t begin = FirstEntry(row), end = begin; row < end_row; begin = end, ++row) {
      const int64_t next = begin < count_ ? Min<int64_t>(entries_[begin].row, end_row) : end_row;
      memset(table + row * width_, 0, (next - row) * width_ * sizeof(Out));
      if ((row = next) == end_row) return;
      while (end < count_ && entries_[end].row == row) ++end;
      SumRun(begin, end, /*use_partials=*/true, table + row * width_);
    }
  }

  template <typename To>
  void SumRun(int64_t begin, int64_t end, bool use_partials, To* to) const {
    alignas(Vec) float sum[kChunk];
    for (int64_t column = 0; column < width_; column += kChunk) {
      const int64_t length = Min(kChunk, width_ - column);
      const auto add = [&](const auto* term, bool first, const In* upcoming) {
        ForEachVector(0, length, [&](int64_t i, auto count) {
          Prefetch(upcoming + i);
          Store(sum + i, Load(term + i, count) + (first ? Vec{} : Load(sum + i)));
        });
      };
      for (int64_t i = begin; i < end;) {
        const bool whole_slice = use_partials && i + slice_length_ <= end && i % slice_length_ == 0;
        const In* upcoming = Update(Min(i + kRowsAhead, count_ - 1)) + column;
        if (whole_slice) {
          add(Partial(i / slice_length_) + column, i == begin, upcoming);
        } else {
          add(Update(i) + column, i == begin, upcoming);
        }
        i += whole_slice ? slice_length_ : 1;
      }
      ForEachVector(0, length,
                    [&](int64_t i, auto count) { Store(to + column + i, Load(sum + i), count); });
    }
  }

  const ScatterArgs& args_;
  const Entry* entries_;
  int64_t count_, width_, slice_length_;
};

}  // namespace

template <Isa>
void Run(Pool& pool, const GatherArgs& args) {
  const int64_t row_bytes = int64_t{args.lookup.width} * SizeOf(args.out_dtype);
  if (row_bytes == 0) return;
  AdviseHugePages(args.out, args.lookup.count * row_bytes);
  WithTypes(args.table_dtype, args.out_dtype, [&](auto in, auto out) {
    ParallelFor(pool, args.lookup.count, row_bytes + kRowOverhead, [&](int64_t begin, int64_t end) {
      GatherRows<decltype(in), decltype(out)>(args, begin, end);
    });
  });
}

template <Isa>
void Run(Pool& pool, const ScatterArgs& args) {
  const int64_t table_bytes =
      int64_t{args.lookup.rows} * args.lookup.width * SizeOf(args.table_dtype);
  if (table_bytes == 0) return;
  AdviseHugePages(args.table, table_bytes);
  const Entry* entries = SortEntries(pool, args);
  WithTypes(args.updates_dtype, args.table_dtype, [&](auto in, auto out) {
    Scatter<decltype(in), decltype(out)>(args, entries).Run(pool);
  });
}

template void Run<kIsa>(Pool&, const GatherArgs&);
template void Run<kIsa>(Pool&, const ScatterArgs&);

}  // namespace jaxlp::cpu
