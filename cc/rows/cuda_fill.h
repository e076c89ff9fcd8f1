// Zeroing of the rows that no id adds to, by extra blocks of a sum's launches.
#pragma once

#include "cc/rows/cuda_tile.h"

namespace jaxlp::cuda {

// One launch's share of the table.
struct ZeroFill {
  uint4* first_row;
  const uint8_t* touched;  // Rows to leave alone, or null while they are not yet known.
  uint32_t rows, packs_per_row;

  int64_t Blocks(int threads) const {
    return rows::BlocksForPacks(int64_t{rows} * packs_per_row, threads);
  }

  __device__ void Run(uint32_t block) const {
    const FlatTile tile(block, packs_per_row);
    bool empty[rows::kPacksPerThread];
#pragma unroll
    for (int k = 0; k < rows::kPacksPerThread; ++k) {
      empty[k] = tile[k].row < rows && !(touched && __ldg(touched + tile[k].row));
    }
#pragma unroll
    for (int k = 0; k < rows::kPacksPerThread; ++k) {
      if (empty[k]) __stwb(first_row + tile[k].index, uint4{});
    }
  }
};

// Hands out the table's rows to the launches, in order.
class FillShares {
 public:
  FillShares(const rows::SumArgs& args, int launches)
      : args_(args),
        row_bytes_(args.to.RowBytes()),
        share_(rows::RowsPerFillShare(args.to.rows, row_bytes_, launches)) {}

  // Only a sort finds the touched rows, and only whole packs can be shared out.
  bool Possible() const {
    return !args_.accumulate && !args_.ascending && row_bytes_ % kPackBytes == 0;
  }

  ZeroFill Next(bool touched_known) { return Take(share_, touched_known); }
  ZeroFill Remainder() { return Take(args_.to.rows - taken_, /*touched_known=*/true); }

 private:
  ZeroFill Take(int32_t rows, bool touched_known) {
    if (!Possible()) return {};
    const uint32_t packs_per_row = row_bytes_ / kPackBytes;
    const int64_t first = taken_;
    taken_ += rows;
    return {static_cast<uint4*>(args_.to.data) + first * packs_per_row,
            touched_known ? args_.touched + first : nullptr, static_cast<uint32_t>(rows),
            packs_per_row};
  }

  const rows::SumArgs& args_;
  int64_t row_bytes_;
  int32_t share_, taken_ = 0;
};

}  // namespace jaxlp::cuda
