// The sink that steps a row and its moments by the sum of its gradients, on the CPU.
#pragma once

#include <memory>

#include "cc/rows/cpu_dot.h"
#include "cc/rows/math.h"
#include "cc/rows/step/args.h"
#include "cc/rows/sums/cpu_sink.h"

namespace jaxlp::cpu {
namespace {

// Room for a row's old weights and first moments, with which a step that fails halfway is undone.
// Keeping them costs less than trying the row first.
class Backup {
 public:
  explicit Backup(int64_t width) : stride_(CeilDiv(width, kLanes) * kLanes) {
    if (stride_ > kNarrow) wide_.reset(new float[2 * stride_]);
  }

  float* Weights() { return wide_ ? wide_.get() : narrow_; }
  float* FirstMoments() { return Weights() + stride_; }

 private:
  static constexpr int64_t kNarrow = 1024;

  int64_t stride_;
  std::unique_ptr<float[]> wide_;
  alignas(kCacheLine) float narrow_[2 * kNarrow];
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
    const rows::Factors factors = trained.FactorsOfStep();
    const int64_t width = trained.width;
    int32_t stored[Batches::kMostRows];
    for (int k = 0; k < count; ++k) stored[k] = trained.StoredRow(first_row_ + rows[k]);
    if (!trained.optimizer.row_wise) {
      for (int k = 0; k < count; ++k)
        StepRow(trained, factors, stored[k], sums + k * width, /*scale=*/1, /*backup=*/nullptr);
      return;
    }
    float moments[Batches::kMostRows] = {};
    float scales[Batches::kMostRows];
    FindRowWiseMoments(stored, count, sums, moments, scales);
    Backup backup(width);
    for (int k = 0; k < count; ++k) {
      if (StepRow(trained, factors, stored[k], sums + k * width, scales[k], &backup)) {
        trained.optimizer.second.data[stored[k]] = moments[k];
      } else {
        Undo(stored[k], backup);
      }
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
      squares[k] = SquaresOf(sums + k * width, width);
      moments[k] = optimizer.second.data[rows[k]];
    }
    for (int k = 0; k < count; k += kLanes) {
      const Vec means = Load(squares + k) / static_cast<float>(width);
      const Vec stepped = optimizer.second.Stepped<M>(Load(moments + k), means);
      Store(moments + k, stepped);
      Store(scales + k, optimizer.Scale<M>(trained_.FactorsOfStep(), stepped));
    }
  }

  // Returns whether every rounded weight is finite. An element whose weight is not stays as it is.
  static JAXLP_INLINE bool StepRow(const rows::TrainedRows& trained, rows::Factors factors,
                                   int32_t row, const float* gradient, float scale,
                                   Backup* backup) {
    constexpr float kOverflow = rows::PrecisionOf(T{}).overflow;
    const rows::Optimizer& optimizer = trained.optimizer;
    const int64_t start = int64_t{row} * trained.width;
    T* const weights = static_cast<T*>(trained.table) + start;
    float* const firsts = optimizer.first.data ? optimizer.first.data + start : nullptr;
    float* const seconds =
        optimizer.HasSecondOfEachElement() ? optimizer.second.data + start : nullptr;
    float* const old_weights = backup ? backup->Weights() : nullptr;
    float* const old_firsts = backup ? backup->FirstMoments() : nullptr;
    const bool is_stochastic = sizeof(T) == 2 && trained.seeds;
    const rows::Noise noise = trained.NoiseOf(row);
    bool all_finite = true;
    ForEachVector(0, trained.width, [&](int64_t i, auto count) JAXLP_INLINE_LAMBDA {
      Vec first = firsts ? Load(firsts + i, count) : Vec{};
      Vec second = seconds ? Load(seconds + i, count) : Vec{};
      Vec weight = Load(weights + i, count);
      if (backup) Store(old_weights + i, weight);
      if (backup && firsts) Store(old_firsts + i, first);

      weight = optimizer.Step<M>(factors, Load(gradient + i, count), M::Splat(scale), weight, first,
                                 second);
      if (is_stochastic) {
        const Words columns = Words(LaneIndex()) + static_cast<uint32_t>(i);
        weight = rows::RoundStochastically<M, T>(weight, noise.At(columns));
      }
      const Vec magnitude = rows::Magnitude<M>(weight);
      if (__builtin_expect(!M::AllBelow(magnitude, kOverflow), false)) {
        const Ints finite = magnitude < kOverflow;
        weight = finite ? weight : Load(weights + i, count);
        if (firsts) first = finite ? first : Load(firsts + i, count);
        if (seconds) second = finite ? second : Load(seconds + i, count);
        all_finite = false;
      }

      if (firsts) Store(firsts + i, first, count);
      if (seconds) Store(seconds + i, second, count);
      if (is_stochastic) return StoreRounded(weights + i, weight, count);
      Store(weights + i, weight, count);
    });
    return all_finite;
  }

  // For values that `T` holds exactly. A bf16 is then the upper half of its float.
  template <typename Count>
  static JAXLP_INLINE void StoreRounded(T* to, Vec values, Count count) {
    if constexpr (std::is_same_v<T, BF16> && std::is_same_v<Count, Whole>) {
      const Halves upper = Truncate(Words(values) >> 16);
      memcpy(to, &upper, sizeof(upper));
    } else {
      Store(to, values, count);
    }
  }

  void Undo(int32_t row, Backup& backup) const {
    const int64_t start = int64_t{row} * trained_.width;
    float* const firsts = trained_.optimizer.first.data;
    ForEachVector(0, trained_.width, [&](int64_t i, auto count) {
      Store(static_cast<T*>(trained_.table) + start + i, Load(backup.Weights() + i), count);
      if (firsts) Store(firsts + start + i, Load(backup.FirstMoments() + i), count);
    });
  }

  rows::TrainedRows trained_;
  int32_t first_row_;
};

}  // namespace
}  // namespace jaxlp::cpu
