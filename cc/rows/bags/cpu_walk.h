// Walks the bags of a feature on the CPU, straight from its ids and offsets.
#pragma once

#include "cc/rows/bags/args.h"
#include "cc/rows/sums/cpu_runs.h"

namespace jaxlp::cpu {
namespace {

// Short rows of a large table mostly miss the TLB. Asking for one line of each twice as early lets
// the page be found before the other lines take up L1's few requests.
inline bool AreScattered(int64_t rows, int64_t row_bytes) {
  return row_bytes <= 256 && rows * row_bytes >= 8 << 20;
}

// Slots as the `Terms` of sums/cpu_chains.h, in the lists that read one matrix.
template <typename T, bool kMayBeStriped>
class SlotTerms {
 public:
  using Element = T;

  SlotTerms(const rows::PoolArgs& args, const rows::Feature& feature, int32_t list)
      : table_(args.table),
        origin_(table_.side.At<T>(table_.FirstRow(feature, list) +
                                  (kMayBeStriped ? 0 : feature.first_row))),
        ids_(feature.ids),
        weights_(feature.weights),
        width_(table_.side.width),
        last_(feature.bags.Slots() - 1),
        ahead_(RowsAhead(table_.side.RowBytes())),
        rows_(feature.rows),
        first_row_(feature.first_row),
        is_scattered_(AreScattered(feature.rows, table_.side.RowBytes())) {}

  JAXLP_INLINE void LookAhead(int64_t slot, int64_t column, int64_t bytes) const {
    if (bytes > kCacheLine && is_scattered_) PrefetchIntoL2(SomeRowFor(slot + 2 * ahead_) + column);
    LookNearAhead(slot, column, bytes);
  }

  // Enough for a loop that arithmetic limits.
  JAXLP_INLINE void LookNearAhead(int64_t slot, int64_t column, int64_t bytes) const {
    PrefetchSpan(SomeRowFor(slot + ahead_) + column, bytes);
  }

  JAXLP_INLINE Term<T> At(int64_t slot, int64_t column) const {
    const int32_t id = ids_[slot];
    if (!table_.Names(id, rows_)) return {kZeros<T>, table_.InPlaceOfRow(id)};
    return {RowOf(id) + column, weights_ ? weights_[slot] : 1};
  }

 private:
  // The slot's own, if there is such a slot and it names one.
  JAXLP_INLINE const T* SomeRowFor(int64_t slot) const {
    const uint32_t id = ids_[Min(slot, last_)];
    return RowOf(id < rows_ ? id : 0);
  }

  JAXLP_INLINE const T* RowOf(int32_t id) const {
    return origin_ + (kMayBeStriped ? table_.stripes.Stored(first_row_ + id) : id) * width_;
  }

  rows::Table table_;
  const T* origin_;
  const int32_t* ids_;
  const float* weights_;
  int64_t width_, last_, ahead_;
  uint32_t rows_;
  int32_t first_row_;
  bool is_scattered_;
};

// The same, with each row scaled by its slot's shrink, if there are any.
template <typename T>
class ShrunkTerms : public SlotTerms<T, true> {
 public:
  struct Shrunk : Term<T> {
    rows::Scale shrink;

    template <typename Count>
    JAXLP_INLINE Vec Load(int64_t offset, Count count) const {
      return shrink.Times(Term<T>::Load(offset, count));
    }
  };

  ShrunkTerms(const rows::PoolArgs& args, const rows::Feature& feature, int32_t list)
      : SlotTerms<T, true>(args, feature, list), shrinks_(args.shrinks) {}

  JAXLP_INLINE Shrunk At(int64_t slot, int64_t column) const {
    return {SlotTerms<T, true>::At(slot, column), shrinks_ ? shrinks_[slot] : rows::Scale{1, 1}};
  }

 private:
  const rows::Scale* shrinks_;
};

// The same slots, as the `List` of sums/cpu_quantized.h. A quantized table has no stripes.
class SlotList {
 public:
  SlotList(const rows::PoolArgs& args, const rows::Feature& feature, int32_t list)
      : table_(args.table),
        ids_(feature.ids),
        weights_(feature.weights),
        shrinks_(args.shrinks),
        last_(feature.bags.Slots() - 1),
        rows_(feature.rows),
        first_row_(table_.FirstRow(feature, list) + feature.first_row) {}

  JAXLP_INLINE rows::Entry At(int64_t slot) const {
    const int32_t id = ids_[slot];
    if (!table_.Names(id, rows_)) return {0, rows::kPadding, table_.InPlaceOfRow(id)};
    return {0, first_row_ + id, weights_ ? weights_[slot] : 1};
  }

  JAXLP_INLINE int32_t SomeRowFor(int64_t slot) const {
    const uint32_t id = ids_[Min(slot, last_)];
    return id < rows_ ? first_row_ + id : 0;
  }

  JAXLP_INLINE rows::Scale ShrinkAt(int64_t slot) const {
    return shrinks_ ? shrinks_[slot] : rows::Scale{1, 1};
  }

 private:
  rows::Table table_;
  const int32_t* ids_;
  const float* weights_;
  const rows::Scale* shrinks_;
  int64_t last_;
  uint32_t rows_;
  int32_t first_row_;
};

struct Bag {
  rows::Span slots;  // A bag that is not sound has none.
  bool is_sound;
};

// Consecutive bags, whose lists read one matrix.
struct BagBatch {
  int32_t first_list;
  int count;
  int32_t rows[Batches::kMostRows];  // Of the result.
  rows::Span slots[Batches::kMostRows];
  bool is_sound[Batches::kMostRows];
};

// One feature's bags, which have their starts in the scratch once `FindStarts` has run.
class BagFinder {
 public:
  BagFinder(const rows::PoolArgs& args, const rows::Feature& feature)
      : feature_(feature), bags_(feature.bags), starts_(args.starts + feature.first_bag) {}

  // Returns a length that no bag exceeds.
  int32_t FindStarts() const {
    if (!bags_.offsets) return bags_.length;
    int32_t longest = 0;
    for (int64_t list = 0; list < bags_.lists; ++list) {
      const int32_t* offsets = bags_.OffsetsOf(list);
      int32_t start = 0;
      for (int32_t k = 0; k < bags_.per_list; ++k) {
        start = Max(start, bags_.Reach(offsets[k]));
        starts_[list * bags_.per_list + k] = start;
        longest = Max(longest, bags_.Reach(offsets[k + 1]) - start);
      }
    }
    return longest;
  }

  // The k-th bag of a list.
  JAXLP_INLINE Bag At(int32_t list, int32_t k) const {
    const int32_t first = list * bags_.length;
    if (!bags_.offsets) return {{first, first + bags_.length}, true};
    const rows::Span span = {bags_.OffsetsOf(list)[k], bags_.OffsetsOf(list)[k + 1]};
    if (!bags_.IsSound(span, starts_[list * bags_.per_list + k])) return {{first, first}, false};
    return {{first + span.begin, first + span.end}, true};
  }

  // The only bag that can hold a slot.
  Bag Around(int32_t slot) const {
    const int32_t list = slot / bags_.length;
    const auto is_later = [&](int64_t k) { return StartOf(list, k) > slot % bags_.length; };
    return At(list, Bisect(1, bags_.per_list, is_later) - 1);
  }

  // The first bag that begins at or after one of the call's entries. That shares out the work.
  int32_t FirstFrom(int64_t entry) const {
    return Bisect(0, bags_.Count(), [&](int32_t bag) {
      const int32_t list = bag / bags_.per_list, k = bag % bags_.per_list;
      return feature_.first_entry + list * feature_.EntriesPerList() + StartOf(list, k) + k >=
             entry;
    });
  }

  // Calls `visit(batch)` for the bags that begin in a range of entries, at most `most` at a time.
  template <typename Visit>
  JAXLP_INLINE void InBatches(int64_t begin, int64_t end, int most, Visit visit) const {
    const int32_t last = FirstFrom(end), per_matrix = feature_.lists_per_matrix * bags_.per_list;
    BagBatch batch;
    for (int32_t bag = FirstFrom(begin); bag < last; bag += batch.count) {
      int32_t list = bag / bags_.per_list, k = bag % bags_.per_list;
      batch.first_list = list;
      batch.count = Min(Min(last - bag, per_matrix - bag % per_matrix), most);
      for (int i = 0; i < batch.count; ++i) {
        const Bag found = At(list, k);
        batch.rows[i] = feature_.first_bag + bag + i;
        batch.slots[i] = found.slots;
        batch.is_sound[i] = found.is_sound;
        if (++k == bags_.per_list) k = 0, ++list;
      }
      visit(batch);
    }
  }

 private:
  int32_t StartOf(int64_t list, int32_t k) const {
    return bags_.offsets ? starts_[list * bags_.per_list + k] : 0;
  }

  const rows::Feature& feature_;
  const rows::Bags bags_;
  int32_t* const starts_;
};

}  // namespace
}  // namespace jaxlp::cpu
