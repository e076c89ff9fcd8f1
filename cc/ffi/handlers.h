// The XLA handlers, written once for every back end.
//
// A `Backend` has the FFI `Context` that it runs on, the flag `kFusesSlices` for `Operands`, and a
// function `xla::Error Run(context, moves, args)` for each kernel's arguments.
#pragma once

#include <array>
#include <exception>

#include "cc/ffi/decode_bags.h"
#include "cc/ffi/decode_divergence.h"
#include "cc/ffi/decode_loss.h"
#include "cc/ffi/decode_mask.h"
#include "cc/ffi/decode_released_loss.h"
#include "cc/ffi/decode_rows.h"
#include "cc/ffi/decode_sample.h"
#include "cc/ffi/decode_sparsify.h"
#include "cc/ffi/decode_top_k.h"
#include "cc/ffi/decode_updates.h"

namespace jaxlp::ffi {

template <typename Backend, auto kDecode>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  const auto run = [](auto context, xla::RemainingArgs inputs, xla::RemainingRets outputs,
                      xla::Dictionary attributes) -> xla::Error {
    // An exception that reached XLA would end the process.
    try {
      Operands call(inputs, outputs, Backend::kFusesSlices);
      const auto args = kDecode(call, attributes);
      call.RequireAllTaken();
      return Backend::Run(context, call.overlaps().Moves(), args);
    } catch (const std::invalid_argument& error) {
      return xla::Error::InvalidArgument(std::string("jaxlp: ") + error.what());
    } catch (const std::exception& error) {
      return xla::Error::Internal(std::string("jaxlp: ") + error.what());
    }
  };
  static const auto* handler = xla::Ffi::Bind()
                                   .Ctx<typename Backend::Context>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(run, {xla::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
};

// The kernels that every back end has.
//
// Exported functions name these, so a released target keeps its operands and its meaning, and a new
// form gets a new name. tests/stored holds functions that must go on running.
template <typename Backend>
inline constexpr std::array kTargets = {
    Target{"jaxlp_top_k", Handle<Backend, DecodeTopK>},
    Target{"jaxlp_sparsify", Handle<Backend, DecodeSparsify>},
    Target{"jaxlp_sample", Handle<Backend, DecodeSample>},
    Target{"jaxlp_tally", Handle<Backend, DecodeTally>},
    Target{"jaxlp_mask", Handle<Backend, DecodeMask>},
    Target{"jaxlp_softmax", Handle<Backend, DecodeSums>},
    Target{"jaxlp_softmax_with_tangent", Handle<Backend, DecodeWithTangent>},
    Target{"jaxlp_softmax_gradient", Handle<Backend, DecodeGradient>},
    Target{"jaxlp_softmax_with_gradient",
           Handle<Backend, DecodeWithGradient</*kSoftTargets=*/false>>},
    Target{"jaxlp_soft_targets_with_gradient",
           Handle<Backend, DecodeWithGradient</*kSoftTargets=*/true>>},
    Target{"jaxlp_softmax_curvature", Handle<Backend, DecodeCurvature>},
    Target{"jaxlp_divergence", Handle<Backend, DecodeDivergence>},
    Target{"jaxlp_divergence_tangent", Handle<Backend, DecodeDivergenceTangent>},
    Target{"jaxlp_divergence_gradient", Handle<Backend, DecodeDivergenceGradient>},
    Target{"jaxlp_divergence_with_softmax",
           Handle<Backend, DecodeWholeDivergence</*kWithGradient=*/false>>},
    Target{"jaxlp_divergence_with_gradient",
           Handle<Backend, DecodeWholeDivergence</*kWithGradient=*/true>>},
    Target{"jaxlp_cross_entropy_statistics", Handle<Backend, released::DecodeStatistics>},
    Target{"jaxlp_cross_entropy_tangent", Handle<Backend, released::DecodeTangent>},
    Target{"jaxlp_cross_entropy_gradient", Handle<Backend, released::DecodeGradient>},
    Target{"jaxlp_gather", Handle<Backend, DecodeGather>},
    Target{"jaxlp_sum_rows", Handle<Backend, DecodeSum>},
    Target{"jaxlp_add_rows", Handle<Backend, DecodeAdd>},
    Target{"jaxlp_dot_rows", Handle<Backend, DecodeDot>},
    Target{"jaxlp_shrink_rows", Handle<Backend, DecodeShrink>},
    Target{"jaxlp_pool_rows", Handle<Backend, DecodePool>},
    Target{"jaxlp_max_rows", Handle<Backend, DecodeMax>},
    Target{"jaxlp_spread_picks", Handle<Backend, DecodeSpread>},
    Target{"jaxlp_locate_slots", Handle<Backend, DecodeLocate>},
    Target{"jaxlp_step_rows", Handle<Backend, DecodeStep>},
    Target{"jaxlp_row_squares", Handle<Backend, DecodeSquares>},
};

}  // namespace jaxlp::ffi
