// Multiplies two views, block by block, as product_plan.h lays out.
#pragma once

#include "cc/loss/cpu_product_pack.h"

namespace jaxlp::cpu {
namespace {

using loss::kGroupRows;

struct Multiplication {
  Packer left, right;
  View out;
  int64_t length;  // Of the sums.
  bool pairs;
  float scale;
  bool add;

  loss::ProductShape Shape() const { return {out.rows.size, out.columns.size, length}; }
};

// What is multiplied between two packings of the right factor.
struct Pass {
  Range rows, columns, sum;
};

// Numbers the passes, block after block.
class Schedule {
 public:
  Schedule(const Multiplication& product, int64_t workers)
      : shape_(product.Shape()), pass_length_(loss::kPassWords * (product.pairs ? 2 : 1)) {
    int64_t row_parts = CeilDiv(shape_.rows, loss::kBlockRows);
    int64_t column_parts = CeilDiv(shape_.columns, loss::kBlockColumns);
    Cut(row_parts, column_parts);
    // Smaller blocks are packed more often, so cut further only while workers would stand idle.
    constexpr int64_t kPlentyPerWorker = 8;
    while (Blocks() % workers != 0 && Blocks() < kPlentyPerWorker * workers) {
      if (block_columns_ > kPanelColumns && block_columns_ >= block_rows_) {
        ++column_parts;
      } else if (block_rows_ > kGroupRows) {
        ++row_parts;
      } else {
        break;
      }
      Cut(row_parts, column_parts);
    }
  }

  int64_t Blocks() const { return CeilDiv(shape_.rows, block_rows_) * BlocksAcross(); }
  // An empty sum still has to write its result.
  int64_t PassesPerBlock() const { return Max<int64_t>(CeilDiv(shape_.length, pass_length_), 1); }

  Pass PassAt(int64_t index) const {
    const int64_t block = index / PassesPerBlock();
    return {Range{0, shape_.rows}.Part(block / BlocksAcross() * block_rows_, block_rows_),
            Range{0, shape_.columns}.Part(block % BlocksAcross() * block_columns_, block_columns_),
            Range{0, shape_.length}.Part(index % PassesPerBlock() * pass_length_, pass_length_)};
  }

 private:
  int64_t BlocksAcross() const { return CeilDiv(shape_.columns, block_columns_); }

  void Cut(int64_t row_parts, int64_t column_parts) {
    block_rows_ = RoundUp(CeilDiv(shape_.rows, row_parts), kStripRows);
    block_columns_ = RoundUp(CeilDiv(shape_.columns, column_parts), kPanelColumns);
  }

  loss::ProductShape shape_;
  int64_t pass_length_, block_rows_, block_columns_;
};

class Worker {
 public:
  Worker(const Multiplication& product, char* scratch)
      : product_(product),
        space_(product.Shape()),
        left_(reinterpret_cast<float*>(scratch)),
        right_(left_ + space_.left_words),
        sums_(right_ + space_.right_words) {}

  // The start of `next`, which may be empty, is fetched on the way.
  void Run(const Pass& pass, const Pass& next) const {
    const Packer& left = product_.left;
    const Packer& right = product_.right;
    const bool only_pass = pass.sum.size == product_.length;
    const auto left_group = [&](const Pass& of, int64_t row) {
      return left.Part(of.rows.Part(row, kGroupRows), of.sum);
    };
    right.PackRight(right.Part(pass.columns, pass.sum), right_, space_.panel_length);
    for (int64_t row = 0; row < pass.rows.size; row += kGroupRows) {
      left.PackLeft(left_group(pass, row), left_, space_.left_stride);
      const bool last_group = row + kGroupRows >= pass.rows.size;
      const View upcoming = last_group ? left_group(next, 0) : left_group(pass, row + kGroupRows);
      const Pass group = {pass.rows.Part(row, kGroupRows), pass.columns, pass.sum};
      MultiplyGroup(group, only_pass ? sums_ : sums_ + row * space_.sums_stride, upcoming);
    }
  }

 private:
  void MultiplyGroup(const Pass& group, float* sums, const View& upcoming) const {
    const bool last_pass = group.sum.begin + group.sum.size == product_.length;
    const int64_t panels = CeilDiv(group.columns.size, kPanelColumns);
    Lookahead left_ahead(upcoming, CeilDiv(group.rows.size, kStripRows) * panels);
    Tile tile = {};
    tile.strip_stride = space_.left_stride;
    tile.sums_stride = space_.sums_stride;
    tile.words = product_.pairs ? CeilDiv(group.sum.size, 2) : group.sum.size;
    tile.add = group.sum.begin > 0;
    for (int64_t row = 0; row < group.rows.size; row += kStripRows) {
      const View out = product_.out.Part(group.rows.Part(row, kStripRows), group.columns);
      Lookahead out_ahead(out, panels);
      float* strip_sums = sums + row * space_.sums_stride;
      tile.strip = left_ + row * space_.left_stride;
      tile.rows = out.rows.size;
      for (int64_t column = 0; column < group.columns.size; column += kPanelColumns) {
        left_ahead.Step();
        if (last_pass) out_ahead.Step();
        tile.panel = right_ + column * space_.panel_length;
        tile.sums = strip_sums + column;
        tile.columns = group.columns.size - column;
        MultiplyWords(tile, product_.pairs);
      }
      if (last_pass) Write(strip_sums, out);
    }
  }

  void Write(const float* sums, const View& out) const {
    const Vec scale = Arithmetic::Splat(product_.scale);
    const bool add = product_.add;
    WithType(out.dtype, [&](auto type) {
      using T = decltype(type);
      for (int64_t row = 0; row < out.rows.size; ++row) {
        const float* from = sums + row * space_.sums_stride;
        T* to = reinterpret_cast<T*>(out.Row(row));
        ForEachVector(0, out.columns.size, [=](int64_t i, auto count) {
          const Vec sum = Load(from + i);
          if (std::is_same_v<T, float> && add) {
            Store(to + i, Arithmetic::Fma(scale, sum, Load(to + i, count)), count);
          } else {
            Store(to + i, scale * sum, count);
          }
        });
      }
    });
  }

  const Multiplication& product_;
  loss::Workspace space_;
  float *left_, *right_, *sums_;
};

// `scratch` has `worker_bytes` for each of the pool's threads.
inline void MultiplyInBlocks(Pool& pool, const Multiplication& product, char* scratch,
                             int64_t worker_bytes) {
  if (product.out.rows.size == 0 || product.out.columns.size == 0) return;
  const Schedule schedule(product, pool.Threads());
  constexpr int64_t kBlockBytes = 1 << 20;  // The pool has only threads that are worth waking.
  ParallelFor(pool, schedule.Blocks(), kBlockBytes, [&](int64_t begin, int64_t end, int number) {
    const Worker worker(product, scratch + number * worker_bytes);
    const int64_t last = end * schedule.PassesPerBlock() - 1;
    for (int64_t index = begin * schedule.PassesPerBlock(); index <= last; ++index) {
      worker.Run(schedule.PassAt(index), index < last ? schedule.PassAt(index + 1) : Pass{});
    }
  });
}

}  // namespace
}  // namespace jaxlp::cpu
