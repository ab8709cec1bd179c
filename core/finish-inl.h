// The arithmetic of a finish, written once for every back end. Part of transforms-inl.h.
//
// With `kSkips`, steps that change nothing are branched over. That suits a CPU. A GPU runs them
// all, because there a branch costs as much as a step.

/// Turns `quotient`, the rounded product of `x` and the rounded reciprocal of a positive divisor,
/// into the correctly rounded quotient. tools/numerics/division_proof.cc shows that it does, for
/// all operands that stay clear of the subnormals. Negating the excess last keeps a zero's sign.
SHARDINIT_PORTABLE Floats corrected(Floats quotient, Floats x, float divisor, float reciprocal) {
  const Floats excess = mul_add(quotient, divisor, negate(x));
  return neg_mul_add(excess, reciprocal, quotient);
}

/// From a transform's value to the last step's, before the clamp and before its rounding.
template <DType kWorking, bool kSkips>
SHARDINIT_PORTABLE Floats finish_arithmetic(Floats x, const Finish& finish) {
  if (!kSkips || finish.has_first) x = apply(finish.first, round_to<kWorking>(x));
  if constexpr (!is_narrow(kWorking)) {
    if (!kSkips || finish.has_middle) {
      const Floats estimate = apply(finish.middle, x);
      x = corrected(estimate, x, finish.divisor, finish.reciprocal);
    }
  }
  if (!kSkips || finish.has_last) x = apply(finish.last, round_to<kWorking>(x));
  return x;
}

/// The float32 that, rounded to `kStored`, is the element. The clamp may come before a rounding
/// that it should follow, since rounding is monotonic.
template <DType kWorking, DType kStored, bool kSkips>
SHARDINIT_PORTABLE Floats finished(Floats x, const Finish& finish) {
  x = finish_arithmetic<kWorking, kSkips>(x, finish);
  if (!kSkips || finish.clamps) x = at_most(at_least(x, finish.min), finish.max);
  if constexpr (kStored != kWorking) x = round_to<kWorking>(x);
  return x;
}
