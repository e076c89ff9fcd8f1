// The CUDA kernels' entry points. They only queue work: no allocation, no synchronisation.
#pragma once

#include "cc/base/move.h"
#include "cc/cuda/launch.h"
#include "cc/loss/divergence/args.h"
#include "cc/loss/mask/args.h"
#include "cc/loss/sample/args.h"
#include "cc/loss/softmax/args.h"
#include "cc/loss/sparsify/args.h"
#include "cc/loss/top_k/args.h"
#include "cc/rows/bags/args.h"
#include "cc/rows/slots/args.h"
#include "cc/rows/step/args.h"

namespace jaxlp::cuda {

void Run(Queue& queue, const Move& move);
void Run(Queue& queue, const loss::SumsArgs& args);
void Run(Queue& queue, const loss::TangentArgs& args);
void Run(Queue& queue, const loss::GradientArgs& args);
void Run(Queue& queue, const loss::WithGradientArgs& args);
void Run(Queue& queue, const loss::CurvatureArgs& args);
void Run(Queue& queue, const loss::DivergenceArgs& args);
void Run(Queue& queue, const loss::DivergenceTangentArgs& args);
void Run(Queue& queue, const loss::DivergenceGradientArgs& args);
void Run(Queue& queue, const loss::WholeDivergenceArgs& args);
void Run(Queue& queue, const loss::TopKArgs& args);
void Run(Queue& queue, const loss::SparsifyArgs& args);
void Run(Queue& queue, const loss::SampleArgs& args);
void Run(Queue& queue, const loss::TallyArgs& args);
void Run(Queue& queue, const loss::MaskArgs& args);
void Run(Queue& queue, const rows::GatherArgs& args);
void Run(Queue& queue, const rows::SumArgs& args);
void Run(Queue& queue, const rows::AddArgs& args);
void Run(Queue& queue, const rows::DotArgs& args);
void Run(Queue& queue, const rows::SpreadArgs& args);
void Run(Queue& queue, const rows::ShrinkArgs& args);
void Run(Queue& queue, const rows::PoolArgs& args);
void Run(Queue& queue, const rows::MaxArgs& args);
void Run(Queue& queue, const rows::LocateArgs& args);
void Run(Queue& queue, const rows::StepArgs& args);
void Run(Queue& queue, const rows::SquaresArgs& args);

}  // namespace jaxlp::cuda
