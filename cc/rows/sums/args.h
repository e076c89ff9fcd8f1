// What the sums of rows compute, on every back end.
#pragma once

#include "cc/rows/sort/args.h"

namespace jaxlp::rows {

// Scratch for the sums of runs that cross slices.
struct Partials {
  float* data;  // [max_slices, 2, width] on CUDA, and [max_slices, width] on the CPU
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

}  // namespace jaxlp::rows
