// The innermost loop of a product: a tile of sums that stays in registers.
#pragma once

#include "cc/cpu/convert.h"
#include "cc/cpu/memory.h"

#if JAXLP_ISA == JAXLP_AVX512_BF16
#include "cc/loss/cpu_matmul.h"
#endif

namespace jaxlp::cpu {
namespace {

// The sums take three quarters of the registers, and leave the others for operands.
constexpr int kStripRows = 6;
constexpr int kPanelVectors = JAXLP_ISA >= JAXLP_AVX512 ? 4 : 2;
constexpr int kPanelColumns = kPanelVectors * kLanes;

// A strip of the packed left factor times a panel of the packed right one. A tile may read and
// write all of its kStripRows x kPanelColumns, whatever part of it is wanted.
struct Tile {
  const float* strip;  // [rows, words]
  int64_t strip_stride;
  const float* panel;  // [words, kPanelColumns]
  float* sums;
  int64_t sums_stride;
  int64_t rows, columns, words;
  bool add;  // The sums hold those of earlier passes.
};

template <int kRows, int kVectors>
JAXLP_INLINE void MultiplyFloats(const Tile& tile) {
  Vec sums[kRows][kVectors] = {};
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    PrefetchSpan(tile.sums + i * tile.sums_stride, sizeof(sums[i]));
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < tile.words; ++k) {
    Vec right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = Load(tile.panel + k * kPanelColumns + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Vec left = Arithmetic::Splat(tile.strip[i * tile.strip_stride + k]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = Arithmetic::Fma(left, right[j], sums[i][j]);
    }
  }
  const Tile out = tile;  // Or every store would make the compiler read the fields again.
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      float* to = out.sums + i * out.sums_stride + j * kLanes;
      Store(to, out.add ? sums[i][j] + Load(to) : sums[i][j]);
    }
  }
}

// Tiles are not inlined, so that their loops have all the registers to themselves.
__attribute__((noinline)) inline void MultiplyFloatTile(const Tile& tile) {
  constexpr int kFewRows = 4;  // With fewer, each sum would only wait for its last addition.
  if (tile.columns <= kLanes) return MultiplyFloats<kStripRows, 1>(tile);
  if (tile.rows <= kFewRows) return MultiplyFloats<kFewRows, kPanelVectors>(tile);
  MultiplyFloats<kStripRows, kPanelVectors>(tile);
}

#if JAXLP_ISA == JAXLP_AVX512_BF16
__attribute__((noinline)) inline void MultiplyPairTile(const Tile& tile) {
  static_assert(kStripRows == kTileRows && kPanelColumns == kPanel);
  const Matrix strip = {reinterpret_cast<const BF16*>(tile.strip), 2 * tile.strip_stride, tile.rows,
                        2 * tile.words};
  MultiplyTile(strip, reinterpret_cast<const uint32_t*>(tile.panel),
               {tile.sums, tile.sums_stride, tile.columns}, tile.add);
}
#endif

// With `pairs`, words are pairs of bf16, which only AVX512-BF16 multiplies.
JAXLP_INLINE void MultiplyWords(const Tile& tile, [[maybe_unused]] bool pairs) {
#if JAXLP_ISA == JAXLP_AVX512_BF16
  if (pairs) return MultiplyPairTile(tile);
#endif
  MultiplyFloatTile(tile);
}

}  // namespace
}  // namespace jaxlp::cpu
