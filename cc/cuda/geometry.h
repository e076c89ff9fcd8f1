// Sizes that the CUDA kernels and their launch plans agree on.
#pragma once

#include "cc/base/portable.h"

namespace jaxlp::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;
inline constexpr int kMaxThreads = 1024;
inline constexpr int64_t kMaxBlocks = kMaxInt32;

// The widest access a thread can make, and how many it starts before it waits for the first.
inline constexpr int kPackBytes = 16;
inline constexpr int kLoadsInFlight = 4;

}  // namespace jaxlp::cuda
