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

  // `next` is only fetched, and may be empty.
  void Run(const Pass& pass, const Pass& next) {
    const Packer& left = product_.left;
    const Packer& right = product_.right;
    right.PackRight(right.Part(pass.columns, pass.sum), right_, space_.panel_length);
    const int64_t panels = CeilDiv(pass.columns.size, kPanelColumns);
    for (int64_t row = 0; row < pass.rows.size; row += kGroupRows) {
      const Range group = pass.rows.Part(row, kGroupRows);
      left.PackLeft(left.Part(group, pass.sum), left_, space_.left_stride);

      const int64_t tiles = CeilDiv(group.size, kStripRows) * panels;
      const int64_t rows_to_go = pass.rows.size - row;
      const View next_group =
          rows_to_go > kGroupRows
              ? left.Part(pass.rows.Part(row + kGroupRows, kGroupRows), pass.sum)
              : left.Part(next.rows.Part(0, kGroupRows), next.sum);
      next_left_ = Lookahead(next_group, tiles);
      // Any earlier, and it would leave the cache again.
      if (row == Max<int64_t>(RoundUp(pass.rows.size, kGroupRows) - 2 * kGroupRows, 0)) {
        const int64_t tiles_to_go = CeilDiv(rows_to_go, kStripRows) * panels;
        next_right_ = Lookahead(right.Part(next.columns, next.sum), tiles_to_go);
      }

      const bool only_pass = pass.sum.size == product_.length;
      MultiplyGroup({group, pass.columns, pass.sum},
                    only_pass ? sums_ : sums_ + row * space_.sums_stride);
    }
  }

 private:
  void MultiplyGroup(const Pass& group, float* sums) {
    const bool last_pass = group.sum.begin + group.sum.size == product_.length;
    const int64_t panels = CeilDiv(group.columns.size, kPanelColumns);
    Tile tile = {};
    tile.strip_stride = space_.left_stride;
    tile.sums_stride = space_.sums_stride;
    tile.words = product_.pairs ? CeilDiv(group.sum.size, 2) : group.sum.size;
    tile.add = group.sum.begin > 0;
    for (int64_t row = 0; row < group.rows.size; row += kStripRows) {
      const View out = product_.out.Part(group.rows.Part(row, kStripRows), group.columns);
      Lookahead next_out = last_pass ? Lookahead(out, panels) : Lookahead();
      float* strip_sums = sums + row * space_.sums_stride;
      tile.strip = left_ + row * space_.left_stride;
      tile.rows = out.rows.size;
      for (int64_t column = 0; column < group.columns.size; column += kPanelColumns) {
        next_left_.Step();
        next_right_.Step();
        next_out.Step();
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
  Lookahead next_left_, next_right_;
};

// `scratch` has `worker_bytes` for each of the pool's threads.
inline void MultiplyInBlocks(Pool& pool, const Multiplication& product, char* scratch,
                             int64_t worker_bytes) {
  if (product.out.rows.size == 0 || product.out.columns.size == 0) return;
  const Schedule schedule(product, pool.Threads());
  constexpr int64_t kBlockBytes = 1 << 20;  // The pool has only threads that are worth waking.
  ParallelFor(pool, schedule.Blocks(), kBlockBytes, [&](int64_t begin, int64_t end, int number) {
    Worker worker(product, scratch + number * worker_bytes);
    const int64_t last = end * schedule.PassesPerBlock() - 1;
    for (int64_t index = begin * schedule.PassesPerBlock(); index <= last; ++index) {
      worker.Run(schedule.PassAt(index), index < last ? schedule.PassAt(index + 1) : Pass{});
    }
  });
}

}  // namespace
}  // namespace jaxlp::cpu
