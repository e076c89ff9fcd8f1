// Sizes that the CUDA kernels and their launch plans agree on.
#pragma once

#include "cc/base/portable.h"

#ifdef JAXLP_TUNE
#include <cstdlib>
inline long Tune(const char* n, long v) {
  const char* s = getenv(n);
  return s ? atol(s) : v;
}
#define TUNE(name, value) (__builtin_is_constant_evaluated() ? (value) : Tune("T_" #name, value))
#else
#define TUNE(name, value) (value)
#endif

namespace jaxlp::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;
inline constexpr int64_t kMaxBlocks = kMaxInt32;

// The widest access a thread can make, and how many it starts before it waits for the first.
inline constexpr int kPackBytes = 16;
inline constexpr int kLoadsInFlight = 4;

}  // namespace jaxlp::cuda
