// Stands in for the compiler's header, so that the AVX-512 kernels can be tested on any x86-64 CPU.
//
// It has only what the kernels use. Each function follows its instruction's definition in Intel's
// manual lane by lane, in the rounding mode that the kernels ask for.
#pragma once

#include <atomic>
#include <cassert>
#include <cmath>

#include "cc/base/portable.h"

using __m128 = float __attribute__((vector_size(16)));
using __m256 = float __attribute__((vector_size(32)));
using __m512 = float __attribute__((vector_size(64)));
using __m128i = long long __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));
using __m256bh = uint16_t __attribute__((vector_size(32)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __mmask16 = uint16_t;

inline constexpr int _MM_FROUND_TO_NEAREST_INT = 0;
inline constexpr int _MM_FROUND_TO_NEG_INF = 1;
inline constexpr int _MM_FROUND_NO_EXC = 8;
inline constexpr int _CMP_NLT_UQ = 5;

// Tests read these, to see that it is this header that runs.
#pragma GCC visibility push(default)
extern "C" std::atomic<bool> jaxlp_emulated_fma, jaxlp_emulated_dot;
#pragma GCC visibility pop

namespace jaxlp::avx512 {

using Words = uint32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));

#ifdef __clang__
using Half = __fp16;  // Clang has _Float16 on x86 only from version 15.
#else
using Half = _Float16;
#endif

// Writes only once, or threads would fight over the line.
JAXLP_INLINE void Raise(std::atomic<bool>& flag) {
  if (!flag.load(std::memory_order_relaxed)) flag = true;
}

// The vector whose lane i is `lane(i)`.
template <typename Vector, typename Lane>
JAXLP_INLINE Vector FromLanes(Lane lane) {
  Vector vector = {};
  for (size_t i = 0; i < sizeof(vector) / sizeof(vector[0]); ++i) vector[i] = lane(i);
  return vector;
}

// Memory outside the mask is not touched.
template <typename Element>
inline void CopyMasked(void* to, const void* from, uint32_t mask) {
  for (size_t offset = 0; mask != 0; mask >>= 1, offset += sizeof(Element)) {
    if (mask & 1) {
      memcpy(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset,
             sizeof(Element));
    }
  }
}

template <typename Vector, typename Element>
JAXLP_INLINE Vector LoadMasked(const void* from, uint32_t mask) {
  Vector vector = {};
  CopyMasked<Element>(&vector, from, mask);
  return vector;
}

// The bf16 instructions take subnormals for zeros, whatever the thread's mode.
JAXLP_INLINE float Flushed(uint32_t bits) {
  constexpr uint32_t kSign = 0x80000000, kExponent = 0x7f800000;
  return BitCast<float>(bits & kExponent ? bits : bits & kSign);
}

JAXLP_INLINE float FlushedFma(uint32_t a, uint32_t b, float c) {
  const float sum = std::fma(Flushed(a), Flushed(b), Flushed(BitCast<uint32_t>(c)));
  return Flushed(BitCast<uint32_t>(sum));
}

}  // namespace jaxlp::avx512

// The intrinsics' names are global, and their helpers need not be.
namespace jaxlp::avx512::intrinsics {

// Memory.

inline __m512i _mm512_loadu_si512(const void* from) {
  __m512i vector;
  memcpy(&vector, from, sizeof(vector));
  return vector;
}
inline __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const void* from) {
  return LoadMasked<__m512, float>(from, mask);
}
inline __m256i _mm256_maskz_loadu_epi16(__mmask16 mask, const void* from) {
  return LoadMasked<__m256i, uint16_t>(from, mask);
}
inline void _mm512_mask_storeu_ps(void* to, __mmask16 mask, __m512 v) {
  CopyMasked<float>(to, &v, mask);
}
inline void _mm256_mask_storeu_epi16(void* to, __mmask16 mask, __m256i v) {
  CopyMasked<uint16_t>(to, &v, mask);
}

inline void _mm256_stream_si256(__m256i* to, __m256i v) {
  assert(reinterpret_cast<uintptr_t>(to) % sizeof(v) == 0);
  memcpy(to, &v, sizeof(v));
}

inline void _mm_sfence() {}

// Moving lanes.

inline __m512i _mm512_set1_epi32(int32_t word) { return __m512i(Words{} + uint32_t(word)); }

inline __m256 _mm512_extractf32x8_ps(__m512 v, int half) {
  return FromLanes<__m256>([&](int i) { return v[8 * half + i]; });
}
inline __m128 _mm256_extractf128_ps(__m256 v, int half) {
  return FromLanes<__m128>([&](int i) { return v[4 * half + i]; });
}
inline __m256 _mm512_castps512_ps256(__m512 v) { return _mm512_extractf32x8_ps(v, 0); }
inline __m128 _mm256_castps256_ps128(__m256 v) { return _mm256_extractf128_ps(v, 0); }

inline __m512i _mm512_permutex2var_epi32(__m512i a, __m512i indices, __m512i b) {
  const Words sources[] = {Words(a), Words(b)};
  return __m512i(FromLanes<Words>([&](int i) {
    const uint32_t index = Words(indices)[i];
    return sources[index / 16 % 2][index % 16];
  }));
}

inline __m512 _mm512_permutexvar_ps(__m512i indices, __m512 v) {
  return FromLanes<__m512>([&](int i) { return v[Words(indices)[i] % 16]; });
}
inline __m512i _mm512_permutexvar_epi16(__m512i indices, __m512i v) {
  return __m512i(
      FromLanes<__m512bh>([&](int i) { return __m512bh(v)[__m512bh(indices)[i] % 32]; }));
}

// Conversions.

inline __m512i _mm512_cvtepi8_epi32(__m128i v) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  return __m512i(FromLanes<Words>([&](int i) { return int32_t{Bytes(v)[i]}; }));
}
inline __m512i _mm512_cvtepu16_epi32(__m256i v) {
  return __m512i(__builtin_convertvector(Halves(v), Words));
}
inline __m256i _mm512_cvtepi32_epi16(__m512i v) {
  return __m256i(__builtin_convertvector(Words(v), Halves));
}

inline __m512 _mm512_cvtph_ps(__m256i v) {
  Half halves[16];
  memcpy(halves, &v, sizeof(halves));
  return FromLanes<__m512>([&](int i) { return static_cast<float>(halves[i]); });
}

inline __m256i _mm512_cvtps_ph(__m512 v, int mode) {
  assert(mode == _MM_FROUND_TO_NEAREST_INT);
  Half halves[16];
  for (int i = 0; i < 16; ++i) halves[i] = static_cast<Half>(v[i]);
  __m256i rounded;
  memcpy(&rounded, halves, sizeof(rounded));
  return rounded;
}

inline __m256bh _mm512_cvtneps_pbh(__m512 v) {
  return FromLanes<__m256bh>([&](int i) {
    constexpr uint32_t kQuiet = 0x40;
    const auto bits = BitCast<uint32_t>(Flushed(Words(v)[i]));
    if (std::isnan(v[i])) return bits >> 16 | kQuiet;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
  const __m256bh halves[] = {_mm512_cvtneps_pbh(lower), _mm512_cvtneps_pbh(upper)};
  return FromLanes<__m512bh>([&](int i) { return halves[i / 16][i % 16]; });
}

// Arithmetic.

JAXLP_INLINE __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  Raise(jaxlp_emulated_fma);
  return FromLanes<__m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

inline __m512 _mm512_sqrt_ps(__m512 a) {
  return FromLanes<__m512>([&](int i) { return std::sqrt(a[i]); });
}

// The upper product of each pair is added first, and each addition rounds.
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  Raise(jaxlp_emulated_dot);
  const Words left = Words(a), right = Words(b);
  return FromLanes<__m512>([&](int i) {
    constexpr uint32_t kUpper = 0xffff0000;
    const float sum = FlushedFma(left[i] & kUpper, right[i] & kUpper, sums[i]);
    return FlushedFma(left[i] << 16, right[i] << 16, sum);
  });
}

inline __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int comparison) {
  assert(comparison == _CMP_NLT_UQ);
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= !(a[i] < b[i]) << i;
  return mask;
}

inline __mmask16 _mm512_movepi32_mask(__m512i v) {
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= Words(v)[i] >> 31 << i;
  return mask;
}

// v - floor(v), in which the subtraction rounds down too.
inline __m512 _mm512_reduce_ps(__m512 v, int mode) {
  assert(mode == (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
  return FromLanes<__m512>([&](int i) {
    if (std::isinf(v[i])) return 0.0f;
    const float whole = std::floor(v[i]);
    const float nearest = v[i] - whole;
    const bool rounded_up = nearest + whole > v[i];
    return rounded_up ? std::nextafter(nearest, 0.0f) : nearest;
  });
}

// v * 2^floor(powers)
inline __m512 _mm512_scalef_ps(__m512 v, __m512 powers) {
  return FromLanes<__m512>(
      [&](int i) { return static_cast<float>(v[i] * std::exp2(double{std::floor(powers[i])})); });
}

}  // namespace jaxlp::avx512::intrinsics

using namespace jaxlp::avx512::intrinsics;
