// The lane types and operations that transforms-inl.h needs, on Highway vectors. Part of
// vector_kernels.cc, which includes it once for each target.

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::ScalableTag<std::uint32_t>;
using SignedTag = hn::ScalableTag<std::int32_t>;
using FloatVector = hn::Vec<FloatTag>;
using WordVector = hn::Vec<WordTag>;

inline constexpr std::int64_t kLanes = hn::MaxLanes(WordTag());

inline constexpr std::int64_t kLanesInPack = kLanes * kPack;

/// The words that a generator makes at a time.
inline constexpr std::int64_t kStep = std::min(kMaxStep, (kPacksInStep * kLanesInPack));

/// Returns a `Type` whose vector `i` is the expression.
#define SHARDINIT_RETURN_EACH(Type, ...)                     \
  Type result;                                               \
  SHARDINIT_UNROLL                                           \
  for (int i = 0; i < kPack; ++i) result.v[i] = __VA_ARGS__; \
  return result

/// A default constructor. GCC gives an implicit one none of the target's attributes, and then
/// cannot inline the constructor of Highway's NEON vectors into it.
#define SHARDINIT_UNINITIALIZED(Type) \
  SHARDINIT_PORTABLE Type() {}  // NOLINT(modernize-use-equals-default)

/// What SHARDINIT_PORTABLE is to a function. A lambda must name the target's attributes itself.
#ifdef SHARDINIT_QUICK_BUILD
#define SHARDINIT_INLINE_LAMBDA HWY_ATTR
#else
#define SHARDINIT_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))
#endif

struct Floats {
  FloatVector v[kPack];

  SHARDINIT_UNINITIALIZED(Floats)
  // NOLINTNEXTLINE(google-explicit-constructor): the transforms mix lanes and constants.
  SHARDINIT_PORTABLE Floats(float x) {
    SHARDINIT_UNROLL
    for (FloatVector& vector : v) vector = hn::Set(FloatTag(), x);
  }
};

struct Words {
  WordVector v[kPack];

  SHARDINIT_UNINITIALIZED(Words)
  // NOLINTNEXTLINE(google-explicit-constructor): the transforms mix lanes and constants.
  SHARDINIT_PORTABLE Words(std::uint32_t x) {
    SHARDINIT_UNROLL
    for (WordVector& vector : v) vector = hn::Set(WordTag(), x);
  }
};

struct Mask {
  hn::Mask<FloatTag> v[kPack];

  SHARDINIT_UNINITIALIZED(Mask)
};

SHARDINIT_PORTABLE Floats add(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Floats, hn::Add(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Floats subtract(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Floats, hn::Sub(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Floats multiply(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Floats, hn::Mul(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Floats proven_divide(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Floats, hn::Div(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Floats mul_add(Floats a, Floats b, Floats c) {
  SHARDINIT_RETURN_EACH(Floats, hn::MulAdd(a.v[i], b.v[i], c.v[i]));
}
SHARDINIT_PORTABLE Floats neg_mul_add(Floats a, Floats b, Floats c) {
  SHARDINIT_RETURN_EACH(Floats, hn::NegMulAdd(a.v[i], b.v[i], c.v[i]));
}
SHARDINIT_PORTABLE Floats square_root(Floats a) { SHARDINIT_RETURN_EACH(Floats, hn::Sqrt(a.v[i])); }
SHARDINIT_PORTABLE Floats at_most(Floats a, Floats bound) {
  SHARDINIT_RETURN_EACH(Floats, hn::Min(a.v[i], bound.v[i]));
}
SHARDINIT_PORTABLE Floats at_least(Floats a, Floats bound) {
  SHARDINIT_RETURN_EACH(Floats, hn::Max(a.v[i], bound.v[i]));
}
SHARDINIT_PORTABLE Floats negate(Floats a) { SHARDINIT_RETURN_EACH(Floats, hn::Neg(a.v[i])); }
SHARDINIT_PORTABLE Floats absolute(Floats a) { SHARDINIT_RETURN_EACH(Floats, hn::Abs(a.v[i])); }
SHARDINIT_PORTABLE Mask less(Floats a, Floats b) {
  SHARDINIT_RETURN_EACH(Mask, hn::Lt(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Floats select(Mask which, Floats yes, Floats no) {
  SHARDINIT_RETURN_EACH(Floats, hn::IfThenElse(which.v[i], yes.v[i], no.v[i]));
}

SHARDINIT_PORTABLE bool any(Mask mask) {
  SHARDINIT_UNROLL
  for (int i = 1; i < kPack; ++i) mask.v[0] = hn::Or(mask.v[0], mask.v[i]);
  return !hn::AllFalse(FloatTag(), mask.v[0]);
}

/// In each lane, the least of the pack's vectors.
SHARDINIT_PORTABLE Floats least_in_pack(Floats a) {
  SHARDINIT_UNROLL
  for (int i = 1; i < kPack; ++i) a.v[0] = hn::Min(a.v[0], a.v[i]);
  SHARDINIT_RETURN_EACH(Floats, a.v[0]);
}

SHARDINIT_PORTABLE Words operator&(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, hn::And(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Words operator|(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, hn::Or(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Words operator^(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, hn::Xor(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Words operator+(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, hn::Add(a.v[i], b.v[i]));
}
SHARDINIT_PORTABLE Words operator-(Words a, Words b) {
  SHARDINIT_RETURN_EACH(Words, hn::Sub(a.v[i], b.v[i]));
}

template <int kBits>
SHARDINIT_PORTABLE Words shift_left(Words a) {
  SHARDINIT_RETURN_EACH(Words, hn::ShiftLeft<kBits>(a.v[i]));
}

template <int kBits>
SHARDINIT_PORTABLE Words shift_right(Words a) {
  SHARDINIT_RETURN_EACH(Words, hn::ShiftRight<kBits>(a.v[i]));
}

SHARDINIT_PORTABLE Words load(const std::uint32_t* words) {
  SHARDINIT_RETURN_EACH(Words, hn::LoadU(WordTag(), words + i * kLanes));
}

SHARDINIT_PORTABLE Words as_bits(Floats a) {
  SHARDINIT_RETURN_EACH(Words, hn::BitCast(WordTag(), a.v[i]));
}
SHARDINIT_PORTABLE Floats as_float(Words a) {
  SHARDINIT_RETURN_EACH(Floats, hn::BitCast(FloatTag(), a.v[i]));
}
SHARDINIT_PORTABLE Floats to_float(Words a) {
  SHARDINIT_RETURN_EACH(Floats, hn::ConvertTo(FloatTag(), hn::BitCast(SignedTag(), a.v[i])));
}

/// From AVX2 up, and on NEON, this is the processor's own conversion, to nearest even.
SHARDINIT_PORTABLE auto demote_to_float16(FloatVector a) {
  return hn::DemoteTo(hn::Rebind<hwy::float16_t, FloatTag>(), a);
}

template <DType kDType>
SHARDINIT_PORTABLE Floats round_to(Floats a) {
  if constexpr (kDType == DType::kBfloat16) {
    const Words bits = as_bits(a);
    return as_float((bits + 0x7fffU + (shift_right<16>(bits) & 1U)) & 0xffff0000U);
  } else if constexpr (kDType == DType::kFloat16) {
    SHARDINIT_RETURN_EACH(Floats, hn::PromoteTo(FloatTag(), demote_to_float16(a.v[i])));
  } else {
    static_assert(kDType == DType::kFloat32, "a dtype has no case");
    return a;
  }
}

#undef SHARDINIT_RETURN_EACH
