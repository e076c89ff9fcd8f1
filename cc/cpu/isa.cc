#include "cc/cpu/isa.h"

#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jaxlp::cpu {

const char* NameOf(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16"};
  return kNames[static_cast<int>(isa)];
}

std::vector<Isa> SupportedIsas() {
  std::vector<Isa> supported = {Isa::kBaseline};
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;  // Older Clang has no name for F16C in the builtin.
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return supported;
  supported.push_back(Isa::kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported.push_back(Isa::kAvx512);
    if (__builtin_cpu_supports("avx512bf16")) supported.push_back(Isa::kAvx512Bf16);
  }
#endif
  return supported;
}

Isa ChooseIsa(const char* name) {
  const std::vector<Isa> supported = SupportedIsas();
  if (name == nullptr || *name == '\0') return supported.back();
  std::string choices;
  for (const Isa isa : supported) {
    if (std::string(name) == NameOf(isa)) return isa;
    choices += std::string(choices.empty() ? "" : ", ") + NameOf(isa);
  }
  throw std::invalid_argument("JAXLP_CPU_ISA is '" + std::string(name) +
                              "'; on this CPU it must be one of: " + choices);
}

}  // namespace jaxlp::cpu
