// The CUDA handlers on the emulator, as a module that tests load in place of jaxlp._cpu.
#include "cc/ffi/module.h"

#include <cstdlib>
#include <deque>
#include <utility>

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

// XLA's buffers share an arena, where AddressSanitizer cannot see an overrun. This moves one to an
// allocation of its exact size, and fills a result with NaNs so that unwritten elements show.
class ExactBuffer {
 public:
  ExactBuffer(void* buffer, bool is_result)
      : buffer_(*static_cast<XLA_FFI_Buffer*>(buffer)),
        original_(buffer_.data),
        bytes_(xla::ffi::AnyBuffer(&buffer_).size_bytes()),
        is_result_(is_result) {
    buffer_.data = std::malloc(bytes_);
    if (bytes_ > 0)
      is_result ? memset(buffer_.data, 0xff, bytes_) : memcpy(buffer_.data, original_, bytes_);
  }
  ExactBuffer(const ExactBuffer&) = delete;

  ~ExactBuffer() {
    // An input is copied back only if a kernel changed it, which the tests then see.
    if (bytes_ > 0 && (is_result_ || memcmp(original_, buffer_.data, bytes_) != 0)) {
      memcpy(original_, buffer_.data, bytes_);
    }
    std::free(std::exchange(buffer_.data, original_));
  }

 private:
  XLA_FFI_Buffer& buffer_;
  void* original_;
  size_t bytes_;
  bool is_result_;
};

template <size_t kIndex>
XLA_FFI_Error* HandleWithExactBuffers(XLA_FFI_CallFrame* frame) {
  std::deque<ExactBuffer> buffers;
  const bool asks_metadata =
      frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata;
  if (!asks_metadata) {
    for (int64_t i = 0; i < frame->args.size; ++i) buffers.emplace_back(frame->args.args[i], false);
    for (int64_t i = 0; i < frame->rets.size; ++i) buffers.emplace_back(frame->rets.rets[i], true);
  }
  return ffi::kTargets<Backend>[kIndex].handler(frame);
}

template <size_t... kIndex>
auto Targets(std::index_sequence<kIndex...>) {
  return std::array{
      ffi::Target{ffi::kTargets<Backend>[kIndex].name, HandleWithExactBuffers<kIndex>}...};
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  ffi::DefineModule(module, Targets(std::make_index_sequence<ffi::kTargets<Backend>.size()>{}));
  module.attr("variant") = "emulator";
}

}  // namespace jaxlp::emulator
