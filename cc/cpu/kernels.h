// The CPU kernels' entry points. Their sources are compiled once for each instruction set.
#pragma once

#include "cc/cpu/isa.h"
#include "cc/cpu/threads.h"
#include "cc/cross_entropy/args.h"
#include "cc/embedding/args.h"
#include "cc/linear/args.h"

namespace jaxlp::cpu {

template <Isa>
void Run(Pool& pool, const cross_entropy::StatisticsArgs& args);
template <Isa>
void Run(Pool& pool, const cross_entropy::TangentArgs& args);
template <Isa>
void Run(Pool& pool, const cross_entropy::GradientArgs& args);
template <Isa>
void Run(Pool& pool, const embedding::GatherArgs& args);
template <Isa>
void Run(Pool& pool, const embedding::SumArgs& args);
template <Isa>
void Run(Pool& pool, const embedding::DotArgs& args);
template <Isa>
void Run(Pool& pool, const embedding::DistinctArgs& args);

// These need Isa::kAvx512Bf16.
void RunWithBf16Products(Pool& pool, const linear::ForwardArgs& args);
void RunWithBf16Products(Pool& pool, const linear::BackwardArgs& args);

template <typename Args>
void Run([[maybe_unused]] Isa isa, Pool& pool, const Args& args) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512Bf16) return Run<Isa::kAvx512Bf16>(pool, args);
  if (isa == Isa::kAvx512) return Run<Isa::kAvx512>(pool, args);
  if (isa == Isa::kAvx2) return Run<Isa::kAvx2>(pool, args);
#endif
  Run<Isa::kBaseline>(pool, args);
}

}  // namespace jaxlp::cpu
