// The CPU kernels' entry points. Their sources are compiled once for each instruction set.
#pragma once

#include "cc/cpu/isa.h"
#include "cc/cpu/threads.h"
#include "cc/loss/divergence/args.h"
#include "cc/loss/mask/args.h"
#include "cc/loss/product/args.h"
#include "cc/loss/sample/args.h"
#include "cc/loss/softmax/args.h"
#include "cc/loss/sparsify/args.h"
#include "cc/loss/top_k/args.h"
#include "cc/rows/bags/args.h"
#include "cc/rows/slots/args.h"
#include "cc/rows/step/args.h"

namespace jaxlp::cpu {

template <Isa>
void Run(Pool& pool, const loss::SumsArgs& args);
template <Isa>
void Run(Pool& pool, const loss::TangentArgs& args);
template <Isa>
void Run(Pool& pool, const loss::GradientArgs& args);
template <Isa>
void Run(Pool& pool, const loss::WithGradientArgs& args);
template <Isa>
void Run(Pool& pool, const loss::CurvatureArgs& args);
template <Isa>
void Run(Pool& pool, const loss::DivergenceArgs& args);
template <Isa>
void Run(Pool& pool, const loss::DivergenceTangentArgs& args);
template <Isa>
void Run(Pool& pool, const loss::DivergenceGradientArgs& args);
template <Isa>
void Run(Pool& pool, const loss::WholeDivergenceArgs& args);
template <Isa>
void Run(Pool& pool, const rows::GatherArgs& args);
template <Isa>
void Run(Pool& pool, const rows::SumArgs& args);
template <Isa>
void Run(Pool& pool, const rows::AddArgs& args);
template <Isa>
void Run(Pool& pool, const rows::DotArgs& args);
template <Isa>
void Run(Pool& pool, const rows::SpreadArgs& args);
template <Isa>
void Run(Pool& pool, const rows::ShrinkArgs& args);
template <Isa>
void Run(Pool& pool, const rows::PoolArgs& args);
template <Isa>
void Run(Pool& pool, const rows::MaxArgs& args);
template <Isa>
void Run(Pool& pool, const rows::LocateArgs& args);
template <Isa>
void Run(Pool& pool, const rows::DistinctArgs& args);
template <Isa>
void Run(Pool& pool, const rows::SetArgs& args);
template <Isa>
void Run(Pool& pool, const rows::StepArgs& args);
template <Isa>
void Run(Pool& pool, const rows::SquaresArgs& args);

template <Isa>
void Run(Pool& pool, const loss::TopKArgs& args);
template <Isa>
void Run(Pool& pool, const loss::SparsifyArgs& args);
template <Isa>
void Run(Pool& pool, const loss::SampleArgs& args);
template <Isa>
void Run(Pool& pool, const loss::TallyArgs& args);
template <Isa>
void Run(Pool& pool, const loss::MaskArgs& args);
template <Isa>
void Run(Pool& pool, const loss::MergeTilesArgs& args);

// Not for Isa::kBaseline, where XLA multiplies.
template <Isa>
void Run(Pool& pool, const loss::ProductArgs& args);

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
