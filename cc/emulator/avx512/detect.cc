// Stands in for cc/cpu/detect.cc, in the build whose AVX-512 is emulated.
#include "cc/cpu/isa.h"
#include "cc/emulator/avx512/immintrin.h"

std::atomic<bool> jaxlp_emulated_fma, jaxlp_emulated_dot;

namespace jaxlp::cpu {

std::vector<Isa> SupportedIsas() { return {Isa::kBaseline, Isa::kAvx512, Isa::kAvx512Bf16}; }

bool HasAmx() { return false; }

}  // namespace jaxlp::cpu
