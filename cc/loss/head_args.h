// The linear loss on one chunk of tokens, for CPUs with bf16 dot products. Elsewhere the products
// and the softmax are separate calls.
//
// The vocabulary is taken in blocks. The forward kernel makes a block of f32 logits and adds it to
// the rows' sums while it is in cache. The backward kernel turns a block into its gradient in bf16
// and multiplies that, so the logits' gradient is never whole in memory.
#pragma once

#include "cc/cpu/threads.h"
#include "cc/loss/args.h"

namespace jaxlp::loss {

// Columns of logits a block, a multiple of both sides of the register tile.
inline constexpr int64_t kLogitsBlock = 192;
// The backward kernel keeps this many blocks of the gradient, then adds them to the hidden states'.
inline constexpr int64_t kWave = 16 * kLogitsBlock;
// The length of the sums that one pass over packed operands covers, so that these stay in L2.
inline constexpr int64_t kPass = 1024;
inline constexpr int64_t kPanel = 64;

// Tokens after the last one that is not skipped cost nothing. Skipped ones before it must be
// finite.
struct Projection {
  const BF16* hidden;  // [tokens, depth]
  const BF16* head;    // [width, depth], or the transpose
  bool head_transposed;
  int32_t depth;  // Even.
  float* logits;  // [blocks, tokens, kLogitsBlock]
  char* scratch;
};

struct ForwardArgs {
  Projection projection;
  const float* bias;  // [width], or null
  SumsArgs loss;      // With the label as the pivot.
};

// Each gradient is f32, and null if it is not wanted.
struct BackwardArgs {
  Projection projection;
  GradientArgs loss;
  float* hidden_gradient;
  float* head_gradient;
  float* bias_gradient;
  bool add_to_head_gradient;
};

// Where the parts of the scratch buffer start, in bytes.
struct Scratch {
  static constexpr int64_t kPerWorker = kLogitsBlock * kPass * sizeof(BF16);
  static constexpr int64_t kPartialBytes = 16;
  // Rows that are a power of two apart would share a few sets of the cache.
  static constexpr int64_t kGradientStride = kWave + 32;

  int64_t partials, hidden, gradient, head, bytes;

  Scratch(int64_t tokens, int64_t depth, int64_t width) {
    const int64_t padded_tokens = RoundUp(tokens, 32), padded_depth = RoundUp(depth, kPanel);
    partials = hidden = cpu::kMaxWorkers * kPerWorker;
    gradient = hidden + padded_tokens * padded_depth * sizeof(BF16);
    head = gradient + padded_tokens * kGradientStride * sizeof(BF16);
    bytes = Max<int64_t>(head + kWave * padded_depth * sizeof(BF16),
                         partials + CeilDiv(width, kLogitsBlock) * tokens * kPartialBytes);
  }
};

}  // namespace jaxlp::loss
