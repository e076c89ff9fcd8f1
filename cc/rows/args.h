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

  JAXLP_INLINE bool IsStack() const { return rows != rows_per_matrix; }

  JAXLP_INLINE int32_t RowInMatrix(int32_t id) const {
    if (id == padding_id) return kPadding;
    return static_cast<uint32_t>(id) < static_cast<uint32_t>(rows_per_matrix) ? id : kBadId;
  }

  // Of the matrix that a slot reads.
  JAXLP_INLINE int32_t FirstRow(uint32_t slot) const {
    return slot / static_cast<uint32_t>(slots_per_matrix) * rows_per_matrix;
  }

  JAXLP_INLINE int32_t Row(int32_t slot) const {
    const int32_t row = RowInMatrix(ids ? ids[slot] : 0);
    return row >= 0 && IsStack() ? FirstRow(slot) + row : row;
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

// A factor of about twice f32's range: a power of two, and the rest. Neither step overflows or
// underflows unless the result does.
struct Scale {
  float power, factor;

  JAXLP_INLINE static Scale Of(double value) {
    constexpr int kBias = 1023, kMantissaBits = 52;
    const int exponent =
        static_cast<int>(BitCast<uint64_t>(value) >> kMantissaBits & 0x7ff) - kBias;
    const int half = Min(Max(exponent / 2, -126), 126);
    const auto two_to_the = [](int n) { return BitCast<float>((n + 127) << 23); };
    return {two_to_the(half), static_cast<float>(value * two_to_the(-half))};
  }

  template <typename Real>
  JAXLP_INLINE Real Times(Real x) const {
    return x * power * factor;
  }
};

// out[i] = what brings the L2 norm of slot i's row down to `max_norm`. It is 1 if the row is short
// enough, is not finite, or does not exist.
struct ShrinkArgs {
  int32_t slots;
  Side from;
  float max_norm;
  Scale* out;  // [slots]
};

// Of slots or entries.
struct Span {
  int32_t begin, end;

  JAXLP_INLINE int32_t Length() const { return end - begin; }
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

// Scratch for the sums of runs that cross slices.
struct Partials {
  float* data;  // [max_slices, 2, width]
  int32_t max_slices;
};

// Entries in the order of their rows. Those with one row are a run, and `rows` stands for no row.
//
// The list is cut into equal slices, whatever the lengths of the runs, so the work is balanced and
// the order of the f32 sums depends on the ids and shapes alone.
struct Runs {
  const Entry* entries;
  int32_t count, rows, width;
  Partials partials;

  JAXLP_INLINE int32_t SliceLength() const {
    return Max<int64_t>(CeilDiv(count, partials.max_slices), 1);
  }
};

// The terms of a sum: slot i adds `weights[i]` times its row of `from` to its row of `to`.
struct Slots {
  int32_t count;
  Side from, to;
  const float* weights;  // [count], or null for ones
  float bad_value;       // What a bad id in `from` adds.
  bool ascending;        // The slots are already in the order of the rows of `to`.
  SortSpace sort;
  Partials partials;

  // A slot that names no row of `to` gets the row after the last.
  JAXLP_INLINE int32_t Target(int32_t slot) const {
    const int32_t row = to.Row(slot);
    return row < 0 ? to.rows : row;
  }

  JAXLP_INLINE Entry EntryAt(int32_t slot) const {
    const int32_t row = Target(slot);
    const int32_t source = row < to.rows ? from.Row(slot) : kPadding;
    if (source < 0) return {row, source, source == kBadId ? bad_value : 0};
    return {row, source, weights ? weights[slot] : 1};
  }

  JAXLP_INLINE Runs InOrder(const Entry* entries) const {
    return {entries, count, to.rows, to.width, partials};
  }
};

// Each row of `to` becomes the sum of its terms. That is the gradient of a table.
struct SumArgs {
  Slots slots;
  uint8_t* touched;  // Scratch: [to.rows], or null.
};

// Adds the sums to the rows of `to` that are named, and touches no others.
struct AddArgs {
  Slots slots;
  const int32_t* seeds;  // [matrices of `to`, 2] to round stochastically, or null
};

// As `SumArgs`, but a slot adds only the columns in which its row of `picks` has the slot's place
// in its list. That is the gradient of the bags' maxima. `from` is f32.
struct SpreadArgs {
  Slots slots;
  const int32_t* picks;  // Shaped like `from`.
  int32_t list_length;

  // Its source is its slot.
  JAXLP_INLINE Entry EntryAt(int32_t slot) const {
    const Entry entry = slots.EntryAt(slot);
    return {entry.row, entry.source < 0 ? kPadding : slot, entry.weight};
  }
};

// For each list of ids in [0, rows]: its distinct ids below `rows`, ascending and then `rows` as
// filler, and where each id stands among them. An id of `rows`, or any other, stands at `length`.
// Only the CPU has this kernel.
struct DistinctArgs {
  int32_t lists, length, rows;
  const int32_t* ids;  // [lists, length], and so are the results.
  int32_t* distinct;
  int32_t* places;
  SortSpace sort;
};

}  // namespace jaxlp::rows
