// What the embedding kernels compute, on every back end.
//
// Each kernel works through a list of slots, and each slot names a row of one or two matrices.
#pragma once

#include "cc/base/dtype.h"

namespace jaxlp::rows {

// What a slot names when it names no row.
inline constexpr int32_t kPadding = -1;
inline constexpr int32_t kBadId = -2;

// A stack of matrices, and the row that each slot names in it. The slots are shared out evenly
// among the matrices, in order. So a stack of single rows needs no ids: that is a list of equal
// bags.
struct Side {
  DType dtype;
  void* data;          // [rows, width]
  const int32_t* ids;  // [slots], or null for all 0
  int64_t padding_id;  // Outside int32 for none.
  int32_t rows;        // Of all the matrices together.
  int32_t rows_per_matrix;
  int32_t slots_per_matrix;
  int32_t width;

  JAXLP_INLINE int32_t Row(int32_t slot) const {
    const int32_t id = ids ? ids[slot] : 0;
    if (id == padding_id) return kPadding;
    if (id < 0 || id >= rows_per_matrix) return kBadId;
    return rows == rows_per_matrix ? id : slot / slots_per_matrix * rows_per_matrix + id;
  }

  template <typename T>
  JAXLP_INLINE T* At(int64_t row) const {
    return static_cast<T*>(data) + row * width;
  }
  JAXLP_INLINE int64_t RowBytes() const { return int64_t{width} * SizeOf(dtype); }
};

// out[i] = the row that slot i names. Padding reads zeros, and a bad id reads `bad_value`.
struct GatherArgs {
  int32_t slots;
  Side from;
  float bad_value;
  DType out_dtype;
  void* out;  // [slots, width]
};

// out[i] = the inner product of the two rows that slot i names, or 0 if it lacks either.
struct DotArgs {
  int32_t slots;
  Side left, right;
  float* out;  // [slots]
};

// One term of a sum. A negative `source` stands for a row of zeros.
struct Entry {
  int32_t row, source;
  float weight;
};

// The radix sort of entries by row takes this many bits a pass, in at most this many tiles.
inline constexpr int kDigitBits = 9;
inline constexpr int kDigits = 1 << kDigitBits;
inline constexpr int kMaxSortTiles = 128;

JAXLP_INLINE int DigitOf(Entry entry, int pass) {
  return (entry.row >> (pass * kDigitBits)) & (kDigits - 1);
}

struct SortSpace {
  Entry* entries;         // [2, slots]
  int32_t* digit_counts;  // [kMaxSortTiles, kDigits]
};

JAXLP_INLINE int SortPasses(int32_t rows) { return CeilDiv(BitWidth(rows), kDigitBits); }

// Each row of `to` becomes the sum of `weights[i]` times slot i's row of `from`, over the slots
// that name it. That pools bags and, with the sides exchanged, it is the gradient of a table.
//
// The entries are sorted stably by row and cut into equal slices, whatever the lengths of the runs,
// so the work is balanced and the order of the f32 sums depends on the ids and shapes alone.
struct SumArgs {
  int32_t slots;
  Side from, to;
  const float* weights;  // [slots], or null for ones
  float bad_value;       // What a bad id in `from` adds.
  bool ascending;        // The slots are already in the order of the rows of `to`.
  bool accumulate;       // Adds to the rows of `to` that are named, and touches no others.
  const int32_t* seeds;  // [matrices of `to`, 2] to round stochastically, or null

  // Scratch.
  SortSpace sort;
  uint8_t* touched;  // [to.rows], unless accumulating
  float* partials;   // [max_slices, 2, width]
  int32_t max_slices;

  // A slot that names no row of `to` gets the row after the last.
  JAXLP_INLINE int32_t Target(int32_t slot) const {
    const int32_t row = to.Row(slot);
    return row < 0 ? to.rows : row;
  }

  JAXLP_INLINE float Weight(int32_t slot, int32_t source) const {
    if (source < 0) return source == kBadId ? bad_value : 0;
    return weights ? weights[slot] : 1;
  }

  JAXLP_INLINE Entry EntryAt(int32_t slot) const {
    const int32_t row = Target(slot), source = row < to.rows ? from.Row(slot) : kPadding;
    return {row, source, Weight(slot, source)};
  }

  JAXLP_INLINE float* PartialSum(int64_t slice, bool second) const {
    return partials + (2 * slice + second) * to.width;
  }

  JAXLP_INLINE int32_t SliceLength() const { return Max<int64_t>(CeilDiv(slots, max_slices), 1); }
};

// For each list of ids in [0, rows]: its distinct ids below `rows`, ascending and then `rows` as
// filler, and where each id stands among them. An id of `rows`, or any other, stands at `length`.
struct DistinctArgs {
  int32_t lists, length, rows;
  const int32_t* ids;  // [lists, length], and so are the results.
  int32_t* distinct;
  int32_t* places;
  SortSpace sort;
};

}  // namespace jaxlp::rows
