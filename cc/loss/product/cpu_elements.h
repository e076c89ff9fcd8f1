// Reads a product's factor as floats, unless it is quantized.
#pragma once

#include "cc/cpu/convert.h"

namespace jaxlp::cpu {
namespace {

// Elements that are stored as `From` and count as if rounded to `Rounding`.
template <typename From, typename Rounding = From>
struct Elements {
  static constexpr int kBytes = sizeof(From);
  static constexpr int kPerWord = sizeof(float) / kBytes;
  static constexpr bool kHasBf16Values = std::is_same_v<Rounding, BF16>;

  // A vector of neighbours in a row.
  template <typename Count = Whole>
  static JAXLP_INLINE Vec InRow(const char* row, int64_t first, Count count = {}) {
    return Rounded(Load(reinterpret_cast<const From*>(row) + first, count));
  }

  // One element of each lane's stored word. Transposing comes first, while elements are narrow.
  static JAXLP_INLINE Vec InWords(Vec stored, int position) {
    const Words words = Words(stored);
    if constexpr (std::is_same_v<From, BF16>) {
      return Rounded(Vec(position == 0 ? words << 16 : words & 0xffff0000));
    } else if constexpr (std::is_same_v<From, F16>) {
      return Rounded(Widen(F16{}, Truncate(position == 0 ? words & 0xffff : words >> 16)));
    } else {
      return Rounded(stored);
    }
  }

 private:
  static JAXLP_INLINE Vec Rounded(Vec v) {
    return std::is_same_v<From, Rounding> ? v : Widen(Rounding{}, Round(Rounding{}, v));
  }
};

// The word of two terms that are bf16 values. A bf16 is the upper half of its float.
JAXLP_INLINE Vec PairOf(Vec first, Vec second) { return Vec(Words(second) | Words(first) >> 16); }

// The same for terms that have yet to be rounded to bf16.
JAXLP_INLINE Vec RoundedPairOf(Vec first, Vec second) {
#if JAXLP_ISA == JAXLP_AVX512_BF16
  // Half i of the result is half `sources[i]` of the two rounded vectors, one after the other.
  const Ints sources = LaneIndex() | (LaneIndex() + kLanes) << 16;
  const __m512i halves = __m512i(_mm512_cvtne2ps_pbh(second, first));
  return Vec(_mm512_permutexvar_epi16(__m512i(sources), halves));
#else
  return PairOf(Widen(BF16{}, Round(BF16{}, first)), Widen(BF16{}, Round(BF16{}, second)));
#endif
}

}  // namespace
}  // namespace jaxlp::cpu
