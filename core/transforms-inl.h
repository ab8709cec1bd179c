// From a word to a value, written once for every back end.
//
// This file has no include guard. It is included inside each namespace that defines the lane types
// (Floats, Words, Mask) and their exactly rounded operations; scalar.h is the smallest such
// namespace. A template would not do: Highway compiles each target with its own attributes.
//
// On a GPU `proven_divide` is exact only for the operands that tools/numerics/division_proof.cc
// tries. Each use needs an entry there.

SHARDINIT_PORTABLE Floats apply(Line line, Floats x) {
  return mul_add(x, line.slope, line.intercept);
}

/// Processors differ on which of two zeros is the smaller. They agree here because planning makes
/// a zero `min` positive and a zero `max` negative.
SHARDINIT_PORTABLE Floats clamp(Floats x, const Coefficients& c) {
  return at_most(at_least(x, c.min), c.max);
}

/// Horner's rule, highest power first.
template <class... Rest>
SHARDINIT_PORTABLE Floats polynomial(Floats x, Floats sum, Rest... rest) {
  ((sum = mul_add(sum, x, rest)), ...);
  return sum;
}

/// The same with a leading coefficient of 1, which is left out.
template <class... Rest>
SHARDINIT_PORTABLE Floats monic(Floats x, float second, Rest... rest) {
  return polynomial(x, add(x, second), rest...);
}

/// A positive normal number as (1 + fraction) * 2^exponent, with 1 + fraction in
/// [sqrt(1/2), sqrt(2)).
struct Reduced {
  Floats fraction;
  Floats exponent_steps;  ///< The exponent is this times kExponentStep.
};

/// The exponent is read where it stands in the float, and its users scale their constants instead.
inline constexpr float kExponentStep = 0x1p-23F;

SHARDINIT_PORTABLE Reduced reduce(Floats x) {
  const Words exponent_bits = (as_bits(x) - 0x3f3504f3U) & 0xff800000U;
  return {subtract(as_float(as_bits(x) - exponent_bits), 1.0F), to_float(exponent_bits)};
}

#include "core/finish-inl.h"
#include "core/philox/transforms-inl.h"
#include "core/threefry/transforms-inl.h"

/// The float32 that, rounded to nearest even, is the element. For bits it only carries the word.
template <class Tag>
SHARDINIT_PORTABLE Floats transform(Words word, const Coefficients& c) {
  constexpr Formula kFormula = Tag::kFormula;
  if constexpr (kFormula == Formula::kConstant) {
    return c.outer.intercept;
  } else if constexpr (kFormula == Formula::kUniform) {
    return uniform<Tag::kDType>(word, c);
  } else if constexpr (kFormula == Formula::kRescaledUniform) {
    return rescaled_uniform(word, c);
  } else if constexpr (kFormula == Formula::kNormal) {
    return normal(word, word, c);
  } else if constexpr (kFormula == Formula::kCentralNormal) {
    return central_normal(word, c);
  } else if constexpr (kFormula == Formula::kGeneralNormal) {
    return general_normal(word, c);
  } else if constexpr (kFormula == Formula::kJaxUniform) {
    return jax_uniform<Tag::kDType>(word, c);
  } else if constexpr (kFormula == Formula::kJaxNormal) {
    const Floats u = jax_unit<Tag::kDType, false>(word, c.inner);
    return jax_normal<Tag::kDType>(u, minus_w_of(u), c);
  } else {
    static_assert(is_bits(kFormula), "a formula has no case");
    return as_float(word);
  }
}
