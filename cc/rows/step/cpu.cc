// The gradients of rows on the CPU: list the slots, sort them by row, and sum each run into an
// optimizer, or into its squares.
//
// Each table does all three by itself. Its entries and gradients then stay in one core's cache, and
// its sort takes only as many passes as its own rows need.
#include "cc/rows/sort/cpu.h"

#include <algorithm>

#include "cc/cpu/kernels.h"
#include "cc/rows/bags/cpu_walk.h"
#include "cc/rows/step/cpu_optimizer.h"

namespace jaxlp::cpu {
namespace {

using namespace rows;

template <typename T>
struct GradientSource {
  using Element = T;
  GradientPages pages;

  JAXLP_INLINE const T* Row(int32_t bag) const { return pages.Row<T>(bag); }
};

// The features that read one table, and their share of the scratch. An entry's row is an id.
struct TableWork {
  size_t begin, end;  // Among the features.
  int32_t first_row, rows;
  int32_t first_entry, count;
  SortSpace sort;
  Partials partials;

  Entry Nothing() const { return {rows, kPadding, 0}; }
  Entry* EntriesOf(const Feature& feature) const {
    return sort.entries + (feature.first_entry - first_entry);
  }
};

std::vector<TableWork> FindTables(const std::vector<Feature>& features) {
  std::vector<TableWork> tables;
  for (size_t i = 0; i < features.size(); ++i) {
    const Feature& feature = features[i];
    if (i == 0 || !feature.SharesRowsWith(features[i - 1]))
      tables.push_back({i, i, feature.first_row, feature.rows, feature.first_entry});
    tables.back().end = i + 1;
    tables.back().count += feature.Entries();
  }
  return tables;
}

// Returns the sorts' counters, since the call's scratch has room for only one sort at a time.
std::vector<int32_t> ShareScratch(const RowGradients& args, std::vector<TableWork>& tables) {
  int64_t tiles = 0;
  for (const TableWork& table : tables) tiles += SortTiles(table.count);
  std::vector<int32_t> counters(tiles * kDigits);

  const int64_t slice_length = args.InOrder(nullptr).SliceLength();
  int32_t* digit_counts = counters.data();
  float* partials = args.pool.partials.data;
  for (TableWork& table : tables) {
    const int32_t slices = Max<int64_t>(CeilDiv(table.count, slice_length), 1);
    table.sort = {args.sort.entries + int64_t{2} * table.first_entry, digit_counts};
    table.partials = {partials, slices};
    digit_counts += SortTiles(table.count) * kDigits;
    partials += int64_t{slices} * args.held.width;
  }
  return counters;
}

// Writes the entries of a feature's bags [begin, end). The stores cannot alias the copies that it
// takes, so those stay in registers.
void ListBags(const RowGradients& args, const TableWork& work, const Feature feature, int32_t begin,
              int32_t end) {
  const HeldRows held = args.held;
  const Table table = args.pool.table;
  const BagFinder finder(args.pool, feature);
  const Entry nothing = work.Nothing();
  Entry* const entries = work.EntriesOf(feature);
  const bool holds_all = !held.first_row && held.rows == args.NoRow();
  int32_t list = begin / feature.bags.per_list;
  int32_t k = begin % feature.bags.per_list;
  for (int32_t number = begin; number < end; ++number) {
    const Bag bag = finder.At(list, k);
    if (++k == feature.bags.per_list) k = 0, ++list;
    const bool divides = feature.mode != Mode::kSum;
    const double measure =
        divides ? table.Measure(feature, bag.slots.begin, bag.slots.end, /*step=*/1) : 1;
    const Scale scale = ScaleOfBag(feature.mode, measure);
    for (int32_t slot = bag.slots.begin; slot < bag.slots.end; ++slot) {
      const int32_t id = feature.ids[slot];
      const bool moves =
          table.Names(id, feature.rows) && (holds_all || held.Holds(feature.first_row + id));
      const float weight = scale.Times(feature.weights ? feature.weights[slot] : 1);
      entries[slot] = moves ? Entry{id, feature.first_bag + number, weight} : nothing;
    }
  }
}

void ListFeature(Pool& pool, const RowGradients& args, const TableWork& work, size_t index) {
  const Feature& feature = args.pool.features[index];
  for (int64_t page = 0; page < CeilDiv(feature.bags.Count(), GradientPages::kBags); ++page)
    args.pages.Enter(args.gradients[index], feature.first_bag, page);
  const BagFinder finder(args.pool, feature);
  finder.FindStarts();
  const int64_t count = feature.Entries();
  // These have more entries than their bags hold slots.
  if (feature.HasHeaders()) std::fill_n(work.EntriesOf(feature), count, work.Nothing());
  ParallelFor(pool, count, sizeof(Entry), [&](int64_t begin, int64_t end) {
    ListBags(args, work, feature, finder.FirstFrom(feature.first_entry + begin),
             finder.FirstFrom(feature.first_entry + end));
  });
}

// Writes each row's squared norm at the first entry of its run.
class SquaresSink final : public Sink {
 public:
  SquaresSink(const Runs& runs, float* squares) : runs_(runs), squares_(squares) {}

  void Write(const int32_t* rows, int count, const float* sums) const override {
    int64_t entry = RunFinder::FirstEntry(runs_, rows[0]);
    for (int k = 0; k < count; ++k, sums += runs_.width) {
      while (runs_.entries[entry].row != rows[k]) ++entry;
      squares_[entry] = SquaresOf(sums, runs_.width);
    }
  }

 private:
  Runs runs_;
  float* squares_;
};

Runs SortedRuns(Pool& pool, const RowGradients& args, const TableWork& work) {
  for (size_t i = work.begin; i < work.end; ++i) ListFeature(pool, args, work, i);
  const auto listed = [entries = work.sort.entries](int32_t i) { return entries[i]; };
  const Entry* sorted = SortEntries(pool, work.sort, work.count, listed);
  return {sorted, work.count, work.rows, args.held.width, work.partials};
}

void SumInto(Pool& pool, const GradientPages& pages, const Runs& runs, const Sink& sink) {
  WithType(pages.dtype,
           [&](auto in) { SumRuns(pool, runs, GradientSource<decltype(in)>{pages}, sink); });
}

// Calls `finish(work, runs)` for each table.
template <typename Finish>
void ForEachTable(Pool& pool, const RowGradients& args, Finish finish) {
  if (args.pool.entry_count == 0) return;
  AdviseSortSpace(args.sort, args.pool.entry_count);
  std::vector<TableWork> tables = FindTables(args.pool.features);
  const std::vector<int32_t> counters = ShareScratch(args, tables);
  // A table with much of the work gets all the threads, which would otherwise wait for it.
  const auto is_small = [&](const TableWork& work) {
    return work.count <= args.pool.entry_count / 8;
  };
  const auto large = std::partition(tables.begin(), tables.end(), is_small);
  for (auto work = large; work != tables.end(); ++work)
    finish(*work, SortedRuns(pool, args, *work));

  const int64_t entry_bytes = int64_t{args.held.width} * sizeof(float) + kCacheLine;
  const int64_t table_bytes = args.pool.entry_count / tables.size() * entry_bytes;
  ParallelFor(pool, large - tables.begin(), table_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) finish(tables[i], SortedRuns(pool, args, tables[i]));
  });
}

}  // namespace

template <Isa>
void Run(Pool& pool, const StepArgs& args) {
  ForEachTable(pool, args.gradients, [&](const TableWork& work, const Runs& runs) {
    WithType(args.trained.dtype, [&](auto out) {
      const OptimizerSink<decltype(out)> sink(args.trained, work.first_row);
      SumInto(pool, args.gradients.pages, runs, sink);
    });
  });
}

template <Isa>
void Run(Pool& pool, const SquaresArgs& args) {
  ForEachTable(pool, args.gradients, [&](const TableWork& work, const Runs& runs) {
    float* const squares = args.squares + work.first_entry;
    std::fill_n(squares, work.count, 0.0f);
    SumInto(pool, args.gradients.pages, runs, SquaresSink(runs, squares));
  });
}

template void Run<kIsa>(Pool&, const StepArgs&);
template void Run<kIsa>(Pool&, const SquaresArgs&);

}  // namespace jaxlp::cpu
