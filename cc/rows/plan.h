// Launch geometry of the CUDA embedding kernels. Plain host code, so it is tested without a GPU.
#pragma once

#include "cc/cuda/geometry.h"
#include "cc/rows/args.h"

namespace jaxlp::rows {

// A block of the gather, or of the zero fill, covers this many packs a thread.
inline constexpr int kPacksPerThread = cuda::kLoadsInFlight;

constexpr int64_t BlocksForPacks(int64_t packs, int threads) {
  return CeilDiv(packs, threads * kPacksPerThread);
}

// Part of a warp takes each inner product, with about two packs of each row a thread.
struct DotPlan {
  int lanes_log2;
  int64_t blocks;
};

constexpr DotPlan PlanDot(int64_t slots, int64_t packs_per_row) {
  const int lanes_log2 =
      BitWidth(Max<int64_t>(Min<int64_t>(packs_per_row / 2, cuda::kWarp), 1) - 1);
  return {lanes_log2, CeilDiv(slots << lanes_log2, cuda::kThreads)};
}

// A block of the sort has a thread for each digit, and takes its tile a round at a time.
inline constexpr int kSortThreads = kDigits;
inline constexpr int kEntriesPerThread = 2;
inline constexpr int kSortRound = kSortThreads * kEntriesPerThread;

struct SortPlan {
  int32_t tiles, tile_length;
};

constexpr SortPlan PlanSort(int64_t count) {
  const int64_t length = RoundUp(Max<int64_t>(CeilDiv(count, kMaxSortTiles), 1), kSortRound);
  return {static_cast<int32_t>(CeilDiv(count, length)), static_cast<int32_t>(length)};
}

// The merge finds the ends of a run in two rounds, of one slice a thread.
inline constexpr int kMaxSlices = cuda::kThreads * cuda::kThreads;

struct SumPlan {
  int32_t slices, slice_length;
  int64_t blocks;  // A thread for each pack of each slice.
};

constexpr SumPlan PlanSum(int64_t count, int32_t slice_length, int64_t packs_per_row) {
  const int64_t slices = CeilDiv(count, slice_length);
  return {static_cast<int32_t>(slices), slice_length,
          CeilDiv(slices * packs_per_row, cuda::kThreads)};
}

// Sorting and merging wait on latency and leave memory idle, so each such launch also zeroes a
// share of the table's rows: about what the device can write meanwhile. The sum takes the others.
constexpr int32_t RowsPerFillShare(int64_t rows, int64_t row_bytes, int launches) {
  constexpr int64_t kShareBytes = 16 << 20;
  return static_cast<int32_t>(Min(rows / launches, kShareBytes / row_bytes));
}

}  // namespace jaxlp::rows
