// The instruction sets that the CPU kernels are compiled for.
#pragma once

#include <vector>

namespace jaxlp::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512, kAvx512Bf16 };

const char* NameOf(Isa isa);

// Those that this machine runs, slowest first.
std::vector<Isa> SupportedIsas();

// Whether it has bf16 matrix units. Only XLA uses them.
bool HasAmx();

// The one named, or the fastest if `name` is null or empty. Throws if this machine cannot run it.
Isa ChooseIsa(const char* name);

}  // namespace jaxlp::cpu
