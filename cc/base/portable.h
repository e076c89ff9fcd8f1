// Helpers that host and device code share.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

// Forced inlining also keeps the linker from choosing an AVX-512 copy of a shared function for a
// caller that was compiled for an older CPU.
#ifdef __CUDACC__
#define JAXLP_INLINE __host__ __device__ __forceinline__
#else
#define JAXLP_INLINE inline __attribute__((always_inline))
#endif
#define JAXLP_INLINE_LAMBDA __attribute__((always_inline))

namespace jaxlp {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLowest = std::numeric_limits<float>::lowest();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr int32_t kMaxInt32 = std::numeric_limits<int32_t>::max();

template <typename T>
JAXLP_INLINE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

// Returns `a` when either is NaN.
template <typename T>
JAXLP_INLINE constexpr T Max(T a, T b) {
  return b > a ? b : a;
}

JAXLP_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAXLP_INLINE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

JAXLP_INLINE uintptr_t AddressOf(const void* data) { return reinterpret_cast<uintptr_t>(data); }

// The number of bits that `value` needs.
JAXLP_INLINE constexpr int BitWidth(int64_t value) {
  int bits = 0;
  while (value >> bits) ++bits;
  return bits;
}

template <typename To, typename From>
JAXLP_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

}  // namespace jaxlp
