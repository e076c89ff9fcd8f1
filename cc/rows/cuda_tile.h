// How threads cover the rows of a matrix.
#pragma once

#include "cc/cuda/quantized.h"
#include "cc/cuda/team.h"
#include "cc/rows/plan.h"

namespace jaxlp::cuda {

// The numbers of columns that a thread can take at once from the rows of some matrices. Such a
// number divides the width, and leaves each access aligned.
class PackSizes {
 public:
  explicit PackSizes(int32_t width) : columns_(width) {}
  explicit PackSizes(const rows::Side& side) : PackSizes(PackSizes(side.width).And(side)) {}

  // Those that also suit a matrix at `data`, which may be null.
  PackSizes And(const void* data, int element_bytes) const {
    return PackSizes(columns_ | AddressOf(data) % kPackBytes / element_bytes);
  }
  PackSizes And(const rows::Side& side) const {
    return side.quantized.Exists() ? And(side.quantized) : And(side.data, SizeOf(side.dtype));
  }
  PackSizes And(const Quantized& matrix) const {
    const int32_t offset = AddressOf(matrix.codes.data) % kPackBytes * 8;
    return PackSizes(columns_ | matrix.run | offset / BitsOf(matrix.codes.storage));
  }
  PackSizes And(const rows::Partials& partials) const { return And(partials.data, sizeof(float)); }

  // `size` is a power of two.
  bool Has(int size) const { return columns_ % size == 0; }

 private:
  int32_t columns_;  // Each size divides this.
};

// Calls `visit` with a value of the type, and the number of elements that a thread takes at once:
// the largest of 8, 4 and 1 that fits a pack and is among `sizes`, but at most `kMost`.
template <int kMost = 8, typename Visitor>
void WithTypeAndPackSize(DType dtype, PackSizes sizes, Visitor visit) {
  WithType(dtype, [&](auto type) {
    if constexpr (Min(kPackSize<decltype(type)>, kMost) == 8) {
      if (sizes.Has(8)) return visit(type, Count<8>{});
    }
    if (sizes.Has(4)) return visit(type, Count<4>{});
    return visit(type, Count<1>{});
  });
}

// The same for a source, which may be quantized. A thread then takes `kMost` elements, or one.
template <int kMost = 8, typename Visitor>
void WithSourceAndPackSize(const rows::Side& source, PackSizes sizes, Visitor visit) {
  if (!source.quantized.Exists()) return WithTypeAndPackSize<kMost>(source.dtype, sizes, visit);
  if (sizes.Has(kMost)) return visit(AnyCode{}, Count<kMost>{});
  visit(AnyCode{}, Count<1>{});
}

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> LoadFrom(const rows::Side& source, int32_t row,
                                               uint32_t column) {
  if constexpr (std::is_same_v<T, AnyCode>) {
    return Pack<T, N>::Load(source.quantized, row, column);
  } else {
    return Pack<T, N>::Load(source.At<T>(row) + column);
  }
}

// The N elements from `index` on, of an array that the kernel may also write.
template <int N>
__device__ __forceinline__ Floats<N> LoadWritable(DType dtype, const void* data, int64_t index) {
  return WithTypeOnDevice(dtype, [&](auto type) {
    using T = decltype(type);
    return Pack<T, N>::LoadWritable(static_cast<const T*>(data) + index).Widen();
  });
}

template <int N>
__device__ __forceinline__ void StoreRounded(DType dtype, void* data, int64_t index,
                                             const Floats<N>& values) {
  WithTypeOnDevice(dtype, [&](auto type) {
    using T = decltype(type);
    Pack<T, N>::Round(values).Store(static_cast<T*>(data) + index);
  });
}

// One of the packs of rows that are laid end to end.
struct Place {
  int64_t index;
  uint32_t row, pack;
};

// Locates packs without dividing, which would take most of a gather's instructions.
class FlatRows {
 public:
  FlatRows() = default;
  // `Next` goes `stride` packs further.
  explicit FlatRows(uint32_t packs_per_row, uint32_t stride = 0)
      : reciprocal_(~uint64_t{0} / packs_per_row),
        packs_per_row_(packs_per_row),
        stride_(stride),
        rows_per_stride_(stride / packs_per_row),
        packs_left_over_(stride % packs_per_row) {}

  JAXLP_INLINE uint32_t PacksPerRow() const { return packs_per_row_; }

  // The reciprocal gives the row, or the one before it.
  __device__ Place At(int64_t index) const {
    const uint32_t row = static_cast<__uint128_t>(static_cast<uint64_t>(index)) * reciprocal_ >> 64;
    return Wrapped({index, row, static_cast<uint32_t>(index) - row * packs_per_row_});
  }

  // This thread's first pack, when its block covers `kPacksPerThread` strides.
  __device__ Place First(uint32_t block) const {
    return At(int64_t{block} * (stride_ * rows::kPacksPerThread) + threadIdx.x);
  }

  __device__ Place Next(Place place) const {
    return Wrapped(
        {place.index + stride_, place.row + rows_per_stride_, place.pack + packs_left_over_});
  }

 private:
  __device__ Place Wrapped(Place place) const {
    if (place.pack < packs_per_row_) return place;
    return {place.index, place.row + 1, place.pack - packs_per_row_};
  }

  uint64_t reciprocal_;
  uint32_t packs_per_row_, stride_, rows_per_stride_, packs_left_over_;
};

// The lanes of a warp that share one row. Every lane of the warp has to call `Sum` and `All`.
struct RowTeam {
  uint32_t lanes, lane, index;

  __device__ explicit RowTeam(int lanes_log2)
      : lanes(1 << lanes_log2),
        lane(threadIdx.x & (lanes - 1)),
        index(blockIdx.x * (kThreads >> lanes_log2) + (threadIdx.x >> lanes_log2)) {}

  // The sum over the team, for all of its lanes.
  template <typename T>
  __device__ T Sum(T value) const {
    Addend<T> addend = {value};
    MergeInWarp(addend, lanes);
    return addend.value;
  }

  __device__ bool All(bool vote) const {
    const uint32_t against = __ballot_sync(kWholeWarp, !vote) >> (threadIdx.x % kWarp - lane);
    return against << (kWarp - lanes) == 0;
  }

  template <typename T>
  struct Addend {
    T value;
    __device__ void Merge(Addend other) { value += other.value; }
  };
};

}  // namespace jaxlp::cuda
