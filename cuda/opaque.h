#pragma once

// nvcc saves registers by working a value out again in every turn of a loop. It cannot do so with
// one that has passed through `opaque`, which costs no instruction.

#include <cstdint>

#include "core/conversions.h"
#include "core/portable.h"

namespace shardinit::cuda {

template <class Integer>
SHARDINIT_PORTABLE Integer opaque(Integer value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof value == 8)
    asm volatile("" : "+l"(value));
  else
    asm volatile("" : "+r"(value));
#endif
  return value;
}

/// Keeps a part of the kernel's argument in a register. ptxas sees through `opaque`, and would load
/// it again after each branch in a loop. It cannot tell that a thread's number is below 2^31.
SHARDINIT_PORTABLE float pinned(float value) {
#ifdef __CUDA_ARCH__
  const std::uint32_t zero = (blockIdx.x * blockDim.x + threadIdx.x) >> 31;
  return detail::as_float(opaque(detail::as_bits(value) | zero));
#else
  return value;
#endif
}

}  // namespace shardinit::cuda
