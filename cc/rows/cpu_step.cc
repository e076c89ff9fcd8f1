// One step of an optimizer on the CPU: list the slots, sort them by row, and sum each run of
// gradients into the optimizer.
#include <algorithm>

#include "cc/cpu/kernels.h"
#include "cc/rows/cpu_bags.h"
#include "cc/rows/cpu_optimizer.h"
#include "cc/rows/cpu_sort.h"

namespace jaxlp::cpu {
namespace {

using namespace rows;

template <typename T>
struct GradientSource {
  using Element = T;
  GradientPages pages;

  JAXLP_INLINE const T* Row(int32_t bag) const { return pages.Row<T>(bag); }
};

// Writes the entries of a feature's bags [begin, end).
void ListBags(const StepArgs& args, const Feature& shared, int32_t begin, int32_t end) {
  const Feature feature = shared;  // The stores cannot alias a copy.
  const TrainedRows trained = args.trained;
  const Table table = args.pool.table;
  const BagFinder finder(args.pool, feature);
  const Entry nothing = {args.NoRow(), kPadding, 0};
  Entry* const entries = args.pool.entries + feature.first_entry;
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
      const bool moves = table.Names(id, feature.rows) && trained.Holds(feature.first_row + id);
      const float weight = scale.Times(feature.weights ? feature.weights[slot] : 1);
      entries[slot] =
          moves ? Entry{feature.first_row + id, feature.first_bag + number, weight} : nothing;
    }
  }
}

void ListEntries(Pool& pool, const StepArgs& args) {
  const std::vector<Feature>& features = args.pool.features;
  for (size_t i = 0; i < features.size(); ++i) {
    const Feature& feature = features[i];
    for (int64_t page = 0; page < CeilDiv(feature.bags.Count(), GradientPages::kBags); ++page)
      args.pages.Enter(args.gradients[i], feature.first_bag, page);
    if (!feature.HasHeaders()) continue;
    BagFinder(args.pool, feature).FindStarts();
    std::fill_n(args.pool.entries + feature.first_entry,
                feature.bags.lists * feature.EntriesPerList(), Entry{args.NoRow(), kPadding, 0});
  }
  ParallelFor(pool, args.pool.entry_count, sizeof(Entry), [&](int64_t begin, int64_t end) {
    for (const Feature& feature : features) {
      const BagFinder finder(args.pool, feature);
      if (feature.bags.Count() > 0)
        ListBags(args, feature, finder.FirstFrom(begin), finder.FirstFrom(end));
    }
  });
}

}  // namespace

template <Isa>
void Run(Pool& pool, const StepArgs& args) {
  ListEntries(pool, args);
  const Entry* listed = args.sort.entries;
  const Runs runs = args.InOrder(SortEntries(pool, args.sort, args.pool.entry_count, args.NoRow(),
                                             [listed](int32_t i) { return listed[i]; }));
  const auto sum_into = [&](const Sink& sink) {
    WithType(args.pages.dtype,
             [&](auto in) { SumRuns(pool, runs, GradientSource<decltype(in)>{args.pages}, sink); });
  };
  WithType(args.trained.dtype,
           [&](auto out) { sum_into(OptimizerSink<decltype(out)>(args.trained)); });
}

template void Run<kIsa>(Pool&, const StepArgs&);

}  // namespace jaxlp::cpu
