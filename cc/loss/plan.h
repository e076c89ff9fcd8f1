// How the CUDA kernels share rows among threads. Plain host code, so it is tested without a GPU.
#pragma once

#include "cc/cuda/geometry.h"
#include "cc/loss/args.h"
#include "cc/loss/top_k_args.h"

namespace jaxlp::loss {

// Each row gets a team of `splits << lanes_log2` threads: part of a block, a block, or several.
struct RowPlan {
  int lanes_log2;  // Threads of one block that work on a row.
  int32_t splits;  // Blocks that work on a row. More than one only if each is a whole block.
  int64_t blocks;
};

// The plan whose team is nearest above `team` threads.
constexpr RowPlan PlanTeams(int64_t rows, int64_t team) {
  const int lanes_log2 = BitWidth(Min<int64_t>(Max<int64_t>(team, 1), cuda::kThreads) - 1);
  const int64_t splits = Max<int64_t>(CeilDiv(team, cuda::kThreads), 1);
  return {lanes_log2, static_cast<int32_t>(splits),
          CeilDiv(rows << lanes_log2, cuda::kThreads) * splits};
}

// The gradient has nothing to merge, so its teams are wide: two rounds of loads a thread.
constexpr RowPlan PlanGradient(int64_t rows, int64_t row_bytes) {
  return PlanTeams(rows, CeilDiv(row_bytes, cuda::kPackBytes * 2 * cuda::kLoadsInFlight));
}

// A reduction pays to merge its threads, so it takes small teams as long as they fill the device.
constexpr RowPlan PlanReduction(int64_t rows, int64_t row_bytes) {
  constexpr int64_t kPacksPerThread = 32;
  constexpr int64_t kBusyBlocks = 512;
  const int64_t packs = CeilDiv(row_bytes, cuda::kPackBytes);
  const int64_t widest = CeilDiv(packs, cuda::kLoadsInFlight);
  const int64_t efficient = Max(Min<int64_t>(CeilDiv(packs, kPacksPerThread), cuda::kThreads),
                                Min<int64_t>(widest, 8));  // Eight packs are one cache line.
  // Splitting starts below kBusyBlocks rows and at most doubles that, so the partials fit.
  const int64_t busy = kBusyBlocks * cuda::kThreads / Max<int64_t>(rows, 1);
  return PlanTeams(rows, Max(efficient, Min(busy, widest)));
}

// Top-k gives a block to each part of a row.
struct TopKPlan {
  uint32_t parts, part_length;
};

// Rows are cut only if they are too few to fill the device, and long enough to pay for a merge.
constexpr TopKPlan PlanTopK(int64_t rows, int64_t classes, int64_t k) {
  constexpr int64_t kShortestPart = 32 << 10;
  const int64_t lists = Min<int64_t>(kTopKScratchBytes / sizeof(Candidate) / k, 512);
  const int64_t affordable = Min<int64_t>(lists / Max<int64_t>(rows, 1), cuda::kThreads);
  const int64_t parts = Max<int64_t>(Min(affordable, classes / kShortestPart), 1);
  return {static_cast<uint32_t>(parts), static_cast<uint32_t>(CeilDiv(classes, parts))};
}

}  // namespace jaxlp::loss
