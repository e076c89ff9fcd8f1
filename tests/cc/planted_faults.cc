// Kernels with one fault each, to show that the emulator finds it. tests/cuda/emulator_test.py
// runs them.
//
// Usage: planted_faults KERNEL {sound,faulty}. Exits with 0 if nothing went wrong.
#include <cstdio>
#include <string>
#include <vector>

#include "cc/cuda/launch.h"
#include "cc/cuda/pack.h"

namespace jaxlp::cuda {
namespace {

// Each kernel reverses kThreads floats.

__global__ void Barrier(const float* in, float* out, bool faulty) {
  __shared__ float staged[kThreads];
  staged[threadIdx.x] = in[threadIdx.x];
  if (!faulty) __syncthreads();
  out[threadIdx.x] = staged[kThreads - 1 - threadIdx.x];
}

__global__ void Bounds(const float* in, float* out, bool faulty) {
  const volatile float* unused = in + threadIdx.x + faulty;
  *unused;
  out[threadIdx.x] = in[kThreads - 1 - threadIdx.x];
}

__global__ void Alignment(const float* in, float* out, bool faulty) {
  const int source = kThreads - 1 - threadIdx.x;
  const int first = faulty ? Min(source, kThreads - 4) : source / 4 * 4;
  out[threadIdx.x] = Pack<float, 4>::Load(in + first).Widen()[source - first];
}

__global__ void Shuffle(const float* in, float* out, bool faulty) {
  uint32_t word = BitCast<uint32_t>(in[threadIdx.x ^ (kThreads - kWarp)]);
  if (!faulty || threadIdx.x % kWarp < 16) word = __shfl_xor_sync(kWholeWarp, word, kWarp - 1);
  out[threadIdx.x] = BitCast<float>(word);
}

__global__ void ReadOnly(const float* in, float* out, bool faulty) {
  using One = Pack<float, 1>;
  float* own = out + threadIdx.x;
  const One zero = faulty ? One::Load(own) : One::LoadWritable(own);
  One::Filled(zero.Widen()[0] + in[kThreads - 1 - threadIdx.x]).Store(own);
}

int Main(const std::string& name, bool faulty) {
  const auto kernel = name == "barrier"     ? Barrier
                      : name == "bounds"    ? Bounds
                      : name == "alignment" ? Alignment
                      : name == "read_only" ? ReadOnly
                                            : Shuffle;
  std::vector<float> in(kThreads), out(kThreads);
  for (int i = 0; i < kThreads; ++i) in[i] = i + 1;
  Queue queue(nullptr);
  queue.Launch(kernel, 1, kThreads, in.data(), out.data(), faulty);
  if (queue.error() != cudaSuccess)
    return fprintf(stderr, "%s\n", cudaGetErrorString(queue.error())), 1;
  if (out != std::vector<float>(in.rbegin(), in.rend()))
    return fprintf(stderr, "wrong result\n"), 1;
  return 0;
}

}  // namespace
}  // namespace jaxlp::cuda

int main(int argc, char** argv) {
  return argc == 3 ? jaxlp::cuda::Main(argv[1], argv[2] == std::string("faulty")) : 2;
}
