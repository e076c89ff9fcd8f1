// The sink that steps a row and its moments by the sum of its gradients, on CUDA. See
// sums/cuda_whole_rows.h.
#pragma once

#include "cc/cuda/arithmetic.h"
#include "cc/rows/cuda_tile.h"
#include "cc/rows/step/args.h"

namespace jaxlp::cuda {

template <int N>
__device__ __forceinline__ float SquaresOf(const Floats<N>& gradient) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) squares = fmaf(gradient[i], gradient[i], squares);
  return squares;
}

struct OptimizerSink {
  using M = Arithmetic;
  rows::TrainedRows trained;

  // The other functions take a row by this number.
  __device__ int32_t Locate(int32_t row, uint32_t /*entry*/) const {
    return trained.StoredRow(row);
  }

  // A row's gradients, its moment and its weights would otherwise wait for memory in turn.
  __device__ void Expect(int32_t row, uint32_t column) const {
    const rows::Optimizer& optimizer = trained.optimizer;
    const int64_t index = int64_t{row} * trained.width + column;
    Prefetch(static_cast<const char*>(trained.table) + index * SizeOf(trained.dtype));
    if (optimizer.first.data) Prefetch(optimizer.first.data + index);
    if (optimizer.second.data) Prefetch(optimizer.second.data + (optimizer.row_wise ? row : index));
  }

  template <int N>
  __device__ float Measure(const Floats<N>& gradient) const {
    return SquaresOf(gradient);
  }

  __device__ bool IsAllOrNothing() const { return trained.optimizer.row_wise; }

  // A row's stepped row-wise moment, and its scale.
  struct Begun {
    float moment = 0, scale = 1;
  };

  __device__ Begun Begin(int32_t row, float squares) const {
    const rows::Optimizer& optimizer = trained.optimizer;
    if (!optimizer.row_wise) return {};
    const float before = optimizer.second.data[row];
    const float moment = optimizer.second.Stepped<M>(before, M::Divide(squares, trained.width));
    return {moment, optimizer.Scale<M>(trained.FactorsOfStep(), moment)};
  }

  // A pack's new weights and moments. It goes well if every rounded weight is finite.
  template <int N>
  struct Stepped {
    Floats<N> weights, firsts, seconds;
    bool goes_well;
  };

  // Each stage has a loop of its own, so that a pack makes each choice once.
  template <int N>
  __device__ Stepped<N> Try(int32_t row, uint32_t column, const Floats<N>& gradient,
                            Begun begun) const {
    using Moments = Pack<float, N>;
    const rows::Optimizer& optimizer = trained.optimizer;
    const int64_t index = int64_t{row} * trained.width + column;
    Stepped<N> pack = {};
    if (optimizer.first.data)
      pack.firsts = Moments::LoadWritable(optimizer.first.data + index).Widen();
    if (optimizer.HasSecondOfEachElement())
      pack.seconds = Moments::LoadWritable(optimizer.second.data + index).Widen();
    pack.weights = LoadWritable<N>(trained.dtype, trained.table, index);

    const rows::Factors factors = trained.FactorsOfStep();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pack.weights[i] = optimizer.Step<M>(factors, gradient[i], begun.scale, pack.weights[i],
                                          pack.firsts[i], pack.seconds[i]);
    }
    if (trained.seeds) RoundAtRandom(trained.NoiseOf(row), column, pack.weights);
    pack.goes_well = true;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.goes_well &= IsFinite(pack.weights[i]);
    return pack;
  }

  // An element whose weight is not finite stays as it is.
  template <int N>
  __device__ void Write(int32_t row, uint32_t column, const Stepped<N>& pack) const {
    const int64_t index = int64_t{row} * trained.width + column;
    if (pack.goes_well) return Store(index, pack);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (IsFinite(pack.weights[i]))
        Store<1>(index + i, {{pack.weights[i]}, {pack.firsts[i]}, {pack.seconds[i]}});
    }
  }

  __device__ void Commit(int32_t row, Begun begun) const {
    const rows::Optimizer& optimizer = trained.optimizer;
    if (optimizer.row_wise) optimizer.second.data[row] = begun.moment;
  }

  template <int N>
  __device__ void RoundAtRandom(rows::Noise noise, uint32_t column, Floats<N>& weights) const {
    WithTypeOnDevice(trained.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        weights[i] = rows::RoundStochastically<M, decltype(type)>(weights[i], noise.At(column + i));
    });
  }

  // Once it is rounded to the table's type.
  __device__ bool IsFinite(float weight) const {
    const auto overflow = [](auto type) { return rows::PrecisionOf(type).overflow; };
    return fabsf(weight) < WithTypeOnDevice(trained.dtype, overflow);
  }

  template <int N>
  __device__ void Store(int64_t index, const Stepped<N>& pack) const {
    using Moments = Pack<float, N>;
    const rows::Optimizer& optimizer = trained.optimizer;
    if (optimizer.first.data) Moments::Round(pack.firsts).Store(optimizer.first.data + index);
    if (optimizer.HasSecondOfEachElement())
      Moments::Round(pack.seconds).Store(optimizer.second.data + index);
    StoreRounded(trained.dtype, trained.table, index, pack.weights);
  }
};

}  // namespace jaxlp::cuda
