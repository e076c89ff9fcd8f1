// The CUDA kernels' entry points. They only queue work: no allocation, no synchronisation.
#pragma once

#include "cc/cuda/launch.h"
#include "cc/loss/args.h"
#include "cc/loss/divergence_args.h"
#include "cc/loss/top_k_args.h"
#include "cc/rows/args.h"

namespace jaxlp::cuda {

void Run(Queue& queue, const loss::SumsArgs& args);
void Run(Queue& queue, const loss::TangentArgs& args);
void Run(Queue& queue, const loss::GradientArgs& args);
void Run(Queue& queue, const loss::WithGradientArgs& args);
void Run(Queue& queue, const loss::CurvatureArgs& args);
void Run(Queue& queue, const loss::DivergenceArgs& args);
void Run(Queue& queue, const loss::DivergenceTangentArgs& args);
void Run(Queue& queue, const loss::DivergenceGradientArgs& args);
void Run(Queue& queue, const loss::TopKArgs& args);
void Run(Queue& queue, const rows::GatherArgs& args);
void Run(Queue& queue, const rows::SumArgs& args);
void Run(Queue& queue, const rows::DotArgs& args);

}  // namespace jaxlp::cuda
