// Zeroing of the rows that no id adds to, by extra blocks of the scatter's launches.
#pragma once

#include "cc/cuda/pack.h"
#include "cc/embedding/plan.h"

namespace jaxlp::cuda {

// Locates the packs that a block covers when rows are laid end to end, with one 64-bit division.
class FlatTile {
 public:
  struct Place {
    int64_t index;
    uint32_t row, pack;
  };

  __device__ FlatTile(uint32_t block, uint32_t packs_per_row)
      : packs_per_row_(packs_per_row),
        first_(int64_t{block} * blockDim.x * embedding::kPacksPerThread),
        row_(first_ / packs_per_row),
        pack_(first_ - int64_t{row_} * packs_per_row) {}

  // This thread's k-th pack.
  __device__ Place operator[](int k) const {
    const uint32_t step = k * blockDim.x + threadIdx.x, along = pack_ + step;
    return {first_ + step, row_ + along / packs_per_row_, along % packs_per_row_};
  }

 private:
  uint32_t packs_per_row_;
  int64_t first_;
  uint32_t row_, pack_;
};

// One launch's share of the table.
struct ZeroFill {
  uint4* first_row;
  const uint8_t* touched;  // Rows to leave alone, or null while they are not yet known.
  uint32_t rows, packs_per_row;

  int64_t Blocks(int threads) const {
    return embedding::BlocksForPacks(int64_t{rows} * packs_per_row, threads);
  }

  __device__ void Run(uint32_t block) const {
    const FlatTile tile(block, packs_per_row);
    bool empty[embedding::kPacksPerThread];
#pragma unroll
    for (int k = 0; k < embedding::kPacksPerThread; ++k) {
      empty[k] = tile[k].row < rows && !(touched && __ldg(touched + tile[k].row));
    }
#pragma unroll
    for (int k = 0; k < embedding::kPacksPerThread; ++k) {
      if (empty[k]) ST(first_row + tile[k].index, uint4{});
    }
  }
};

// Hands out the table's rows to the launches, in order.
class FillShares {
 public:
  FillShares(const embedding::ScatterArgs& args, int launches)
      : args_(args),
        row_bytes_(int64_t{args.lookup.width} * SizeOf(args.table_dtype)),
        share_(embedding::RowsPerFillShare(args.lookup.rows, row_bytes_, launches)) {}

  // Rows that are not whole packs cannot be shared out, and the caller zeroes the table at once.
  bool Possible() const { return row_bytes_ % kPackBytes == 0; }

  ZeroFill Next(bool touched_known) { return Take(share_, touched_known); }
  ZeroFill Remainder() { return Take(args_.lookup.rows - taken_, /*touched_known=*/true); }

 private:
  ZeroFill Take(int32_t rows, bool touched_known) {
    if (!Possible()) return {};
    const uint32_t packs_per_row = row_bytes_ / kPackBytes;
    const int64_t first = taken_;
    taken_ += rows;
    return {static_cast<uint4*>(args_.table) + first * packs_per_row,
            touched_known ? args_.touched + first : nullptr, static_cast<uint32_t>(rows),
            packs_per_row};
  }

  const embedding::ScatterArgs& args_;
  int64_t row_bytes_;
  int32_t share_, taken_ = 0;
};

}  // namespace jaxlp::cuda
