#pragma once

// Compiles plain loops once for each instruction set, for work that the compiler can vectorize.

#include "cpu/kernels.h"

// Also in a quick build, where a call would leave the caller's instruction set.
#define SHARDINIT_IN_CALLERS_SET inline __attribute__((always_inline))

namespace shardinit::cpu {

#ifdef __x86_64__
template <class Work>
[[gnu::target("avx512f,avx512vl,avx512dq,avx512bw")]] auto with_avx512(Work work) {
  return work();
}

template <class Work>
[[gnu::target("avx2")]] auto with_avx2(Work work) {
  return work();
}
#endif

/// Runs a lambda that is always inlined. On AArch64 the compiler's own instructions include NEON.
template <class Work>
auto with_instructions([[maybe_unused]] InstructionSet set, Work work) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return with_avx512(work);
  if (set == InstructionSet::kAvx2) return with_avx2(work);
#endif
  return work();
}

}  // namespace shardinit::cpu
