// Asks the CPU what it can run.
#include "cc/cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jaxlp::cpu {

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

bool HasAmx() {
#ifdef __x86_64__
  constexpr unsigned kAmxBf16 = 1u << 22;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmxBf16);
#else
  return false;
#endif
}

}  // namespace jaxlp::cpu
