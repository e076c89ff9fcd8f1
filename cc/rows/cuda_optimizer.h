// The sink that steps a row and its moments by the sum of its gradients, on CUDA. See
// cuda_whole_rows.h.
#pragma once

#include "cc/cuda/arithmetic.h"
#include "cc/rows/cuda_tile.h"
#include "cc/rows/update_args.h"

namespace jaxlp::cuda {

__device__ __forceinline__ void Prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
#endif
}

struct OptimizerSink {
  using M = Arithmetic;
  rows::TrainedRows trained;

  // A row's gradients, its moment and its weights would otherwise wait for memory in turn.
  __device__ void Expect(int32_t row, uint32_t column) const {
    const rows::Optimizer& optimizer = trained.optimizer;
    const int32_t stored = trained.StoredRow(row);
    const int64_t index = int64_t{stored} * trained.width + column;
    Prefetch(static_cast<const char*>(trained.table) + index * SizeOf(trained.dtype));
    if (optimizer.first.data) Prefetch(optimizer.first.data + index);
    if (optimizer.second.data)
      Prefetch(optimizer.second.data + (optimizer.row_wise ? stored : index));
  }

  template <int N>
  __device__ float Measure(const Floats<N>& gradient) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) squares = fmaf(gradient[i], gradient[i], squares);
    return squares;
  }

  // Steps a row-wise moment, and returns the row's scale.
  __device__ float Begin(int32_t row, float squares) const {
    const rows::Optimizer& optimizer = trained.optimizer;
    if (!optimizer.row_wise) return 1;
    float& moment = optimizer.second.data[trained.StoredRow(row)];
    moment = optimizer.second.Stepped<M>(moment, M::Divide(squares, trained.width));
    return optimizer.Scale<M>(*trained.factors, moment);
  }

  template <int N>
  __device__ void Write(int32_t row, uint32_t column, const Floats<N>& gradient,
                        float scale) const {
    using Moments = Pack<float, N>;
    const rows::Optimizer& optimizer = trained.optimizer;
    const int32_t stored = trained.StoredRow(row);
    const int64_t index = int64_t{stored} * trained.width + column;
    const bool has_first = optimizer.first.data;
    const bool has_second = optimizer.HasSecondOfEachElement();

    Floats<N> first = {};
    Floats<N> second = {};
    if (has_first) first = Moments::LoadWritable(optimizer.first.data + index).Widen();
    if (has_second) second = Moments::LoadWritable(optimizer.second.data + index).Widen();
    Floats<N> weights = LoadWritable<N>(trained.dtype, trained.table, index);
    const rows::Factors factors = *trained.factors;
#pragma unroll
    for (int i = 0; i < N; ++i)
      weights[i] = optimizer.Step<M>(factors, gradient[i], scale, weights[i], first[i], second[i]);
    if (has_first) Moments::Round(first).Store(optimizer.first.data + index);
    if (has_second) Moments::Round(second).Store(optimizer.second.data + index);

    if (trained.seeds) {
      const rows::Noise noise = trained.NoiseOf(stored);
      const rows::Precision precision =
          WithTypeOnDevice(trained.dtype, [](auto type) { return rows::PrecisionOf(type); });
#pragma unroll
      for (int i = 0; i < N; ++i)
        weights[i] = rows::RoundStochastically<M>(weights[i], noise.At(column + i), precision);
    }
    StoreRounded(trained.dtype, trained.table, index, weights);
  }
};

}  // namespace jaxlp::cuda
