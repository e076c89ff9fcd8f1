// How threads cover the rows of a matrix.
#pragma once

#include "cc/cuda/pack.h"
#include "cc/rows/plan.h"

namespace jaxlp::cuda {

// Calls `visit` with values of both types, and the number of elements that a thread takes at once:
// a pack of the narrower type where rows are whole packs, otherwise one.
template <typename Visitor>
void WithTypesAndPackSize(DType first, DType second, int32_t width, Visitor visit) {
  WithTypes(first, second, [&](auto a, auto b) {
    constexpr int N = Max(kPackSize<decltype(a)>, kPackSize<decltype(b)>);
    if (width % N == 0) return visit(a, b, std::integral_constant<int, N>{});
    return visit(a, b, std::integral_constant<int, 1>{});
  });
}

// Locates the packs that a block covers when rows are laid end to end, with one 64-bit division.
class FlatTile {
 public:
  struct Place {
    int64_t index;
    uint32_t row, pack;
  };

  __device__ FlatTile(uint32_t block, uint32_t packs_per_row)
      : packs_per_row_(packs_per_row),
        first_(int64_t{block} * blockDim.x * rows::kPacksPerThread),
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

}  // namespace jaxlp::cuda
