#include "cpu/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace shardinit::cpu {

#if defined(__x86_64__)

namespace {

/// Clang 14 has no name for this feature.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

}  // namespace

bool processor_has(InstructionSet set) {
  __builtin_cpu_init();  // A static's constructor may ask before the compiler's own has run.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") && has_f16c();
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw");
  return avx2 && (set == InstructionSet::kAvx2 || (set == InstructionSet::kAvx512 && avx512));
}

#elif defined(__aarch64__)

bool processor_has(InstructionSet set) {
  return set == InstructionSet::kNeon && (getauxval(AT_HWCAP) & HWCAP_AES) != 0;
}

#else

bool processor_has(InstructionSet /*set*/) { return false; }

#endif

}  // namespace shardinit::cpu
