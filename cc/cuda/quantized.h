// Packs of a quantized matrix.
#pragma once

#include "cc/base/quantized.h"
#include "cc/cuda/pack.h"

namespace jaxlp::cuda {

// N is 1, 4 or 8, and the elements lie in one run. Every thread takes the same branch on the type
// of code, where a template parameter would triple the kernels.
template <int N>
struct Pack<AnyCode, N> {
  uint32_t words[CeilDiv(N, 4)];
  float zero_point, scale;
  Storage storage;

  __device__ static Pack Load(const Quantized& matrix, int32_t row, int32_t column) {
    Pack pack = {};
    pack.storage = matrix.codes.storage;
    const uint64_t index = matrix.IndexOf(row, column);
    if (pack.storage == Storage::kInt4) {
      pack.template LoadBytes<CeilDiv(N, 2)>(matrix.codes.data + index / 2);
      if (N == 1) pack.words[0] >>= index % 2 * 4;
    } else {
      pack.template LoadBytes<N>(matrix.codes.data + index);
    }
    pack.scale = matrix.scales.At(row, column);
    pack.zero_point = matrix.ZeroPointAt(row, column);
    return pack;
  }

  __device__ static Pack Filled(float value) { return {{}, -1, value, Storage::kInt8}; }

  __device__ Floats<N> Widen() const {
    if (storage == Storage::kInt4) return WidenAs<Int4>();
    return storage == Storage::kFloat8 ? WidenAs<Float8>() : WidenAs<Int8>();
  }

  template <typename To>
  __device__ Pack<To, N> Cast() const {
    return Pack<To, N>::Round(Widen());
  }

  template <int kBytes>
  __device__ void LoadBytes(const uint8_t* from) {
    if constexpr (kBytes == 8) {
      const uint2 pair = __ldg(reinterpret_cast<const uint2*>(from));
      words[0] = pair.x, words[1] = pair.y;
    } else if constexpr (kBytes == 4) {
      words[0] = __ldg(reinterpret_cast<const uint32_t*>(from));
    } else if constexpr (kBytes == 2) {
      words[0] = __ldg(reinterpret_cast<const uint16_t*>(from));
    } else {
      words[0] = __ldg(from);
    }
  }

  template <typename Code>
  __device__ Floats<N> WidenAs() const {
    constexpr int kPerWord = 32 / Code::kBits;
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t top = words[i / kPerWord] << (32 - Code::kBits * (i % kPerWord + 1));
      values[i] = (ValueOfCode<Code>(top) - zero_point) * scale;
    }
    return values;
  }
};

}  // namespace jaxlp::cuda
