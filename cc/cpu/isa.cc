#include "cc/cpu/isa.h"

#include <stdexcept>
#include <string>

namespace jaxlp::cpu {

const char* NameOf(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16"};
  return kNames[static_cast<int>(isa)];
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
