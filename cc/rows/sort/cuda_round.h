// One round of the radix sort: a block orders some entries by a digit, and writes them out.
#pragma once

#include "cc/cuda/scan.h"
#include "cc/cuda/team.h"
#include "cc/rows/plan.h"

namespace jaxlp::cuda {

// How many entries with this digit the warp has met before this lane's. `met` keeps the counts.
__device__ __forceinline__ uint32_t RankInWarp(int digit, bool has_entry, uint16_t* met) {
  // A vote for each bit takes a fixed time. A match instruction slows with each distinct digit.
  uint32_t peers = __ballot_sync(kWholeWarp, has_entry);
#pragma unroll
  for (int bit = 1; bit < rows::kDigits; bit *= 2) {
    const uint32_t with_bit = __ballot_sync(kWholeWarp, (digit & bit) != 0);
    peers &= digit & bit ? with_bit : ~with_bit;
  }
  const uint32_t rank = met[digit] + LanesBefore(peers);
  __syncwarp();
  if (peers >> threadIdx.x % kWarp == 1) met[digit] = rank + 1;
  __syncwarp();
  return rank;
}

// One round's entries in the order of a digit. It lives in shared memory, and all threads make each
// call together.
class SortedRound {
 public:
  // Takes `size` entries. Returns how many have the digit `threadIdx.x`.
  __device__ uint32_t Sort(int pass, const rows::Entry* from, uint32_t size) {
    using namespace rows;
    const uint32_t lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    const uint32_t depth = (size + kSortThreads - 1) / kSortThreads;
    const auto index = [&](uint32_t k) { return (warp * depth + k) * kWarp + lane; };
    const auto has = [&](uint32_t k) { return k < depth && index(k) < size; };
    Entry entries[kEntriesPerThread] = {};
    uint32_t ranks[kEntriesPerThread] = {};
#pragma unroll
    for (uint32_t k = 0; k < kEntriesPerThread; ++k) {
      if (has(k)) entries[k] = from[index(k)];
    }
    for (int digit = lane; digit < kDigits; digit += kWarp) of_warp_[warp][digit] = 0;
    __syncwarp();
#pragma unroll
    for (uint32_t k = 0; k < kEntriesPerThread; ++k) {
      if (k < depth) ranks[k] = RankInWarp(DigitOf(entries[k], pass), has(k), of_warp_[warp]);
    }
    __syncthreads();

    uint32_t count = 0;
#pragma unroll
    for (uint16_t* of_warp : of_warp_) {
      const uint32_t before = count;
      count += of_warp[threadIdx.x];
      of_warp[threadIdx.x] = before;
    }
    starts_[threadIdx.x] = SumBefore(count);
    __syncthreads();
#pragma unroll
    for (uint32_t k = 0; k < kEntriesPerThread; ++k) {
      if (!has(k)) continue;
      const int digit = DigitOf(entries[k], pass);
      entries_[starts_[digit] + of_warp_[warp][digit] + ranks[k]] = BitCast<Words>(entries[k]);
    }
    return count;
  }

  // The entries with the digit `threadIdx.x` go to `place` and on. Neighbouring threads write
  // neighbouring words, since a scattered word costs the cache as much as eight that lie together.
  __device__ void Write(int pass, rows::Entry* to, uint32_t size, uint32_t place) {
    constexpr uint32_t kWords = sizeof(Words) / sizeof(uint32_t);
    shifts_[threadIdx.x] = place - starts_[threadIdx.x];
    __syncthreads();
#pragma unroll 4
    for (uint32_t word = threadIdx.x; word < size * kWords; word += rows::kSortThreads) {
      const uint32_t i = word / kWords;
      const int digit = rows::DigitOf({RowAt(i)}, pass);
      Words* const entry = reinterpret_cast<Words*>(to + (shifts_[digit] + i));
      entry->words[word % kWords] = entries_[i].words[word % kWords];
    }
  }

  // After `Write`.
  __device__ int32_t RowAt(uint32_t i) const { return BitCast<rows::Entry>(entries_[i]).row; }

 private:
  using Words = InWords<rows::Entry>;

  Words entries_[rows::kSortRound];
  // For each digit, first a warp's count, and then that of the warps before it.
  uint16_t of_warp_[rows::kSortThreads / kWarp][rows::kDigits];
  uint16_t starts_[rows::kDigits];  // In `entries_`.
  uint32_t shifts_[rows::kDigits];  // From there to the sorted list.
};

}  // namespace jaxlp::cuda
