// The samplers of `threefry`: eager JAX on a CPU, operation for operation. Part of
// transforms-inl.h. Every fused multiply-add here is one that XLA fuses, and no other is allowed.

/// XLA's logarithm of a positive normal number.
SHARDINIT_PORTABLE Floats xla_log(Floats x) {
  const auto [f, exponent_steps] = reduce(x);
  const Floats f2 = multiply(f, f);
  const Floats f3 = multiply(f2, f);
  const Floats head = mul_add(f2, -0.5F, f);
  Floats series = polynomial(f, SHARDINIT_XLA_LOG_HIGH);
  series = mul_add(series, f3, polynomial(f, SHARDINIT_XLA_LOG_MIDDLE));
  series = mul_add(series, f3, polynomial(f, SHARDINIT_XLA_LOG_LOW));
  series = mul_add(series, f3, multiply(exponent_steps, kExponentStep * SHARDINIT_XLA_LN2_REST));
  return mul_add(exponent_steps, kExponentStep * SHARDINIT_XLA_LN2_HEAD, add(head, series));
}

// XLA's log1p, for -1 < x <= 0, in parts that a kernel may spread out.

SHARDINIT_PORTABLE Floats log1p_ratio(Floats x) {
  return proven_divide(polynomial(x, SHARDINIT_XLA_LOG1P_TOP),
                       monic(x, SHARDINIT_XLA_LOG1P_BOTTOM));
}

SHARDINIT_PORTABLE Floats log1p_near_zero(Floats x, Floats ratio) {
  const Floats x2 = multiply(x, x);
  return add(x, mul_add(x2, -0.5F, multiply(multiply(x, x2), ratio)));
}

SHARDINIT_PORTABLE Floats log1p_far_from_zero(Floats x) { return xla_log(add(x, 1.0F)); }

SHARDINIT_PORTABLE Floats choose_log1p(Floats x, Floats near, Floats far) {
  return select(less(-SHARDINIT_XLA_LOG1P_LIMIT, x), near, far);
}

/// All the parts. The division starts first, and the logarithm hides its latency.
SHARDINIT_PORTABLE Floats xla_log1p(Floats x) {
  const Floats ratio = log1p_ratio(x);
  const Floats far = log1p_far_from_zero(x);
  return choose_log1p(x, log1p_near_zero(x, ratio), far);
}

/// Adding -0 changes nothing, so this is u * -u without an instruction for the sign.
SHARDINIT_PORTABLE Floats minus_square(Floats u) { return neg_mul_add(u, u, -0.0F); }

/// log(1 - u^2), which is -w in XLA's erf_inv.
SHARDINIT_PORTABLE Floats minus_w_of(Floats u) { return xla_log1p(minus_square(u)); }

SHARDINIT_PORTABLE Floats xla_erf_inv(Floats u, Floats minus_w, bool reaches_tail) {
  // The float32 next to -5, which makes the test w >= 5.
  constexpr float kTailBelow = -0x1.3ffffep+2F;
  const bool has_tail = reaches_tail && any(less(least_in_pack(minus_w), kTailBelow));
  Floats ratio = polynomial(subtract(-2.5F, minus_w), SHARDINIT_XLA_ERF_INV_BODY);
  if (has_tail) [[unlikely]] {
    const Mask tail = less(minus_w, kTailBelow);
    const Floats far =
        polynomial(subtract(square_root(negate(minus_w)), 3.0F), SHARDINIT_XLA_ERF_INV_TAIL);
    ratio = select(tail, select(less(absolute(u), 1.0F), far, as_float(0x7f800000U)), ratio);
  }
  return multiply(ratio, u);
}

/// XLA runs with subnormal results flushed to zero.
template <bool kFlush>
SHARDINIT_PORTABLE Floats flushed(Floats x) {
  if constexpr (kFlush)
    return select(less(absolute(x), 0x1p-126F), as_float(as_bits(x) & 0x80000000U), x);
  else
    return x;
}

/// A multiplication and an addition, each rounded to the dtype. The caller rounds the sum.
template <DType kDType, bool kFlush>
SHARDINIT_PORTABLE Floats apply_unfused(Line line, Floats x) {
  const Floats product = round_to<kDType>(flushed<kFlush>(multiply(x, line.slope)));
  return flushed<kFlush>(add(product, line.intercept));
}

/// jax.random.uniform between the ends of `line`. It fills the dtype's mantissa from the top of
/// the word's low 8, 16 or 32 bits.
template <DType kDType, bool kFlush>
SHARDINIT_PORTABLE Floats jax_unit(Words word, Line line) {
  if constexpr (is_narrow(kDType)) {
    const Words mantissa =
        kDType == DType::kBfloat16 ? shift_left<15>(word & 0xfeU) : shift_left<7>(word & 0xffc0U);
    const Floats unit = subtract(as_float(mantissa | 0x3f800000U), 1.0F);
    return round_to<kDType>(apply_unfused<kDType, kFlush>(line, unit));
  } else {
    return flushed<kFlush>(
        apply(line, subtract(as_float(shift_right<9>(word) | 0x3f800000U), 1.0F)));
  }
}

template <DType kDType>
SHARDINIT_PORTABLE Floats jax_uniform(Words word, const Coefficients& c) {
  if (c.flush) [[unlikely]] {
    return apply_unfused<kDType, true>(c.outer, jax_unit<kDType, true>(word, c.inner));
  }
  return apply_unfused<kDType, false>(c.outer, jax_unit<kDType, false>(word, c.inner));
}

/// From `jax_unit` and its `minus_w_of` to a normal. JAX clips the standard variable, so here the
/// bounds apply before the scale.
template <DType kDType>
SHARDINIT_PORTABLE Floats jax_normal(Floats u, Floats minus_w, const Coefficients& c) {
  constexpr float kRootTwo = is_narrow(kDType) ? 0x1.6ap+0F : 0x1.6a09e6p+0F;
  const Floats erf_inv = xla_erf_inv(u, minus_w, c.reaches_tail);
  Floats z = round_to<kDType>(multiply(round_to<kDType>(erf_inv), kRootTwo));
  if (c.clamps_body) z = clamp(z, c);
  if (c.flush) [[unlikely]]
    return apply_unfused<kDType, true>(c.outer, flushed<true>(z));
  return apply_unfused<kDType, false>(c.outer, z);
}
