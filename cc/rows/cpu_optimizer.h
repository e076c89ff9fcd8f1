// The sink that steps a row and its moments by the sum of its gradients, on the CPU.
#pragma once

#include "cc/rows/cpu_dot.h"
#include "cc/rows/cpu_sink.h"
#include "cc/rows/math.h"
#include "cc/rows/update_args.h"

namespace jaxlp::cpu {
namespace {

// The step of one row's weights, and of the moments that each of them has to itself.
template <typename T>
class RowStep {
 public:
  JAXLP_INLINE RowStep(const rows::TrainedRows& trained, rows::Factors factors, int32_t row,
                       const float* gradient, float scale)
      : trained_(trained),
        factors_(factors),
        row_(row),
        start_(int64_t{row} * trained.width),
        gradient_(gradient),
        scale_(scale) {}

  // Whether every rounded weight would be finite. It writes nothing.
  JAXLP_INLINE bool StaysFinite() const {
    bool finite = true;
    ForEachVector(0, trained_.width, [&](int64_t i, auto count) {
      const Vec weight = Stepped(Read(i, count), i, count).weight;
      if (__builtin_expect(AllBelow(weight, kPrecision.largest), true)) return;
      finite &= AllBelow(Rounded(weight, trained_.NoiseOf(row_), i), kPrecision.overflow);
    });
    return finite;
  }

  // Leaves out each element whose rounded weight is not finite.
  JAXLP_INLINE void Write() const {
    const rows::Optimizer& optimizer = trained_.optimizer;
    const rows::Noise noise = trained_.NoiseOf(row_);
    ForEachVector(0, trained_.width, [&](int64_t i, auto count) {
      const Elements before = Read(i, count);
      Elements after = Stepped(before, i, count);
      after.weight = Rounded(after.weight, noise, i);
      if (__builtin_expect(!AllBelow(after.weight, kPrecision.overflow), false)) {
        const Ints finite = rows::Magnitude<M>(after.weight) < kPrecision.overflow;
        after.weight = finite ? after.weight : before.weight;
        after.first = finite ? after.first : before.first;
        after.second = finite ? after.second : before.second;
      }
      const int64_t index = start_ + i;
      if (optimizer.first.data) Store(optimizer.first.data + index, after.first, count);
      if (optimizer.HasSecondOfEachElement())
        Store(optimizer.second.data + index, after.second, count);
      Store(static_cast<T*>(trained_.table) + index, after.weight, count);
    });
  }

 private:
  using M = Arithmetic;
  static constexpr rows::Precision kPrecision = rows::PrecisionOf(T{});

  struct Elements {
    Vec weight, first, second;
  };

  template <typename Count>
  JAXLP_INLINE Elements Read(int64_t i, Count count) const {
    const rows::Optimizer& optimizer = trained_.optimizer;
    const int64_t index = start_ + i;
    Elements elements = {Load(static_cast<const T*>(trained_.table) + index, count)};
    if (optimizer.first.data) elements.first = Load(optimizer.first.data + index, count);
    if (optimizer.HasSecondOfEachElement())
      elements.second = Load(optimizer.second.data + index, count);
    return elements;
  }

  template <typename Count>
  JAXLP_INLINE Elements Stepped(Elements x, int64_t i, Count count) const {
    x.weight = trained_.optimizer.template Step<M>(factors_, Load(gradient_ + i, count),
                                                   M::Splat(scale_), x.weight, x.first, x.second);
    return x;
  }

  // Without seeds, the store rounds it to nearest.
  JAXLP_INLINE Vec Rounded(Vec weight, rows::Noise noise, int64_t i) const {
    if (sizeof(T) == 4 || !trained_.seeds) return weight;
    const Words columns = Words(LaneIndex()) + static_cast<uint32_t>(i);
    return rows::RoundStochastically<M, T>(weight, noise.At(columns));
  }

  JAXLP_INLINE static bool AllBelow(Vec weight, float limit) {
    return M::AllBelow(rows::Magnitude<M>(weight), limit);
  }

  const rows::TrainedRows& trained_;
  rows::Factors factors_;
  int32_t row_;
  int64_t start_;
  const float* gradient_;
  float scale_;
};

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
    for (int k = 0; k < count; ++k) stored[k] = trained.StoredRow(first_row_ + rows[k]);
    const auto step_of = [&](int k, float scale) {
      return RowStep<T>(trained, factors, stored[k], sums + int64_t{k} * trained.width, scale);
    };
    if (!trained.optimizer.row_wise) {
      for (int k = 0; k < count; ++k) step_of(k, /*scale=*/1).Write();
      return;
    }
    float moments[Batches::kMostRows] = {};
    float scales[Batches::kMostRows];
    FindRowWiseMoments(stored, count, sums, moments, scales);
    for (int k = 0; k < count; ++k) {
      const RowStep<T> step = step_of(k, scales[k]);
      if (!step.StaysFinite()) continue;
      step.Write();
      trained.optimizer.second.data[stored[k]] = moments[k];
    }
  }

 private:
  using M = Arithmetic;

  // Each lane takes a row, since a root and a division cost as much for one as for all.
  void FindRowWiseMoments(const int32_t* rows, int count, const float* sums, float* moments,
                          float* scales) const {
    const rows::Optimizer& optimizer = trained_.optimizer;
    const int64_t width = trained_.width;
    float squares[Batches::kMostRows] = {};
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
  }

  rows::TrainedRows trained_;
  int32_t first_row_;
};

}  // namespace
}  // namespace jaxlp::cpu
