// The CUDA handlers on the emulator, as a module that tests load in place of jaxlp._cpu.
#include "cc/ffi/module.h"

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "cc/ffi/cuda_backend.h"

namespace jaxlp::emulator {
struct NoStream {};
}  // namespace jaxlp::emulator

template <>
struct xla::ffi::CtxDecoding<jaxlp::emulator::NoStream> {
  using Type = cudaStream_t;
  static std::optional<Type> Decode(const XLA_FFI_Api*, XLA_FFI_ExecutionContext*,
                                    DiagnosticEngine&) {
    return Type{};
  }
};

namespace jaxlp::emulator {
namespace {

struct Backend : ffi::CudaBackend {
  using Context = NoStream;
};

// XLA's buffers share an arena, where AddressSanitizer cannot see an overrun. While this lives,
// each has an allocation of its exact size, and results start as NaNs so that unwritten elements
// show.
class ExactBuffers {
 public:
  explicit ExactBuffers(const XLA_FFI_CallFrame& frame) {
    for (int64_t i = 0; i < frame.args.size; ++i) Move(frame.args.args[i], /*is_input=*/true);
    for (int64_t i = 0; i < frame.rets.size; ++i) Move(frame.rets.rets[i], /*is_input=*/false);
  }

  // An input is copied back only if a kernel changed it, which the tests then see.
  ~ExactBuffers() {
    for (const auto& [original, copy] : copies_) {
      if (memcmp(original, copy.data(), copy.size()) != 0)
        memcpy(original, copy.data(), copy.size());
    }
    for (const auto& [buffer, original] : moved_) buffer->data = original;
  }

 private:
  void Move(void* opaque, bool is_input) {
    auto* buffer = static_cast<XLA_FFI_Buffer*>(opaque);
    const size_t bytes = xla::ffi::AnyBuffer(buffer).size_bytes();
    void* original = std::exchange(buffer->data, nullptr);
    moved_.emplace_back(buffer, original);
    if (bytes == 0) return;
    // Buffers that XLA aliases stay aliased.
    const auto [copy, is_new] = copies_.try_emplace(original, bytes, '\xff');
    if (is_new && is_input) memcpy(copy->second.data(), original, bytes);
    buffer->data = copy->second.data();
  }

  std::map<void*, std::vector<char>> copies_;
  std::vector<std::pair<XLA_FFI_Buffer*, void*>> moved_;
};

template <size_t kIndex>
XLA_FFI_Error* HandleWithExactBuffers(XLA_FFI_CallFrame* frame) {
  const bool asks_metadata =
      frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata;
  std::optional<ExactBuffers> buffers;
  if (!asks_metadata) buffers.emplace(*frame);
  return ffi::kTargets<Backend>[kIndex].handler(frame);
}

template <size_t... kIndex>
auto Targets(std::index_sequence<kIndex...>) {
  return std::array{
      ffi::Target{ffi::kTargets<Backend>[kIndex].name, HandleWithExactBuffers<kIndex>}...};
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("launches", [] { return launches.load(); });
  ffi::DefineModule(module, Targets(std::make_index_sequence<ffi::kTargets<Backend>.size()>{}));
  module.attr("top_k_limit") = loss::kCudaTopKLimit;
  module.attr("variant") = "emulator";
}

}  // namespace jaxlp::emulator
