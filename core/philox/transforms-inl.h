// The quantile functions of `philox`. Part of transforms-inl.h.
//
// The normal quantile at (1 + x) / 2 is x times a ratio of polynomials in t = 1 - x^2. Only where
// t < 2^-8, for one element in 500, does it need a logarithm.

SHARDINIT_PORTABLE Floats unbounded_uniform(Words word, const Coefficients& c) {
  return apply(c.inner, to_float(shift_right<1>(word)));
}

/// The dtype's bounds stand in for float32's: rounding is monotonic, so clamping before it equals
/// clamping after it.
template <DType kDType>
SHARDINIT_PORTABLE Floats uniform(Words word, const Coefficients& c) {
  const Floats value = unbounded_uniform(word, c);
  // The line starts at the least float32 in the range, which only a narrower type can round below.
  if constexpr (is_narrow(kDType))
    return clamp(value, c);
  else
    return at_most(value, c.max);
}

SHARDINIT_PORTABLE Floats rescaled_uniform(Words word, const Coefficients& c) {
  return clamp(apply(c.rescale, unbounded_uniform(word, c)), c);
}

/// The word less 2^31.
SHARDINIT_PORTABLE Floats centred(Words word) { return to_float(word ^ 0x80000000U); }

SHARDINIT_PORTABLE Floats body_quantile(Floats x, Floats t) {
  return multiply(
      x, proven_divide(polynomial(t, SHARDINIT_BODY_TOP), monic(t, SHARDINIT_BODY_BOTTOM)));
}

SHARDINIT_PORTABLE Mask in_tail(Floats t) { return less(t, 0x1p-8F); }

SHARDINIT_PORTABLE bool has_tail(Floats t) { return any(in_tail(least_in_pack(t))); }

/// The quantile on the side of `x` that leaves `mass` beyond it.
SHARDINIT_PORTABLE Floats tail_quantile(Floats x, Floats mass) {
  const auto [fraction, exponent_steps] = reduce(mass);
  const Floats minus_exponent = multiply(exponent_steps, -kExponentStep);
  const Floats root =
      square_root(mul_add(polynomial(fraction, SHARDINIT_MINUS_LOG2), fraction, minus_exponent));
  const Floats z =
      proven_divide(polynomial(root, SHARDINIT_TAIL_TOP), monic(root, SHARDINIT_TAIL_BOTTOM));
  return as_float(as_bits(z) ^ (as_bits(x) & 0x80000000U));
}

/// Replaces `z` by the tail's quantile where `tail` is set. A lane seldom has two tails in one
/// pack, so each turn works out only the farthest of each lane, at the cost of one vector.
SHARDINIT_PORTABLE Floats with_tails(Floats z, Mask tail, Floats x, Floats mass) {
  constexpr float kDone = 1;
  constexpr float kAboveAnyTail = 0x1p-8F;
  Floats pending = select(tail, mass, kDone);
  do {
    const Floats least = at_most(least_in_pack(pending), kAboveAnyTail);
    const Mask waits = less(least, pending);
    z = select(waits, z, tail_quantile(x, least));
    pending = select(waits, pending, kDone);
  } while (any(less(least_in_pack(pending), kAboveAnyTail)));
  return z;
}

SHARDINIT_PORTABLE Floats normal_variable(Words word) {
  return mul_add(centred(word), 0x1p-31F, 0x1p-32F);
}

/// The mass beyond a word's normal, which `normal_variable` has lost in the word's low bits. Read
/// as signed, the word is the distance to the nearer end.
SHARDINIT_PORTABLE Floats mass_beyond(Words word) {
  return absolute(mul_add(to_float(word), 0x1p-32F, 0x1p-33F));
}

/// `again` equals `word`. The rare path starts from it, so that a caller who can read it anew need
/// keep nothing in registers for that path.
SHARDINIT_PORTABLE Floats normal(Words word, Words again, const Coefficients& c) {
  const Floats x = normal_variable(word);
  const Floats t = neg_mul_add(x, x, 1.0F);
  const bool is_mixed = has_tail(t);
  const Floats z = body_quantile(x, t);
  if (is_mixed) [[unlikely]] {
    const Floats x_again = normal_variable(again);
    const Mask tail = in_tail(neg_mul_add(x_again, x_again, 1.0F));
    return clamp(apply(c.outer, with_tails(z, tail, x_again, mass_beyond(again))), c);
  }
  const Floats value = apply(c.outer, z);
  if (c.clamps_body) [[unlikely]]
    return clamp(value, c);
  return value;
}

SHARDINIT_PORTABLE Floats central_normal(Words word, const Coefficients& c) {
  const Floats x = apply(c.inner, centred(word));
  const Floats t = neg_mul_add(x, x, 1.0F);
  const Floats ratio =
      proven_divide(polynomial(t, SHARDINIT_CENTRAL_TOP), monic(t, SHARDINIT_CENTRAL_BOTTOM));
  return clamp(apply(c.outer, multiply(x, ratio)), c);
}

SHARDINIT_PORTABLE Floats general_normal(Words word, const Coefficients& c) {
  const Masses& masses = c.masses;
  const Floats distance = to_float(word);
  const Mask upper_half = less(distance, 0.0F);
  const Floats below =
      mul_add(distance, masses.slope, select(upper_half, masses.below[1], masses.below[0]));
  const Floats above =
      neg_mul_add(distance, masses.slope, select(upper_half, masses.above[1], masses.above[0]));
  const Floats x = subtract(below, above);
  const Floats t = multiply(multiply(below, 4.0F), above);

  const Floats mass = at_most(below, above);
  const bool is_mixed = has_tail(t);
  Floats z = body_quantile(x, t);
  if (is_mixed) [[unlikely]]
    z = with_tails(z, in_tail(t), x, mass);
  return clamp(apply(c.rescale, apply(c.outer, z)), c);
}
