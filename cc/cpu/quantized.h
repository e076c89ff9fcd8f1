// Reads a quantized matrix as vectors of floats.
#pragma once

#include "cc/base/quantized.h"
#include "cc/cpu/convert.h"
#include "cc/cpu/memory.h"

namespace jaxlp::cpu {
namespace {

// Of the code in each lane's top bits.
template <typename Code>
JAXLP_INLINE Vec ValuesOfCodes(Words top) {
  if constexpr (std::is_same_v<Code, Float8>) {
    return Float8Value<Vec>(top);
  } else {
    return __builtin_convertvector(Ints(top) >> (32 - Code::kBits), Vec);
  }
}

// Of the code at `position` in each lane's word, counted from its low bits.
template <typename Code>
JAXLP_INLINE Vec ValuesInWords(Words words, int position) {
#if JAXLP_ISA >= JAXLP_AVX512
  if constexpr (std::is_same_v<Code, Int4>) {
    // A permutation reads four bits of each index, so it needs no mask and no conversion.
    constexpr Vec kValues = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return _mm512_permutexvar_ps(__m512i(words >> Code::kBits * position), kValues);
  }
#endif
  return ValuesOfCodes<Code>(words << (32 - Code::kBits * (position + 1)));
}

JAXLP_INLINE Ints LoadSignedBytes(const uint8_t* from) {
#if JAXLP_ISA >= JAXLP_AVX512
  __m128i bytes;
  memcpy(&bytes, from, sizeof(bytes));
  return Ints(_mm512_cvtepi8_epi32(bytes));
#elif JAXLP_ISA == JAXLP_AVX2
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  int8_t __attribute__((vector_size(kLanes))) bytes;
  memcpy(&bytes, from, sizeof(bytes));
  return __builtin_convertvector(bytes, Ints);
#endif
}

JAXLP_INLINE Words SplatWord(const uint8_t* from) {
  uint32_t word;
  memcpy(&word, from, sizeof(word));
  return Words{} + word;
}

// Each lane gets a word that holds its int4, and shifts that to the top.
JAXLP_INLINE Words LoadHalfBytes(const uint8_t* codes, uint64_t index) {
  const uint8_t* from = codes + index / 2;
  const Ints lane = LaneIndex();
  if constexpr (kLanes < 8) {  // A word would reach past the codes.
    Words tops;
    for (int i = 0; i < kLanes; ++i) tops[i] = codes[(index + i) / 2] << (28 - (index + i) % 2 * 4);
    return tops;
  }
  const auto words_from = [=](const uint8_t* first, Ints place) JAXLP_INLINE_LAMBDA {
    if constexpr (kLanes <= 8) return SplatWord(first);
    return place < 8 ? SplatWord(first) : SplatWord(first + 4);
  };
  if (index % 2 == 0) return words_from(from, lane) << Words(28 - 4 * (lane & 7));
  const Words words = lane == 0 ? SplatWord(from) : words_from(from + 1, lane - 1);
  return words << Words(28 - 4 * (lane == 0 ? lane + 1 : (lane - 1) & 7));
}

template <typename Code>
JAXLP_INLINE Vec LoadCodes(const uint8_t* codes, int64_t index, Whole = {}) {
  if constexpr (std::is_same_v<Code, Int4>) {
    return ValuesOfCodes<Int4>(LoadHalfBytes(codes, index));
  } else if constexpr (std::is_same_v<Code, Int8>) {
    return __builtin_convertvector(LoadSignedBytes(codes + index), Vec);
  } else {
    return ValuesOfCodes<Float8>(Words(LoadSignedBytes(codes + index)) << 24);
  }
}

// The first `count` lanes. The others are 0, and their memory is not touched.
template <typename Code>
JAXLP_INLINE Vec LoadCodes(const uint8_t* codes, int64_t index, int count) {
  float values[kLanes] = {};
  for (int i = 0; i < count; ++i) values[i] = CodeAt<Code>(codes, index + i);
  return Load(values);
}

// Like the functions below, it writes whole vectors.
__attribute__((noinline)) inline void ReadNumbers(const Numbers& numbers, int64_t index,
                                                  int64_t size, float* to) {
  const auto read = [=](const auto* from) {
    ForEachVector(0, size, [=](int64_t i, auto count) { Store(to + i, Load(from + i, count)); });
  };
  if (numbers.storage == Storage::kF32) return read(numbers.As<float>() + index);
  if (numbers.storage == Storage::kBF16) return read(numbers.As<BF16>() + index);
  if (numbers.storage == Storage::kF16) return read(numbers.As<F16>() + index);
  WithCode(numbers.storage, [=, codes = numbers.data](auto code) {
    ForEachVector(0, size, [=](int64_t i, auto count) {
      Store(to + i, LoadCodes<decltype(code)>(codes, index + i, count));
    });
  });
}

// The grid's number for each of some columns of the matrix. `to` needs room for one more vector.
inline void SpreadGrid(const Grid& grid, int32_t row, int32_t column, int64_t size, float* to) {
  int64_t index = grid.IndexOf(row, column);
  const int64_t block = grid.width.size;
  if (block == 1) return ReadNumbers(grid.numbers, index, size, to);
  int64_t end = (grid.width.BlockOf(column) + 1) * block - column;
  for (int64_t begin = 0; begin < size; begin = end, end += block) {
    const Vec number = Arithmetic::Splat(grid.numbers.At(index++));
    for (int64_t i = begin; i < Min(end, size); i += kLanes) Store(to + i, number);
  }
}

// The most columns that one call of `Dequantize` takes.
constexpr int64_t kMostDequantized = 512;

// Some columns of one row. What follows them in their last vector is unspecified.
__attribute__((noinline)) inline void Dequantize(const Quantized& matrix, int32_t row,
                                                 int32_t column, int64_t size, float* to) {
  alignas(kCacheLine) float spread[kMostDequantized + kLanes];
  const auto apply = [&](const Grid& grid, auto operation) {
    if (!grid.Exists()) return;
    if (grid.columns == 1) {
      const Vec number = Arithmetic::Splat(grid.At(row, column));
      for (int64_t i = 0; i < size; i += kLanes) Store(to + i, operation(Load(to + i), number));
      return;
    }
    SpreadGrid(grid, row, column, size, spread);
    for (int64_t i = 0; i < size; i += kLanes)
      Store(to + i, operation(Load(to + i), Load(spread + i)));
  };
  if (size == 0) return;
  ReadNumbers(matrix.codes, matrix.IndexOf(row, column), size, to);
  apply(matrix.zero_points, [](Vec a, Vec b) { return a - b; });
  apply(matrix.scales, [](Vec a, Vec b) { return a * b; });
}

JAXLP_INLINE void PrefetchGrids(const Quantized& matrix, int32_t row, int32_t column) {
  Prefetch(matrix.scales.numbers.ByteOf(matrix.scales.IndexOf(row, column)));
  if (matrix.HasZeroPoints())
    Prefetch(matrix.zero_points.numbers.ByteOf(matrix.zero_points.IndexOf(row, column)));
}

JAXLP_INLINE void PrefetchColumns(const Quantized& matrix, int32_t row, int32_t column,
                                  int64_t size) {
  const Numbers& codes = matrix.codes;
  PrefetchSpan(codes.ByteOf(matrix.IndexOf(row, column)), size * BitsOf(codes.storage) / 8);
  PrefetchGrids(matrix, row, column);
}

}  // namespace
}  // namespace jaxlp::cpu
