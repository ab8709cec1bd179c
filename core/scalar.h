#pragma once

// The transforms on one lane: the CPU's scalar path, and what the GPU's lanes are made of.

#include <cmath>
#include <cstdint>

#include "core/conversions.h"
#include "core/kernel_list.h"
#include "core/philox/coefficients.h"
#include "core/portable.h"
#include "core/threefry/coefficients.h"

namespace shardinit::detail::scalar {

using Floats = float;
using Words = std::uint32_t;
using Mask = bool;

#ifdef __CUDA_ARCH__
// nvcc may neither fuse nor approximate these intrinsics.
SHARDINIT_PORTABLE float add(float a, float b) { return __fadd_rn(a, b); }
SHARDINIT_PORTABLE float subtract(float a, float b) { return __fsub_rn(a, b); }
SHARDINIT_PORTABLE float multiply(float a, float b) { return __fmul_rn(a, b); }
SHARDINIT_PORTABLE float proven_divide(float a, float b) { return __fdiv_rn(a, b); }
SHARDINIT_PORTABLE float mul_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
SHARDINIT_PORTABLE float square_root(float a) { return __fsqrt_rn(a); }
SHARDINIT_PORTABLE float at_most(float a, float bound) { return fminf(a, bound); }
SHARDINIT_PORTABLE float at_least(float a, float bound) { return fmaxf(a, bound); }
#else
SHARDINIT_PORTABLE float add(float a, float b) { return a + b; }
SHARDINIT_PORTABLE float subtract(float a, float b) { return a - b; }
SHARDINIT_PORTABLE float multiply(float a, float b) { return a * b; }
SHARDINIT_PORTABLE float proven_divide(float a, float b) { return a / b; }
SHARDINIT_PORTABLE float mul_add(float a, float b, float c) { return std::fma(a, b, c); }
SHARDINIT_PORTABLE float square_root(float a) { return std::sqrt(a); }
SHARDINIT_PORTABLE float at_most(float a, float bound) { return a < bound ? a : bound; }
SHARDINIT_PORTABLE float at_least(float a, float bound) { return a > bound ? a : bound; }
#endif

#if defined(__aarch64__) && !defined(__CUDA_ARCH__)
// There GCC folds the negation of a multiply-add's result into it, and so changes a zero's sign.
SHARDINIT_PORTABLE float neg_mul_add(float a, float b, float c) { return mul_add(a, -b, c); }
#else
SHARDINIT_PORTABLE float neg_mul_add(float a, float b, float c) { return mul_add(-a, b, c); }
#endif
SHARDINIT_PORTABLE float negate(float a) { return -a; }
SHARDINIT_PORTABLE float absolute(float a) { return fabsf(a); }
SHARDINIT_PORTABLE bool less(float a, float b) { return a < b; }
SHARDINIT_PORTABLE float least_in_pack(float a) { return a; }
SHARDINIT_PORTABLE bool any(bool mask) { return mask; }
SHARDINIT_PORTABLE float select(bool which, float yes, float no) { return which ? yes : no; }

/// Reads the word as a signed integer.
SHARDINIT_PORTABLE float to_float(Words word) {
  return static_cast<float>(static_cast<std::int32_t>(word));
}

template <int kBits>
SHARDINIT_PORTABLE Words shift_left(Words word) {
  return word << kBits;
}

template <int kBits>
SHARDINIT_PORTABLE Words shift_right(Words word) {
  return word >> kBits;
}

#include "core/transforms-inl.h"

}  // namespace shardinit::detail::scalar
