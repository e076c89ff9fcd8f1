// The CUDA kernels' entry points. They only queue work: no allocation, no synchronisation.
#pragma once

#include "cc/cross_entropy/args.h"
#include "cc/cuda/launch.h"
#include "cc/embedding/args.h"

namespace jaxlp::cuda {

void Run(Queue& queue, const cross_entropy::StatisticsArgs& args);
void Run(Queue& queue, const cross_entropy::TangentArgs& args);
void Run(Queue& queue, const cross_entropy::GradientArgs& args);
void Run(Queue& queue, const embedding::GatherArgs& args);
void Run(Queue& queue, const embedding::SumArgs& args);
void Run(Queue& queue, const embedding::DotArgs& args);

}  // namespace jaxlp::cuda
