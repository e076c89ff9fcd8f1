// The CUDA launch plans at sizes that no test can allocate. UBSan watches the arithmetic.
#include "cc/loss/plan.h"

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cc/cuda/launch.h"
#include "cc/rows/plan.h"

namespace jaxlp {
namespace {

int64_t count, width;

#define CHECK(condition)                                                                \
  if (!(condition)) {                                                                   \
    fprintf(stderr, "line %d, at %ld x %ld: %s\n", __LINE__, count, width, #condition); \
    exit(1);                                                                            \
  }

// More than any device holds. Up to here every grid must be legal.
constexpr int64_t kMaxBytes = int64_t{1} << 40;

void CheckTeams(const loss::RowPlan& plan) {
  const int64_t lanes = 1 << plan.lanes_log2;
  CHECK(lanes <= cuda::kThreads && plan.splits >= 1);
  CHECK(plan.splits == 1 || lanes == cuda::kThreads);
  const int64_t seats = plan.blocks / plan.splits * (cuda::kThreads / lanes);
  CHECK(count <= seats && seats < count + cuda::kThreads / lanes);
  CHECK(plan.blocks <= cuda::kMaxBlocks);
  // Walk's 32-bit column, after its last step.
  CHECK(width + plan.splits * lanes * cuda::kLoadsInFlight * 8 / 2 <= int64_t{1} << 32);
}

void CheckLoss(int element_bytes) {
  const auto reduction = loss::PlanReduction(count, width * element_bytes);
  CheckTeams(reduction);
  CHECK(reduction.splits == 1 || reduction.blocks <= loss::kMaxPartials);
  CheckTeams(loss::PlanGradient(count, width * element_bytes));
}

void CheckEmbedding() {
  using namespace rows;
  const int64_t gather = BlocksForPacks(count * width, cuda::kThreads);
  CHECK(gather <= cuda::kMaxBlocks && gather * cuda::kThreads * kPacksPerThread >= count * width);

  const SortPlan sort = PlanSort(count);
  CHECK(sort.tiles <= kMaxSortTiles && sort.tile_length % kSortRound == 0);
  CHECK(int64_t{sort.tiles} * sort.tile_length >= count &&
        (sort.tiles - 1ll) * sort.tile_length < count);

  for (const int32_t max_slices : {1, 7, kMaxSlices}) {
    SumArgs args = {};
    args.slots = count;
    args.max_slices = max_slices;
    const SumPlan sum = PlanSum(count, args.SliceLength(), width);
    CHECK(sum.slices <= max_slices && int64_t{sum.slices} * sum.slice_length >= count);
    CHECK((sum.slices - 1ll) * sum.slice_length < count);
    CHECK(sum.blocks * cuda::kThreads >= sum.slices * width && sum.blocks <= cuda::kMaxBlocks);
  }
  CHECK(count >> (SortPasses(count) * kDigitBits) == 0);
  const DotPlan dot = PlanDot(count, width);
  CHECK(dot.blocks * cuda::kThreads >> dot.lanes_log2 >= count && dot.blocks <= cuda::kMaxBlocks);
  CHECK(int64_t{RowsPerFillShare(count, width * 2, 9)} * 9 <= count);
}

__global__ void Nothing() {}

void CheckGridLimit() {
  cuda::Queue queue(nullptr);
  queue.Launch(Nothing, 0, cuda::kThreads);
  queue.Launch(Nothing, 1, cuda::kThreads);
  CHECK(queue.error() == cudaSuccess);
  queue.Launch(Nothing, (int64_t{1} << 32) + 1, cuda::kThreads);  // Would wrap to one block.
  queue.Launch(Nothing, 1, cuda::kThreads);
  CHECK(queue.error() == cudaErrorInvalidConfiguration);
}

void Main() {
  std::vector<int64_t> sizes = {10, 1000, 50257, 128256, kMaxInt32};
  for (int64_t power = 2; power < kMaxInt32; power *= 2)
    sizes.insert(sizes.end(), {power - 1, power, power + 1});
  int past_2_32 = 0;
  for (const int64_t r : sizes) {
    for (const int64_t w : sizes) {
      if (r * w > kMaxBytes / 4) continue;
      count = r, width = w;
      CheckLoss(2);
      CheckLoss(4);
      CheckEmbedding();
      past_2_32 += r * w > int64_t{1} << 32;
    }
  }
  CHECK(past_2_32 > 1000);
  CheckGridLimit();
}

}  // namespace
}  // namespace jaxlp

int main() { jaxlp::Main(); }
