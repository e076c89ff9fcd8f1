// The innermost loops of a stream, which widen the right factor in registers as they read it.
//
// They add in the order of a tile: each lane has one chain for each pass, which starts at zero and
// then joins the sum. So a result has the same bits whichever of the two made it.
#pragma once

#include "cc/loss/product/cpu_pack.h"

namespace jaxlp::cpu {
namespace {

using loss::StreamSpace;

// How many rows a sweep reads and writes, when `rows` of them are wanted.
constexpr int64_t RowsSwept(int64_t rows) { return rows == 1 ? 1 : RoundUp(rows, 4); }

// sums += left * right
struct Sweep {
  const float* left;  // Packed, with StreamSpace's stride.
  int64_t rows;
  View right;
  float* sums;
  float* spare;  // As large as the sums.
  int64_t sums_stride;
};

// A sweep takes multiples of these many columns and terms. Without a function, there is none.
struct Sweeper {
  using Function = void (*)(const Sweep&);
  Function run = nullptr;
  int64_t columns = kPanelColumns, terms = 2 * kLanes;
};

// Ends a pass of one row, in whole vectors.
JAXLP_INLINE void AddChains(const float* chains, int64_t size, float* sums) {
  for (int64_t i = 0; i < size; i += kLanes) Store(sums + i, Load(sums + i) + Load(chains + i));
}

// The chains of a few rows and columns, in registers. With `kRounds`, pairs are rounded to bf16.
template <typename Kind, int kRows, int kVectors, bool kRounds = false>
struct Chains {
  Vec sums[kRows][kVectors] = {};
  Vec first_of_pair[kVectors] = {};

  // Terms have to come in order. `term` counts from `left`.
  JAXLP_INLINE void Add(const float* left, int term, int vector, Vec right) {
    if (Kind::kTerms == 2 && term % 2 == 0) {
      first_of_pair[vector] = right;
      return;
    }
    Vec word = right;
    if constexpr (Kind::kTerms == 2) {
      const Vec first = first_of_pair[vector];
      word = kRounds ? RoundedPairOf(first, right) : PairOf(first, right);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vec splat = Kind::Splat(left + i * StreamSpace::kLeftStride + term / Kind::kTerms);
      sums[i][vector] = Kind::Fma(splat, word, sums[i][vector]);
    }
  }

  JAXLP_INLINE void Resume(const float* from, int64_t stride) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j) sums[i][j] = Load(from + i * stride + j * kLanes);
    }
  }

  // Ends a pass.
  JAXLP_INLINE void Join(float* totals, int64_t stride) const {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        float* to = totals + i * stride + j * kLanes;
        Store(to, Load(to) + sums[i][j]);
      }
    }
  }

  JAXLP_INLINE void Suspend(float* to, int64_t stride) const {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j) Store(to + i * stride + j * kLanes, sums[i][j]);
    }
  }
};

// One pass along kLanes rows of the right factor, which are `lane_bytes` apart.
template <typename Kind, typename Read, int kRows>
JAXLP_INLINE void AddPassAlong(const float* left, const char* right, int64_t lane_bytes,
                               int64_t terms, Vec (&sums)[kRows]) {
  constexpr int kBytesAhead = 6 * kCacheLine;
  Chains<Kind, kRows, 1> chains;
  for (int64_t offset = 0; offset < terms * Read::kBytes; offset += sizeof(Vec)) {
    const char* square = right + offset;
    if (offset % kCacheLine == 0) {
      for (int lane = 0; lane < kLanes; ++lane) Prefetch(square + lane * lane_bytes, kBytesAhead);
    }
    ForEachColumn(square, lane_bytes, [&](int word, Vec stored) JAXLP_INLINE_LAMBDA {
#pragma GCC unroll 2
      for (int i = 0; i < Read::kPerWord; ++i) {
        chains.Add(left, word * Read::kPerWord + i, 0, Read::InWords(stored, i));
      }
    });
    left += kLanes * Read::kPerWord / Kind::kTerms;
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) sums[i] += chains.sums[i][0];
}

// For a right factor that has a row for each column of the result. Each lane takes its own run of
// those rows, so that it reads straight through memory. Neighbours in a vector would make short
// runs, which the hardware does not fetch in time.
template <typename Kind, typename Read, int kRows>
__attribute__((noinline)) void SweepAlong(const Sweep& sweep) {
  constexpr int64_t kPassTerms = loss::kPassWords * Kind::kTerms;
  const int64_t length = sweep.right.columns.size;
  const int64_t run = sweep.right.rows.size / kLanes;
  const int64_t lane_bytes = run * sweep.right.RowBytes();
  Vec sums[kRows] = {};
  for (int64_t column = 0; column < run; ++column) {
    const auto place = [&](int row, int lane) -> float& {
      return sweep.sums[row * sweep.sums_stride + lane * run + column];
    };
    for (int row = 0; row < kRows; ++row) {
      for (int lane = 0; lane < kLanes; ++lane) sums[row][lane] = place(row, lane);
    }
    for (int64_t term = 0; term < length; term += kPassTerms) {
      const float* left = sweep.left + term / Kind::kTerms;
      const char* right = sweep.right.Row(column) + term * Read::kBytes;
      AddPassAlong<Kind, Read>(left, right, lane_bytes, Min(length - term, kPassTerms), sums);
    }
    for (int row = 0; row < kRows; ++row) {
      for (int lane = 0; lane < kLanes; ++lane) place(row, lane) = sums[row][lane];
    }
  }
}

// So many rows of the right factor are read side by side. More would be too many to fetch ahead.
constexpr int kTermsAcross = 8;

// Adds that many terms, from `first` on, to the chains of kRows rows, which wait in `sweep.spare`.
template <typename Kind, typename Read, int kRows>
JAXLP_INLINE void AddTermsAcross(const Sweep sweep, int64_t row, int64_t first) {
  constexpr int kVectors = 2;
  const float* left = sweep.left + row * StreamSpace::kLeftStride + first / Kind::kTerms;
  const char* right = sweep.right.Row(first);
  const int64_t row_bytes = sweep.right.RowBytes();
  const int64_t columns = sweep.right.columns.size;
  // The hardware does better alone if the runs are long and there is little else to do.
  constexpr int64_t kLongRunBytes = 4096;
  const bool fetches = row == 0 && (kRows > 1 || columns * Read::kBytes < kLongRunBytes);
  for (int64_t column = 0; column < columns; column += kVectors * kLanes) {
    const int64_t offset = column * Read::kBytes;
    if (fetches && offset % kCacheLine == 0) {
      for (int term = kTermsAcross; term < 2 * kTermsAcross; ++term) {
        for (int i = 0; i < kVectors * kLanes * Read::kBytes; i += kCacheLine) {
          Prefetch(right, term * row_bytes + offset + i);
        }
      }
    }
    float* waiting = sweep.spare + row * sweep.sums_stride + column;
    Chains<Kind, kRows, kVectors> chains;
    chains.Resume(waiting, sweep.sums_stride);
#pragma GCC unroll 2
    for (int term = 0; term < kTermsAcross; ++term) {
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j) {
        chains.Add(left, term, j, Read::InRow(right + term * row_bytes, column + j * kLanes));
      }
    }
    chains.Suspend(waiting, sweep.sums_stride);
  }
}

// Has `add_terms(row, first)` make the chains of each pass, and adds them to the sums.
template <typename Kind, int kRows, typename AddTerms>
JAXLP_INLINE void InPassesAcross(const Sweep& sweep, AddTerms add_terms) {
  constexpr int64_t kPassTerms = loss::kPassWords * Kind::kTerms;
  const int64_t length = sweep.right.rows.size;
  const int64_t columns = sweep.right.columns.size;
  const int64_t stride = sweep.sums_stride;
  float* chains = sweep.spare;
  for (int64_t pass = 0; pass < length; pass += kPassTerms) {
    memset(chains, 0, RowsSwept(sweep.rows) * stride * sizeof(float));
    for (int64_t term = pass; term < Min(pass + kPassTerms, length); term += kTermsAcross) {
      for (int64_t row = 0; row < sweep.rows; row += kRows) add_terms(row, term);
    }
    for (int64_t row = 0; row < sweep.rows; ++row) {
      AddChains(chains + row * stride, columns, sweep.sums + row * stride);
    }
  }
}

// For a right factor that has a row for each term. Rows are read from end to end.
template <typename Kind, typename Read, int kRows>
__attribute__((noinline)) void SweepAcross(const Sweep& sweep) {
  InPassesAcross<Kind, kRows>(sweep, [&](int64_t row, int64_t term) JAXLP_INLINE_LAMBDA {
    AddTermsAcross<Kind, Read, kRows>(sweep, row, term);
  });
}

template <typename Kind, typename Read>
Sweeper::Function SweeperOfShape(int64_t rows, bool along) {
  if (rows == 1) return along ? SweepAlong<Kind, Read, 1> : SweepAcross<Kind, Read, 1>;
  if (!along) return SweepAcross<Kind, Read, 4>;
  // Transposing costs too much to do it again for more rows.
  return rows <= 4 ? SweepAlong<Kind, Read, 4> : SweepAlong<Kind, Read, StreamSpace::kMaxRows>;
}

// Null for the roundings that no model has: all but those from f32 to bf16.
inline Sweeper::Function SweeperForFloats(const Packer& right, int64_t rows,
                                          [[maybe_unused]] bool pairs) {
  const auto reading = [&](auto elements) {
    using Read = decltype(elements);
#if JAXLP_ISA == JAXLP_AVX512_BF16
    if constexpr (Read::kHasBf16Values) {
      if (pairs) return SweeperOfShape<PairWords, Read>(rows, right.sums_along_rows());
    }
#endif
    return SweeperOfShape<FloatWords, Read>(rows, right.sums_along_rows());
  };
  if (right.rounding() == DType::kF32 || right.rounding() == right.dtype()) {
    return WithType(right.dtype(), [&](auto type) { return reading(Elements<decltype(type)>{}); });
  }
  const bool f32_to_bf16 = right.dtype() == DType::kF32 && right.rounding() == DType::kBF16;
  return f32_to_bf16 ? reading(Elements<float, BF16>{}) : nullptr;
}

}  // namespace
}  // namespace jaxlp::cpu
