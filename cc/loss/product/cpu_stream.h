// Multiplies a few rows by a head, as plan.h lays out.
#pragma once

#include "cc/loss/product/cpu_multiplication.h"
#include "cc/loss/product/cpu_sweep_codes.h"

namespace jaxlp::cpu {
namespace {

using loss::kLineWords;

static_assert(RoundUp(StreamSpace::kMaxRows, kStripRows) <= StreamSpace::kLeftRows);

class StreamWorker {
 public:
  StreamWorker(const Multiplication& product, Sweeper sweeper, int64_t sums_stride, char* scratch)
      : product_(product),
        sweeper_(sweeper),
        sums_stride_(sums_stride),
        left_(reinterpret_cast<float*>(scratch)),
        sums_(left_ + StreamSpace::kLeftWords),
        spare_(sums_ + StreamSpace::kSumsWords) {}

  void Run(Range columns) const {
    const Range rows = {0, product_.out.rows.size};
    const Range whole_sum = {0, product_.length};
    const int64_t stretch = StreamSpace::kStretchPasses * product_.PassLength();
    // Adding to -0 changes no bit, where 0 would change a -0.
    for (int64_t i = 0; i < rows.size * sums_stride_; ++i) sums_[i] = -0.0f;
    for (int64_t term = 0; term < whole_sum.size; term += stretch) {
      const Range sum = whole_sum.Part(term, stretch);
      product_.left.PackLeft(product_.left.Part(rows, sum), left_, StreamSpace::kLeftStride);
      AddStretch(columns, sum);
    }
    product_.Write(sums_, sums_stride_, product_.out.Part(rows, columns));
  }

 private:
  // A sweep leaves the last panel and the last pass to tiles, if they are ragged.
  void AddStretch(Range columns, Range sum) const {
    const int64_t pass = product_.PassLength();
    const int64_t swept_columns = columns.size / sweeper_.columns * sweeper_.columns;
    const int64_t swept_terms = sum.size % sweeper_.terms == 0 ? sum.size : sum.size / pass * pass;
    const View swept =
        product_.right.Part(columns.Part(0, swept_columns), sum.Part(0, swept_terms));
    sweeper_.run({left_, product_.out.rows.size, swept, sums_, spare_, sums_stride_});

    for (int64_t term = 0; term < sum.size; term += pass) {
      const int64_t first = term < swept_terms ? swept_columns : 0;
      for (int64_t column = first; column < columns.size; column += kPanelColumns) {
        AddPanel(columns.Part(column, kPanelColumns), sum.Part(term, pass),
                 left_ + product_.WordsIn(term), sums_ + column);
      }
    }
  }

  void AddPanel(Range columns, Range sum, const float* left, float* sums) const {
    product_.right.PackRight(product_.right.Part(columns, sum), spare_, loss::kPassWords);
    const int64_t rows = product_.out.rows.size;
    float chains[kStripRows][kPanelColumns];  // A tile may write more rows than `sums` has.
    Lookahead nothing;
    Tile tile = {};
    tile.strip_stride = StreamSpace::kLeftStride;
    tile.panel = spare_;
    tile.sums = chains[0];
    tile.sums_stride = kPanelColumns;
    tile.columns = columns.size;
    tile.words = product_.WordsIn(sum.size);
    for (int64_t row = 0; row < rows; row += kStripRows) {
      tile.strip = left + row * tile.strip_stride;
      tile.rows = Min<int64_t>(rows - row, kStripRows);
      MultiplyWords(tile, nothing, product_.pairs);
      for (int64_t i = 0; i < tile.rows; ++i) {
        AddChains(chains[i], columns.size, sums + (row + i) * sums_stride_);
      }
    }
  }

  const Multiplication& product_;
  Sweeper sweeper_;
  int64_t sums_stride_;
  float *left_, *sums_, *spare_;
};

// The columns of a block. They are whole panels, and there are blocks for every thread.
inline int64_t StreamWidth(const Multiplication& product, int64_t panel, int64_t threads) {
  // Across its rows, the head is read in runs as long as a block is wide. Along them the width
  // hardly matters, and narrow blocks let the threads finish together.
  constexpr int64_t kWidthAlong = 2048;
  const int64_t room = StreamSpace::kSumsWords / RowsSwept(product.out.rows.size) - kLineWords;
  const int64_t wanted = product.right.sums_along_rows() ? Min(kWidthAlong, room) : room;
  const int64_t panels = CeilDiv(product.out.columns.size, panel);
  const int64_t blocks = RoundUp(CeilDiv(panels, wanted / panel), threads);
  return CeilDiv(panels, blocks) * panel;
}

// Returns false, and does nothing, if the product is one for `MultiplyInBlocks`.
inline bool MultiplyInStream(Pool& pool, const Multiplication& product, char* scratch,
                             int64_t worker_bytes) {
  const auto [rows, columns, length] = product.Shape();
  const Sweeper sweeper = product.right.quantized()
                              ? SweeperForCodes(product.right, rows, product.pairs)
                              : Sweeper{SweeperForFloats(product.right, rows, product.pairs)};
  const bool fits = rows <= StreamSpace::kMaxRows && StreamSpace::kBytes <= worker_bytes;
  if (!sweeper.run || !fits || rows == 0 || columns == 0 || length == 0) return false;

  const Range all = {0, columns};
  const int64_t width = StreamWidth(product, sweeper.columns, pool.Threads());
  const int64_t blocks = CeilDiv(columns, width);
  ParallelFor(pool, blocks, kBlockBytes, [&](int64_t begin, int64_t end, int number) {
    const StreamWorker worker(product, sweeper, width + kLineWords,
                              scratch + number * worker_bytes);
    for (int64_t block = begin; block < end; ++block) worker.Run(all.Part(block * width, width));
  });
  return true;
}

}  // namespace
}  // namespace jaxlp::cpu
