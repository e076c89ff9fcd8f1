// What the kernels of bags compute, on every back end.
#pragma once

#include <cmath>
#include <vector>

#include "cc/rows/sums/args.h"

namespace jaxlp::rows {

// Lists of slots, each cut into bags. Bags and slots are numbered through all the lists.
struct Bags {
  const int32_t* offsets;  // [lists, per_list + 1], or null if each list is one bag
  int32_t lists, length, per_list;

  JAXLP_INLINE int32_t Count() const { return lists * per_list; }
  JAXLP_INLINE int32_t Slots() const { return lists * length; }
  JAXLP_INLINE const int32_t* OffsetsOf(int64_t list) const {
    return offsets + list * (per_list + int64_t{1});
  }

  // A bag's `start` is the largest reach of its list's offsets, up to its own first one.
  JAXLP_INLINE int32_t Reach(int32_t offset) const {
    return 0 <= offset && offset <= length ? offset : 0;
  }

  // Whether a bag's two offsets lie in the list, in order, and after all earlier ones that do. So
  // sound bags never overlap. Any other bag is NaN.
  JAXLP_INLINE bool IsSound(Span offsets, int32_t start) const {
    return offsets.begin == start && start <= offsets.end && offsets.end <= length;
  }
};

enum class Mode { kSum, kMean, kSqrtN };

// Bags whose slots name rows of one part of a table.
struct Feature {
  Bags bags;
  const int32_t* ids;    // [lists, length]
  const float* weights;  // The same, or null for ones.
  Mode mode;
  int32_t first_row, rows;  // In each matrix of the table.
  int32_t lists_per_matrix;
  int32_t first_bag, first_entry;  // How many the features before this one have.

  bool SharesRowsWith(const Feature& other) const {
    return first_row == other.first_row && rows == other.rows;
  }

  // A bag that may be empty has an entry of its own before those of its slots.
  JAXLP_INLINE bool HasHeaders() const { return bags.offsets || bags.length == 0; }
  JAXLP_INLINE int64_t EntriesPerList() const {
    return bags.per_list == 0 ? 0 : int64_t{bags.length} + (HasHeaders() ? bags.per_list : 0);
  }
  JAXLP_INLINE int64_t Entries() const { return bags.lists * EntriesPerList(); }
};

// A matrix may store its rows dealt out like cards into 2^bits piles, which lie end to end.
struct Stripes {
  int32_t bits, height;

  JAXLP_INLINE int32_t Stored(int32_t row) const {
    return (row & ((1 << bits) - 1)) * height + (row >> bits);
  }
};

// The table that features read.
struct Table {
  Side side;  // Without ids.
  // A slot with this id counts in its bag's divisor, but another device adds its row.
  int64_t elsewhere_id;  // Outside int32 for none.
  float bad_value;
  Stripes stripes;

  // Of the matrix that one of a feature's lists reads.
  JAXLP_INLINE int32_t FirstRow(const Feature& feature, uint32_t list) const {
    if (!side.IsStack()) return 0;
    return list / static_cast<uint32_t>(feature.lists_per_matrix) * side.rows_per_matrix;
  }

  JAXLP_INLINE int32_t Row(const Feature& feature, uint32_t list, int32_t id) const {
    return FirstRow(feature, list) + stripes.Stored(feature.first_row + id);
  }

  JAXLP_INLINE bool Names(int32_t id, int32_t rows) const {
    return static_cast<uint32_t>(id) < static_cast<uint32_t>(rows) && id != side.padding_id;
  }

  // What a slot adds if its id names no row.
  JAXLP_INLINE float InPlaceOfRow(int32_t id) const {
    return id == side.padding_id || id == elsewhere_id ? 0 : bad_value;
  }

  // What `slots` add to the sum that a bag's divisor is made of, taking every `step`th.
  JAXLP_INLINE double Measure(const Feature& feature, int64_t slot, int64_t end, int step) const {
    double sum = 0;
    for (; slot < end; slot += step) {
      const double weight = feature.weights ? feature.weights[slot] : 1;
      const double term = feature.mode == Mode::kSqrtN ? weight * weight : weight;
      sum += feature.ids[slot] == side.padding_id ? 0 : term;
    }
    return sum;
  }
};

// A divisor of 0 makes the bag 0.
JAXLP_INLINE Scale ScaleOfBag(Mode mode, double measure) {
  if (mode == Mode::kSum) return {1, 1};
  if (measure == 0) return {1, 0};
  return Scale::Of(1 / (mode == Mode::kMean ? measure : sqrt(measure)));
}

// Each row of `to` becomes a bag's weighted sum, over its divisor. The features' bags follow each
// other there.
struct PoolArgs {
  Table table;
  std::vector<Feature> features;
  const Scale* shrinks;  // For the row of each slot of the only feature, or null.
  Side to;

  // Scratch.
  Entry* entries;
  int32_t entry_count;
  int32_t* starts;  // [bags]
  Scale* scales;    // [bags]
  Partials partials;

  JAXLP_INLINE Runs AsRuns() const { return {entries, entry_count, to.rows, to.width, partials}; }
};

// Each row of `to` becomes the largest of a bag's rows, column by column, where a NaN is larger
// than any number. `picks` is the place in its list of the first slot that has it, or -1. There is
// one feature, without weights, and the partial sums are twice as wide.
struct MaxArgs {
  PoolArgs pool;
  int32_t* picks;  // [bags, width]
};

// For each slot, its bag's number in its list. A slot in no sound bag gets the complement of a
// neighbour's, which is negative, and which keeps the numbers in order.
struct LocateArgs {
  Bags bags;
  int32_t* out;  // [lists, length]
};

}  // namespace jaxlp::rows
