// Moves a range of device memory, which may overlap its destination.
#include "cc/cuda/kernels.h"

namespace jaxlp::cuda {
namespace {

using Unit = uint16_t;

// A thread takes every `distance`th unit, from the end that the range moves towards. So it writes
// only what it has already read itself, and no thread waits for another.
__global__ void __launch_bounds__(kThreads) ShiftUnits(Move move, int64_t distance) {
  const Unit* from = static_cast<const Unit*>(move.from);
  Unit* to = static_cast<Unit*>(move.to);
  const int64_t count = move.bytes / sizeof(Unit);
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (first >= distance) return;
#pragma unroll 1
  for (int64_t step = first; step < count; step += distance) {
    const int64_t unit = to < from ? step : count - 1 - step;
    to[unit] = from[unit];
  }
}

}  // namespace

void Run(Queue& queue, const Move& move) {
  const int64_t shift = AddressOf(move.to) - AddressOf(move.from);
  const int64_t bytes_apart = Max(shift, -shift);
  if (bytes_apart >= move.bytes) return queue.Copy(move.from, move.to, move.bytes);
  const int64_t distance = bytes_apart / sizeof(Unit);
  queue.Launch(ShiftUnits, CeilDiv(distance, kThreads), kThreads, move, distance);
}

}  // namespace jaxlp::cuda
