// What every back end's Python module holds.
#pragma once

#include <pybind11/pybind11.h>

#include "cc/ffi/handlers.h"

namespace jaxlp::ffi {

template <typename Targets>
void AddHandlers(pybind11::module_& module, const Targets& targets) {
  for (const Target& target : targets) {
    module.attr("handlers")[target.name] =
        pybind11::capsule(reinterpret_cast<void*>(target.handler));
  }
}

template <typename Targets>
void DefineModule(pybind11::module_& module, const Targets& targets) {
  module.attr("handlers") = pybind11::dict();
  AddHandlers(module, targets);
  module.attr("built_with_jaxlib") = JAXLP_JAXLIB_VERSION;
  module.attr("row_scratch_bytes") = loss::kScratchBytes;
  module.attr("top_k_scratch_bytes") = loss::kTopKScratchBytes;
  module.attr("sort_counters") = rows::kMaxSortTiles * rows::kDigits;
}

}  // namespace jaxlp::ffi
