#pragma once

// The transforms on a quad, four lanes in one thread. The quad then shares each rare branch.

#include <cstdint>

#include "core/conversions.h"
#include "core/quad.h"
#include "core/scalar.h"
#include "cuda/division.h"

namespace shardinit::cuda::lanes {

namespace scalar = detail::scalar;
using detail::Coefficients;
using detail::Finish;
using detail::Formula;
using detail::is_narrow;
using detail::Line;
using detail::Masses;

template <class Lane>
struct Quad {
  Lane v[detail::kQuad];

  Quad() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): the transforms mix lanes and constants.
  SHARDINIT_PORTABLE Quad(Lane x) : v{x, x, x, x} {}
};

using Floats = Quad<float>;
using Words = Quad<std::uint32_t>;
using Mask = Quad<bool>;

/// Returns a `Type` whose lane `i` is the expression.
#define SHARDINIT_RETURN_EACH(Type, ...)                             \
  Type result;                                                       \
  SHARDINIT_UNROLL                                                   \
  for (int i = 0; i < detail::kQuad; ++i) result.v[i] = __VA_ARGS__; \
  return result

SHARDINIT_PORTABLE Floats add(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Floats, scalar::add(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Floats subtract(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Floats, scalar::subtract(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Floats multiply(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Floats, scalar::multiply(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Floats proven_divide(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Floats, divide_by_estimate(a.v[i], b.v[i], estimate_reciprocal(b.v[i])));
}
SHARDINIT_PORTABLE Floats mul_add(Floats a, Floats b, Floats c) {
  SHARDINIT_RETURN_EACH(Floats, scalar::mul_add(a.v[i], b.v[i], c.v[i]));
}
SHARDINIT_PORTABLE Floats neg_mul_add(Floats a, Floats b, Floats c) {
  SHARDINIT_RETURN_EACH(Floats, scalar::neg_mul_add(a.v[i], b.v[i], c.v[i]));
}
SHARDINIT_PORTABLE Floats square_root(Floats a) {
  SHARDINIT_RETURN_EACH(Floats, scalar::square_root(a.v[i]));
}
SHARDINIT_PORTABLE Floats at_most(Floats a, Floats bound) {
  SHARDINIT_RETURN_EACH(Floats, scalar::at_most(a.v[i], bound.v[i]));
}
SHARDINIT_PORTABLE Floats at_least(Floats a, Floats bound) {
  SHARDINIT_RETURN_EACH(Floats, scalar::at_least(a.v[i], bound.v[i]));
}
SHARDINIT_PORTABLE Floats negate(Floats a) { SHARDINIT_RETURN_EACH(Floats, -a.v[i]); }
SHARDINIT_PORTABLE Floats absolute(Floats a) {
  SHARDINIT_RETURN_EACH(Floats, scalar::absolute(a.v[i]));
}
SHARDINIT_PORTABLE Mask less(Floats a, Floats b) { SHARDINIT_RETURN_EACH(Mask, a.v[i] < b.v[i]); }
SHARDINIT_PORTABLE Floats select(Mask which, Floats yes, Floats no) {
  SHARDINIT_RETURN_EACH(Floats, which.v[i] ? yes.v[i] : no.v[i]);
}

SHARDINIT_PORTABLE bool any(Mask mask) { return mask.v[0] || mask.v[1] || mask.v[2] || mask.v[3]; }

/// The least of the four, in every lane.
SHARDINIT_PORTABLE Floats least_in_pack(Floats a) {
  return scalar::at_most(scalar::at_most(a.v[0], a.v[1]), scalar::at_most(a.v[2], a.v[3]));
}

SHARDINIT_PORTABLE Words operator&(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, a.v[i] & b.v[i]);
}
SHARDINIT_PORTABLE Words operator|(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, a.v[i] | b.v[i]);
}
SHARDINIT_PORTABLE Words operator^(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, a.v[i] ^ b.v[i]);
}
SHARDINIT_PORTABLE Words operator-(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, a.v[i] - b.v[i]);
}

template <int kBits>
SHARDINIT_PORTABLE Words shift_left(Words a) {
  SHARDINIT_RETURN_EACH(Words, a.v[i] << kBits);
}

template <int kBits>
SHARDINIT_PORTABLE Words shift_right(Words a) {
  SHARDINIT_RETURN_EACH(Words, a.v[i] >> kBits);
}

SHARDINIT_PORTABLE Words as_bits(Floats a) {
  SHARDINIT_RETURN_EACH(Words, detail::as_bits(a.v[i]));
}
SHARDINIT_PORTABLE Floats as_float(Words a) {
  SHARDINIT_RETURN_EACH(Floats, detail::as_float(a.v[i]));
}
SHARDINIT_PORTABLE Floats to_float(Words a) {
  SHARDINIT_RETURN_EACH(Floats, scalar::to_float(a.v[i]));
}

/// The instructions that round a pair save half of those that round and widen each value alone.
template <DType kDType>
SHARDINIT_PORTABLE Floats round_to(Floats a) {
#ifdef __CUDA_ARCH__
  if constexpr (kDType == DType::kBfloat16) {
    // A bfloat16 above a zero is already its float32.
    for (float& x : a.v) {
      std::uint32_t bits;
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0F));
      x = detail::as_float(bits);
    }
  } else if constexpr (kDType == DType::kFloat16) {
    for (int i = 0; i < detail::kQuad; i += 2) {
      const float2 pair = __half22float2(__floats2half2_rn(a.v[i], a.v[i + 1]));
      a.v[i] = pair.x;
      a.v[i + 1] = pair.y;
    }
  } else {
    static_assert(kDType == DType::kFloat32, "a dtype has no case");
  }
  return a;
#else
  SHARDINIT_RETURN_EACH(Floats, detail::round_to<kDType>(a.v[i]));
#endif
}

#undef SHARDINIT_RETURN_EACH

#include "core/transforms-inl.h"

}  // namespace shardinit::cuda::lanes
