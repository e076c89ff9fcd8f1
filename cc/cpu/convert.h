// Loads and stores between memory of any element type and vectors of floats.
#pragma once

#include "cc/cpu/simd.h"

namespace jaxlp::cpu {
namespace {

JAXLP_INLINE Words ZeroExtend(Halves halves) {
#if JAXLP_ISA >= JAXLP_AVX512
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif JAXLP_ISA == JAXLP_AVX2
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

// Each word must be below 2^16.
JAXLP_INLINE Halves Truncate(Words words) {
#if JAXLP_ISA >= JAXLP_AVX512
  return Halves(_mm512_cvtepi32_epi16(__m512i(words)));
#elif JAXLP_ISA == JAXLP_AVX2
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                 _mm256_extracti128_si256(__m256i(words), 1)));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

JAXLP_INLINE Vec Widen(float, Vec stored) { return stored; }
JAXLP_INLINE Vec Widen(BF16, Halves stored) { return Vec(ZeroExtend(stored) << 16); }

JAXLP_INLINE Vec Widen(F16, Halves stored) {
#if JAXLP_ISA >= JAXLP_AVX512
  return _mm512_cvtph_ps(__m256i(stored));
#elif JAXLP_ISA == JAXLP_AVX2
  return _mm256_cvtph_ps(__m128i(stored));
#else
  const Words bits = ZeroExtend(stored);
  const Ints magnitude = Ints(bits & 0x7fff);
  const Ints normal =
      (magnitude << 13) + (magnitude >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  return Vec(Words(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

// Each rounds to nearest even.
JAXLP_INLINE Vec Round(float, Vec v) { return v; }

JAXLP_INLINE Halves Round(BF16, Vec v) {
#if JAXLP_ISA == JAXLP_AVX512_BF16
  return Halves(_mm512_cvtneps_pbh(v));
#else
  const Words bits = Words(v), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return Truncate((v == v ? rounded : Words{} + 0x7fc00000) >> 16);
#endif
}

JAXLP_INLINE Halves Round(F16, Vec v) {
#if JAXLP_ISA >= JAXLP_AVX512
  return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif JAXLP_ISA == JAXLP_AVX2
  return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = Words(v) & 0x7fffffff;
  const Vec magnitude = Vec(bits);
  // Floats near 1/2 are spaced like subnormal halves, so the addition does the rounding.
  const Words subnormal = Words(magnitude + 0.5f) - 0x3f000000;
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words special = v == v ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words rounded = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return Truncate(rounded | (Words(v) >> 16 & 0x8000));
#endif
}

template <typename T>
using Stored = std::conditional_t<sizeof(T) == 4, Vec, Halves>;

// The count of a whole vector. As a type, it selects the code without masks at compile time.
struct Whole {
  JAXLP_INLINE constexpr operator int() const { return kLanes; }
};

template <typename T>
JAXLP_INLINE Vec Load(const T* from, Whole = {}) {
  Stored<T> stored;
  memcpy(&stored, from, sizeof(stored));
  return Widen(T{}, stored);
}

template <typename T>
JAXLP_INLINE void Store(T* to, Vec v, Whole = {}) {
  const Stored<T> stored = Round(T{}, v);
  memcpy(to, &stored, sizeof(stored));
}

// Two vectors in a row. They must come from arithmetic, whose NaNs are quiet.
template <typename T>
JAXLP_INLINE void StoreTwo(T* to, Vec first, Vec second) {
#if JAXLP_ISA == JAXLP_AVX2
  if constexpr (std::is_same_v<T, BF16>) {
    // With the words cut in halves, each instruction rounds sixteen floats.
    const __m256i cut = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i a = _mm256_shuffle_epi8(__m256i(first), cut),
                  b = _mm256_shuffle_epi8(__m256i(second), cut);
    const __m256i low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
    // The average's top bit is the carry of low + 0x7fff + (high & 1).
    const __m256i bias = (high & _mm256_set1_epi16(1)) | _mm256_set1_epi16(0x7ffe);
    const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(low, bias), 15);
    // The limit and the saturation keep a NaN from wrapping around to a zero.
    const __m256i rounded = _mm256_adds_epi16(_mm256_min_epu16(high, _mm256_set1_epi16(-2)), carry);
    return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                               _mm256_permute4x64_epi64(rounded, 0xd8));
  }
#endif
  Store(to, first);
  Store(to + kLanes, second);
}

// The first `count` lanes. The others are 0, and their memory is not touched.
template <typename T>
JAXLP_INLINE Vec Load(const T* from, int count) {
#if JAXLP_ISA >= JAXLP_AVX512
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return Widen(T{}, Halves(_mm256_maskz_loadu_epi16(mask, from)));
  }
#else
  T padded[kLanes] = {};
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) padded[i] = from[i];
  }
  return Load(padded);
#endif
}

template <typename T>
JAXLP_INLINE void Store(T* to, Vec v, int count) {
#if JAXLP_ISA >= JAXLP_AVX512
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, mask, v);
  } else {
    _mm256_mask_storeu_epi16(to, mask, __m256i(Round(T{}, v)));
  }
#else
  T padded[kLanes];
  Store(padded, v);
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = padded[i];
  }
#endif
}

// `v` in the first `count` lanes and `filler` in the others.
JAXLP_INLINE Vec Keep(Vec v, Whole, float) { return v; }
JAXLP_INLINE Vec Keep(Vec v, int count, float filler) {
  return LaneIndex() < count ? v : Arithmetic::Splat(filler);
}

// Calls `body(index, count)` for each vector of [begin, end).
template <typename Body>
JAXLP_INLINE void ForEachVector(int64_t begin, int64_t end, Body body) {
  int64_t index = begin;
#pragma GCC unroll 2
  for (; index + kLanes <= end; index += kLanes) body(index, Whole{});
  if (index < end) body(index, static_cast<int>(end - index));
}

// Stores `value_at(index, count)` for each vector of [0, length). See `StoreTwo` for the values.
template <typename T, typename ValueAt>
JAXLP_INLINE void StoreEach(T* to, int64_t length, ValueAt value_at) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes)
    StoreTwo(to + i, value_at(i, Whole{}), value_at(i + kLanes, Whole{}));
  if (i + kLanes <= length) {
    Store(to + i, value_at(i, Whole{}));
    i += kLanes;
  }
  if (const int rest = length - i; rest > 0) Store(to + i, value_at(i, rest), rest);
}

}  // namespace
}  // namespace jaxlp::cpu
