// Adds up a range of terms on the CPU, in chains that are short enough to stay accurate.
//
// `Terms` has the type `Element`, and for term i, from some column on:
//   Upcoming(i, column)  an address to prefetch, which need not be valid
//   At(i, column)        a `Term`, or anything with its `weight` and `Load`
#pragma once

#include "cc/base/long_sum.h"
#include "cc/cpu/convert.h"
#include "cc/cpu/memory.h"
#include "cc/rows/args.h"

namespace jaxlp::cpu {
namespace {

// How many vectors of sums stay in registers.
constexpr int kMostVectors = 8;

// What a term without a source reads. That takes no branch, so padding is never mispredicted.
template <typename T>
constexpr T kZeros[kMostVectors * kLanes] = {};

template <typename T>
struct Term {
  const T* values;
  float weight;

  template <typename Count>
  JAXLP_INLINE Vec Load(int64_t offset, Count count) const {
    return cpu::Load(values + offset, count);
  }
};

template <int kVectors, typename Terms, typename Count>
JAXLP_INLINE void SumColumns(const Terms& terms, int64_t begin, int64_t end, int64_t column,
                             Count count, float* out) {
  Vec sums[kVectors] = {};
  for (int64_t i = begin; i < end; ++i) {
    PrefetchSpan(terms.Upcoming(i, column), kVectors * kLanes * sizeof(typename Terms::Element));
    const auto term = terms.At(i, column);
    const Vec weight = Arithmetic::Splat(term.weight);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      sums[v] = Arithmetic::Fma(weight, term.Load(v * kLanes, count), sums[v]);
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) Store(out + v * kLanes, sums[v], count);
}

// Adds terms [begin, end) one after another, over as many columns at a time as registers hold.
template <typename Terms>
JAXLP_INLINE void SumChain(const Terms& terms, int64_t begin, int64_t end, int64_t column,
                           int64_t length, float* sums) {
  int64_t done = 0;
  const auto take = [&](auto vectors) {
    for (; done + vectors * kLanes <= length; done += vectors * kLanes) {
      SumColumns<vectors>(terms, begin, end, column + done, Whole{}, sums + done);
    }
  };
  take(std::integral_constant<int, kMostVectors>{});
  take(std::integral_constant<int, 4>{});
  take(std::integral_constant<int, 1>{});
  if (done < length)
    SumColumns<1>(terms, begin, end, column + done, static_cast<int>(length - done), sums + done);
}

// The sum of many pieces of a row, over as many columns as L1 holds.
class LongSum {
 public:
  static constexpr int64_t kColumns = 2048;

  explicit LongSum(int64_t length) : length_(length) {
    for (int64_t v = 0; v < CeilDiv(length, kLanes); ++v) totals_[v] = recent_[v] = Vec{};
  }

  __attribute__((noinline)) void Add(const float* piece) {
    ForEachVector(0, length_, [&](int64_t i, auto count) {
      recent_[i / kLanes] += Load(piece + i, count);
      Carry(totals_[i / kLanes], recent_[i / kLanes]);
    });
  }

  void Write(float* sums) const { memcpy(sums, totals_, length_ * sizeof(float)); }

 private:
  int64_t length_;
  Vec totals_[kColumns / kLanes], recent_[kColumns / kLanes];
};

// Sums whole rows over ranges of a list of terms. Slices of the list that lie inside one range are
// summed first, in parallel, which spreads a frequent id or a huge bag over all cores.
class RangeSums {
 public:
  // The terms are those of the list from `first_term` on. Only a range of at least
  // `shortest_shared` uses prepared slices.
  explicit RangeSums(const rows::Runs& list, int64_t first_term = 0, int64_t shortest_shared = 0)
      : width_(list.width),
        slice_length_(Max(list.SliceLength(), kShortestSlice)),
        shortest_shared_(shortest_shared),
        partials_(list.partials.data + first_term / slice_length_ * width_) {}

  int64_t SliceLength() const { return slice_length_; }

  template <typename Terms>
  void PrepareSlice(const Terms& terms, int64_t slice) const {
    const int64_t begin = slice * slice_length_;
    SumInPieces(terms, begin, begin + slice_length_, /*prepared=*/false, Partial(slice));
  }

  // If the range is shared, each whole slice in it has to be prepared.
  template <typename Terms>
  JAXLP_INLINE void Sum(const Terms& terms, int64_t begin, int64_t end, float* sums) const {
    if (end - begin <= kLongestChain) return SumChain(terms, begin, end, 0, width_, sums);
    SumInPieces(terms, begin, end, /*prepared=*/end - begin >= shortest_shared_, sums);
  }

 private:
  static constexpr int32_t kShortestSlice = 256;

  float* Partial(int64_t slice) const { return partials_ + slice * width_; }

  template <typename Terms>
  __attribute__((noinline)) void SumInPieces(const Terms terms, int64_t begin, int64_t end,
                                             bool prepared, float* sums) const {
    for (int64_t column = 0; column < width_; column += LongSum::kColumns) {
      const int64_t length = Min(LongSum::kColumns, width_ - column);
      LongSum total(length);
      for (int64_t first = begin, next; first < end; first = next) {
        const int64_t slice = first / slice_length_;
        next = Min((slice + 1) * slice_length_, end);
        if (prepared && next - first == slice_length_) {
          total.Add(Partial(slice) + column);
        } else {
          next = Min(next, first + kLongestChain);
          SumChain(terms, first, next, column, length, sums + column);
          total.Add(sums + column);
        }
      }
      total.Write(sums + column);
    }
  }

  int64_t width_, slice_length_, shortest_shared_;
  float* partials_;
};

}  // namespace
}  // namespace jaxlp::cpu
