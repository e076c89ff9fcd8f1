// The gradients of rows on CUDA: list the bags' entries as a lookup does, exchange their two
// sides, sort them by row, and sum each run into an optimizer, or into its squares.
#include "cc/cuda/kernels.h"
#include "cc/rows/bags/cuda_locate.h"
#include "cc/rows/sort/cuda.h"
#include "cc/rows/step/cuda_optimizer.h"
#include "cc/rows/sums/cuda_whole_rows.h"

namespace jaxlp::cuda {
namespace {

using namespace rows;

template <typename T, int N>
struct GradientSource {
  static constexpr int kColumns = N;
  using Loaded = Pack<T, N>;
  GradientPages pages;

  __device__ Loaded Load(Entry entry, uint32_t column) const {
    return Loaded::Load(pages.Row<T>(entry.source) + column);
  }
};

// As many features' gradients as fit the parameters of a launch.
struct Gradients {
  static constexpr int kMost = 64;

  struct Member {
    const void* data;
    int32_t first_bag, pages;
  };
  Member members[kMost];
};

// A block for each feature.
__global__ void __launch_bounds__(kThreads) EnterPages(Gradients gradients, GradientPages pages) {
  const Gradients::Member member = gradients.members[blockIdx.x];
  for (int32_t page = threadIdx.x; page < member.pages; page += kThreads)
    pages.Enter(member.data, member.first_bag, page);
}

void ListPages(Queue& queue, const RowGradients& args) {
  const std::vector<Feature>& features = args.pool.features;
  for (size_t first = 0; first < features.size(); first += Gradients::kMost) {
    const int count = Min<size_t>(features.size() - first, Gradients::kMost);
    Gradients gradients = {};
    for (int i = 0; i < count; ++i) {
      const Feature& feature = features[first + i];
      const int32_t pages = CeilDiv(feature.bags.Count(), GradientPages::kBags);
      gradients.members[i] = {args.gradients[first + i], feature.first_bag, pages};
    }
    queue.Launch(EnterPages, count, kThreads, gradients, args.pages);
  }
}

// The list to sort. An entry that adds a row to a bag becomes one that adds the bag's gradient to
// the row.
struct ExchangedEntries {
  const Entry* entries;
  int32_t count;
  const Scale* scales;  // Or null.
  HeldRows held;
  int32_t no_row;

  __device__ int32_t Target(int32_t slot) const {
    const int32_t row = entries[slot].source;
    return held.Holds(Max(row, 0)) && row >= 0 ? row : no_row;
  }

  __device__ Entry EntryAt(int32_t slot) const {
    const int32_t bag = entries[slot].row, row = Target(slot);
    const Scale scale = scales ? scales[bag] : Scale{1, 1};
    const float weight = scale.Times(entries[slot].weight);
    return row == no_row ? Entry{no_row, kPadding, 0} : Entry{row, bag, weight};
  }
};

// See sums/cuda_whole_rows.h. It writes only the measure, at the run's first entry.
struct SquaresSink {
  float* squares;

  using Begun = float;
  template <int N>
  struct Stepped {
    bool goes_well = true;
  };

  __device__ int32_t Locate(int32_t, uint32_t entry) const { return entry; }
  __device__ void Expect(int32_t, uint32_t) const {}
  template <int N>
  __device__ float Measure(const Floats<N>& gradient) const {
    return SquaresOf(gradient);
  }
  __device__ bool IsAllOrNothing() const { return true; }
  __device__ Begun Begin(int32_t, float measure) const { return measure; }
  template <int N>
  __device__ Stepped<N> Try(int32_t, uint32_t, const Floats<N>&, Begun) const {
    return {};
  }
  template <int N>
  __device__ void Write(int32_t, uint32_t, const Stepped<N>&) const {}
  __device__ void Commit(int32_t entry, Begun measure) const { squares[entry] = measure; }
};

PackSizes PackSizesOf(const RowGradients& args) {
  PackSizes sizes = PackSizes(args.held.width).And(args.pool.partials);
  for (const void* gradient : args.gradients) sizes = sizes.And(gradient, SizeOf(args.pages.dtype));
  return sizes;
}

PackSizes PackSizesOf(const StepArgs& args) {
  const TrainedRows& trained = args.trained;
  const Optimizer& optimizer = trained.optimizer;
  PackSizes sizes = PackSizesOf(args.gradients).And(trained.table, SizeOf(trained.dtype));
  sizes = sizes.And(optimizer.first.data, sizeof(float));
  return optimizer.row_wise ? sizes : sizes.And(optimizer.second.data, sizeof(float));
}

// Calls `finish(runs, source)` once the runs that cross slices have their totals.
template <typename Finish>
void WithSortedRuns(Queue& queue, const RowGradients& args, PackSizes sizes, Finish finish) {
  const int32_t count = args.pool.entry_count;
  if (count == 0 || args.held.width == 0 || args.NoRow() == 0) return;
  ListPages(queue, args);
  const Scale* scales = ListEntriesAndScales(queue, args.pool);
  const ExchangedEntries list = {args.pool.entries, count, scales, args.held, args.NoRow()};
  FillShares none;
  const Runs runs = args.InOrder(SortEntries(queue, list, args.sort, args.NoRow(), none));
  WithTypeAndPackSize(args.pages.dtype, sizes, [&](auto in, auto n) {
    constexpr int N = decltype(n)::value;
    const GradientSource<decltype(in), N> source = {args.pages};
    SumRuns(queue, runs, source, KeepCrossingRuns<N>{});
    finish(runs, source);
  });
}

}  // namespace

void Run(Queue& queue, const StepArgs& args) {
  const PackSizes sizes = PackSizesOf(args);
  const GradientPages& pages = args.gradients.pages;
  const OptimizerSink sink = {args.trained};
  WithSortedRuns(queue, args.gradients, sizes, [&](const Runs& runs, auto source) {
    if (pages.dtype == DType::kF32 && sizes.Has(8) && ChosenTuning().step_f32_packs == 2)
      return SumWholeRows(queue, runs, GradientSource<float, 8>{pages}, sink);
    SumWholeRows(queue, runs, source, sink);
  });
}

void Run(Queue& queue, const SquaresArgs& args) {
  const RowGradients& gradients = args.gradients;
  queue.Zero(args.squares, gradients.pool.entry_count * sizeof(float));
  WithSortedRuns(queue, gradients, PackSizesOf(gradients), [&](const Runs& runs, auto source) {
    SumWholeRows(queue, runs, source, SquaresSink{args.squares});
  });
}

}  // namespace jaxlp::cuda
