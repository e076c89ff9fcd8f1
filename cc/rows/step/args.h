// What the kernels that write some of a table's rows, or measure their gradients, compute.
#pragma once

#include <vector>

#include "cc/base/in_words.h"
#include "cc/rows/bags/args.h"
#include "cc/rows/math.h"
#include "cc/rows/step/optimizer.h"

namespace jaxlp::rows {

// The row of `to` that slot i names becomes `values[i]`. Of slots that name one row, the last
// counts. Only the CPU has this kernel.
struct SetArgs {
  int32_t slots;
  Side to;
  const void* values;  // [slots, width], of the type of `to`
};

// This device's range of a striped matrix. Entries name a row by its number before striping, which
// keeps each table's entries together.
struct HeldRows {
  int32_t rows, width;
  Stripes stripes;
  const int32_t* first_row;  // Of the range, or null for 0.

  JAXLP_INLINE uint32_t StoredRow(int32_t row) const {
    return static_cast<uint32_t>(stripes.Stored(row)) - (first_row ? *first_row : 0);
  }
  JAXLP_INLINE bool Holds(int32_t row) const {
    return StoredRow(row) < static_cast<uint32_t>(rows);
  }
};

// The rows that an optimizer moves, and their moments.
struct TrainedRows : HeldRows {
  DType dtype;
  void* table;  // [rows, width]
  Optimizer optimizer;
  const float* factors;  // The fields of `Factors`, but not the last if it is fixed.
  bool has_fixed_decay;
  float fixed_decay;
  const int32_t* seeds;  // [2] to round stochastically, or null

  JAXLP_INLINE Factors FactorsOfStep() const {
    return {factors[0], factors[1], factors[2], has_fixed_decay ? fixed_decay : factors[3]};
  }

  JAXLP_INLINE Noise NoiseOf(int32_t stored_row) const {
    const int32_t unused[2] = {};
    return seeds ? Noise(seeds, stored_row) : Noise(unused, 0);
  }
};

// Each feature's gradient lies in a buffer of its own. Its bags begin a new page, and a table of
// pages finds any bag's row in one step.
struct GradientPages {
  static constexpr int kBags = 256;
  DType dtype;
  int32_t width;
  InWords<const void*>* pages;

  template <typename T>
  JAXLP_INLINE const T* Row(uint32_t bag) const {
    return static_cast<const T*>(pages[bag / kBags].Get()) + int64_t{bag % kBags} * width;
  }

  // Enters a feature's `page`th.
  JAXLP_INLINE void Enter(const void* gradient, int32_t first_bag, int64_t page) const {
    const int64_t page_bytes = int64_t{kBags} * width * SizeOf(dtype);
    pages[first_bag / kBags + page].Set(static_cast<const char*>(gradient) + page * page_bytes);
  }
};

// The transpose of `PoolArgs`. A row that slots of sound bags name has the sum of those bags'
// gradients, times the slots' factors.
struct RowGradients {
  // Its table has the size of the whole matrix, no data and no stripes. Its features are in the
  // order of their tables, and its entries are the start of `sort`.
  PoolArgs pool;
  std::vector<const void*> gradients;  // Each feature's [bags, width].
  HeldRows held;

  // Scratch.
  GradientPages pages;
  SortSpace sort;

  JAXLP_INLINE int32_t NoRow() const { return pool.table.side.rows; }
  JAXLP_INLINE Runs InOrder(const Entry* entries) const {
    return {entries, pool.entry_count, NoRow(), held.width, pool.partials};
  }
};

// Each such row takes one step by its gradient.
struct StepArgs {
  RowGradients gradients;
  TrainedRows trained;
};

// Each such row's squared norm goes to a place that depends only on the ids. The rest are zeros.
struct SquaresArgs {
  RowGradients gradients;
  float* squares;  // [entries]
};

}  // namespace jaxlp::rows
