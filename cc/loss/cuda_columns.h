// Rows whose types are known only at run time, for the kernels that read several at once.
//
// Such rows differ in type, and may differ in width, so their packs do not line up. Each lane loads
// single elements instead, and a warp's loads are neighbours.
#pragma once

#include "cc/loss/cuda_seat.h"
#include "cc/loss/rows.h"

namespace jaxlp::cuda {
namespace {

constexpr int kColumnsAtOnce = 8;
using Columns = Places<kColumnsAtOnce, 1>;
using ColumnValues = Floats<kColumnsAtOnce>;

__device__ inline Rounds<kColumnsAtOnce, 1> ColumnRounds(const Seat& seat, uint32_t end) {
  return {seat.team, kWarp, 0, end};
}

inline Extent ColumnExtent(const Rows& rows, int64_t columns) {
  Extent extent = ExtentOf(rows, columns);
  extent.round_bytes = kColumnsAtOnce * SizeOf(rows.dtype);
  extent.fewest_lanes = kWarp;
  return extent;
}

// Elements on their way from memory. Fetch from every array first, so that the loads overlap.
class Fetched {
 public:
  // `offset` is that of the row. Absent columns, and all those of a null array, hold 0.
  // These are ordinary loads, since a gradient may take the array's place.
  __device__ __forceinline__ Fetched(DType dtype, const void* data, int64_t offset, Columns columns)
      : dtype_(dtype) {
    if (!data) return;
    const auto fetch = [&](const auto* row) {
      const auto* first = row + offset + columns.first;
#pragma unroll
      for (int i = 0; i < kColumnsAtOnce; ++i) {
        if (columns.Has(i)) bits_[i] = __ldca(first + columns.Distance(i));
      }
    };
    SizeOf(dtype) == 2 ? fetch(static_cast<const uint16_t*>(data))
                       : fetch(static_cast<const uint32_t*>(data));
  }

  __device__ __forceinline__ ColumnValues Widen() const {
    ColumnValues values;
    WithTypeOnDevice(dtype_, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kColumnsAtOnce; ++i)
        values[i] = Pack<decltype(type), 1>{{bits_[i]}}.Widen()[0];
    });
    return values;
  }

  // With absent columns masked.
  __device__ __forceinline__ ColumnValues AsLogits(Columns columns) const {
    ColumnValues values = Widen();
#pragma unroll
    for (int i = 0; i < kColumnsAtOnce; ++i) values[i] = columns.Has(i) ? values[i] : -kInfinity;
    return values;
  }

 private:
  DType dtype_;
  uint32_t bits_[kColumnsAtOnce] = {};
};

// A thread's part of a row of a gradient: `of(columns)` for a kept row's classes, and otherwise 0.
// No other thread reads these columns, so the gradient may lie over an array that `of` reads.
template <typename Function>
__device__ __forceinline__ void WriteColumns(const Rows& rows, const Seat& seat, Gradient gradient,
                                             Function of) {
  const uint32_t live = rows.Skips(seat.row) ? 0 : rows.Classes();
  const auto rounds = ColumnRounds(seat, rows.width);
#pragma unroll 1
  for (int round = 0; round < rounds.Count(); ++round) {
    const Columns all = rounds[round];
    ColumnValues values = {};
    if (all.first < live) {
      const Columns classes = {all.first, live, all.stride};
      values = of(classes);
#pragma unroll
      for (int i = 0; i < kColumnsAtOnce; ++i) values[i] = classes.Has(i) ? values[i] : 0;
    }
    WithTypeOnDevice(gradient.dtype, [&](auto type) {
      using Out = decltype(type);
      Out* first = static_cast<Out*>(gradient.data) + rows.Offset(seat.row) + all.first;
#pragma unroll
      for (int i = 0; i < kColumnsAtOnce; ++i) {
        if (all.Has(i)) Pack<Out, 1>::Round({values[i]}).Store(first + all.Distance(i));
      }
    });
  }
}

}  // namespace
}  // namespace jaxlp::cuda
