// The sink that steps a row and its moments by the sum of its gradients, on the CPU.
#pragma once

#include "cc/rows/cpu_dot.h"
#include "cc/rows/cpu_sink.h"
#include "cc/rows/math.h"
#include "cc/rows/update_args.h"

namespace jaxlp::cpu {
namespace {

template <typename T>
class OptimizerSink final : public Sink {
 public:
  // The rows that it is given count from `first_row`.
  OptimizerSink(const rows::TrainedRows& trained, int32_t first_row)
      : trained_(trained), first_row_(first_row) {}

  void Expect(const int32_t* rows, int count) const override {
    const rows::Optimizer& optimizer = trained_.optimizer;
    const int64_t width = trained_.width;
    const auto prefetch = [&](const auto* data, int64_t row) {
      PrefetchSpan(data + row * width, Min<int64_t>(width * sizeof(*data), 512));
    };
    for (int k = 0; k < count; ++k) {
      const int64_t row = trained_.StoredRow(first_row_ + rows[k]);
      prefetch(static_cast<const T*>(trained_.table), row);
      if (optimizer.first.data) prefetch(optimizer.first.data, row);
      if (optimizer.HasSecondOfEachElement()) prefetch(optimizer.second.data, row);
      if (optimizer.row_wise) Prefetch(optimizer.second.data + row);
    }
  }

  void Write(const int32_t* rows, int count, const float* sums) const override {
    const rows::TrainedRows trained = trained_;  // The stores cannot alias a copy.
    const rows::Factors factors = *trained.factors;
    int32_t stored[Batches::kMostRows];
    float scales[Batches::kMostRows];
    for (int k = 0; k < count; ++k) {
      stored[k] = trained.StoredRow(first_row_ + rows[k]);
      scales[k] = 1;
    }
    if (trained.optimizer.row_wise) StepRowWiseMoments(stored, count, sums, scales);
    for (int k = 0; k < count; ++k)
      StepRow(trained, factors, stored[k], sums + int64_t{k} * trained.width, scales[k]);
  }

 private:
  using M = Arithmetic;

  // Each lane takes a row, since a root and a division cost as much for one as for all.
  void StepRowWiseMoments(const int32_t* rows, int count, const float* sums, float* scales) const {
    const rows::Optimizer& optimizer = trained_.optimizer;
    const int64_t width = trained_.width;
    float squares[Batches::kMostRows] = {};
    float moments[Batches::kMostRows] = {};
    for (int k = 0; k < count; ++k) {
      squares[k] = Dot(sums + k * width, sums + k * width, width);
      moments[k] = optimizer.second.data[rows[k]];
    }
    for (int k = 0; k < count; k += kLanes) {
      const Vec means = Load(squares + k) / static_cast<float>(width);
      const Vec stepped = optimizer.second.Stepped<M>(Load(moments + k), means);
      Store(moments + k, stepped);
      Store(scales + k, optimizer.Scale<M>(*trained_.factors, stepped));
    }
    for (int k = 0; k < count; ++k) optimizer.second.data[rows[k]] = moments[k];
  }

  static JAXLP_INLINE void StepRow(const rows::TrainedRows& trained, rows::Factors factors,
                                   int32_t row, const float* gradient, float scale) {
    const rows::Optimizer& optimizer = trained.optimizer;
    const int64_t start = int64_t{row} * trained.width;
    T* const weights = static_cast<T*>(trained.table) + start;
    float* const firsts = optimizer.first.data ? optimizer.first.data + start : nullptr;
    float* const seconds =
        optimizer.HasSecondOfEachElement() ? optimizer.second.data + start : nullptr;
    const rows::Noise noise = trained.NoiseOf(row);
    ForEachVector(0, trained.width, [&](int64_t i, auto count) {
      Vec first = firsts ? Load(firsts + i, count) : Vec{};
      Vec second = seconds ? Load(seconds + i, count) : Vec{};
      Vec weight = optimizer.Step<M>(factors, Load(gradient + i, count), M::Splat(scale),
                                     Load(weights + i, count), first, second);
      if (firsts) Store(firsts + i, first, count);
      if (seconds) Store(seconds + i, second, count);
      if (sizeof(T) == 2 && trained.seeds) {
        const Words columns = Words(LaneIndex()) + static_cast<uint32_t>(i);
        weight = rows::RoundStochastically<M, T>(weight, noise.At(columns));
      }
      Store(weights + i, weight, count);
    });
  }

  rows::TrainedRows trained_;
  int32_t first_row_;
};

}  // namespace
}  // namespace jaxlp::cpu
