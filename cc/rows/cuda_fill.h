// Zeroing of the rows that no id adds to, by extra blocks of a sum's launches.
#pragma once

#include "cc/rows/cuda_tile.h"

namespace jaxlp::cuda {

// One launch's share of the table.
struct ZeroFill {
  uint4* first_row;
  const uint8_t* touched;  // Rows to leave alone, or null while they are not yet known.
  uint32_t rows;
  FlatRows packs;
  int64_t blocks;

  __device__ void Run(uint32_t block) const {
    const Place first = packs.First(block);
    bool empty[rows::kPacksPerThread];
    Place place = first;
#pragma unroll
    for (int k = 0; k < rows::kPacksPerThread; ++k, place = packs.Next(place)) {
      empty[k] = place.row < rows && !(touched && __ldg(touched + place.row));
    }
    place = first;
#pragma unroll
    for (int k = 0; k < rows::kPacksPerThread; ++k, place = packs.Next(place)) {
      if (empty[k]) __stwb(first_row + place.index, uint4{});
    }
  }
};

// Hands out a table's rows to the launches, in order. Without a table, every share is empty.
class FillShares {
 public:
  FillShares() = default;
  // The rows have to be whole packs. The sort marks in `touched` those that it finds.
  FillShares(const rows::Side& table, uint8_t* touched, int shares)
      : table_(table),
        touched_(touched),
        share_(rows::RowsPerFillShare(table.rows, table.RowBytes(), shares)) {}

  // Null without a table.
  uint8_t* Touched() const { return touched_; }

  ZeroFill Next(int threads, bool touched_known, int shares = 1) {
    return Take(shares * share_, threads, touched_known);
  }
  ZeroFill Remainder(int threads) {
    return Take(table_.rows - taken_, threads, /*touched_known=*/true);
  }

 private:
  ZeroFill Take(uint32_t rows, int threads, bool touched_known) {
    if (!touched_) return {};
    const uint32_t packs_per_row = table_.RowBytes() / kPackBytes;
    const int64_t first = taken_;
    taken_ += rows;
    return {static_cast<uint4*>(table_.data) + first * packs_per_row,
            touched_known ? touched_ + first : nullptr, rows, FlatRows(packs_per_row, threads),
            rows::BlocksForPacks(int64_t{rows} * packs_per_row, threads)};
  }

  rows::Side table_ = {};
  uint8_t* touched_ = nullptr;
  int32_t share_ = 0, taken_ = 0;
};

}  // namespace jaxlp::cuda
