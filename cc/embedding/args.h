// What the embedding kernels compute, on every back end.
#pragma once

#include "cc/base/dtype.h"

namespace jaxlp::embedding {

// What an id reads when it does not read a row.
inline constexpr int32_t kZeros = -1;
inline constexpr int32_t kNans = -2;

// Ids into a stack of tables. There is more than one table only under `vmap`.
struct Lookup {
  const int32_t* ids;  // [count]: `ids_per_table` for each table in turn
  int32_t count;
  int32_t ids_per_table;
  int32_t rows;  // Of all the tables together.
  int32_t rows_per_table;
  int32_t width;
  int64_t padding_id;  // Outside int32 for none.

  // The row of the stack that `position` reads. The linear part of a lookup is its derivative, in
  // which padding and bad ids are constants.
  JAXLP_INLINE int32_t Source(int32_t position, bool linear) const {
    const int32_t id = ids[position];
    const bool padding = id == padding_id;
    if (id < 0 || id >= rows_per_table) return linear || padding ? kZeros : kNans;
    if (linear && padding) return kZeros;
    return rows == rows_per_table ? id : position / ids_per_table * rows_per_table + id;
  }

  // The row that `position` adds to in the transpose, or `rows`, which sorts last, for none.
  JAXLP_INLINE int32_t Target(int32_t position) const {
    const int32_t row = Source(position, /*linear=*/true);
    return row < 0 ? rows : row;
  }
};

// out[i] = table[ids[i]]
struct GatherArgs {
  Lookup lookup;
  bool linear;
  DType table_dtype, out_dtype;
  const void* table;  // [rows, width]
  void* out;          // [count, width]
};

struct alignas(8) Entry {
  int32_t row, position;
};

// The radix sort of entries by row takes this many bits a pass, in at most this many tiles.
inline constexpr int kDigitBits = 9;
inline constexpr int kDigits = 1 << kDigitBits;
inline constexpr int kMaxSortTiles = 128;

// table[r] = the sum of updates[i] over ids[i] == r: the transpose of the linear gather.
//
// The entries are sorted stably by row and cut into equal slices, whatever the lengths of the runs,
// so the work is balanced and the order of the f32 sums depends on the ids and shapes alone.
struct ScatterArgs {
  Lookup lookup;
  DType updates_dtype, table_dtype;
  const void* updates;  // [count, width]
  void* table;          // [rows, width]

  // Scratch.
  Entry* entries;         // [2, count]
  int32_t* digit_counts;  // [kMaxSortTiles, kDigits]
  uint8_t* touched;       // [rows]
  float* partials;        // [max_slices, 2, width]
  int32_t max_slices;

  JAXLP_INLINE int32_t SliceLength() const {
    return Max<int64_t>(CeilDiv(lookup.count, max_slices), 1);
  }
  JAXLP_INLINE int SortPasses() const { return CeilDiv(BitWidth(lookup.rows), kDigitBits); }
};

JAXLP_INLINE int DigitOf(Entry entry, int pass) {
  return (entry.row >> (pass * kDigitBits)) & (kDigits - 1);
}

}  // namespace jaxlp::embedding
