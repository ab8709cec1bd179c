// From a step of words to their stores, in the order that suits each kernel. Every order gives the
// same values. Part of vector_kernels.cc.

/// Whether a kernel holds its generator's code, so that the words stay in registers. That pays for
/// Philox on AVX-512, which has 32. Elsewhere the words pass through the first-level cache, and a
/// generator is compiled once and not for every kernel.
template <Algorithm kAlgorithm>
inline constexpr bool kFuses = (HWY_TARGET == HWY_AVX3) && (kAlgorithm == Algorithm::kPhilox);

/// The values of a pack of words that lie in memory.
template <class Tag>
SHARDINIT_PORTABLE Floats transform_at(const std::uint32_t* words, const Coefficients& c) {
  if constexpr (Tag::kFormula == Formula::kNormal) {
    // If the compiler knew that these are the same words, it would spill them and not reload them.
    const std::uint32_t* again = words;
    asm("" : "+r"(again));
    return normal(load(words), load(again), c);
  } else {
    return transform<Tag>(load(words), c);
  }
}

/// Here narrowing is a fifth of the work, so the bounds apply after it.
template <DType kDType>
SHARDINIT_PORTABLE void store_float8_uniform(const Floats& unbounded, const Coefficients& c,
                                             PlainOutput<kDType>& out) {
  const ByteVector codes = pack_float8<detail::Float8Rounding<kDType>>(unbounded);
  const std::uint8_t min = detail::to_float8<kDType>(c.min);
  const std::uint8_t max = detail::to_float8<kDType>(c.max);
  out.put_vector(clamp_codes(codes, min, max));
}

template <class Tag>
SHARDINIT_PORTABLE void write_fused(const Coefficients& c, const std::uint32_t* words, auto& out) {
  constexpr DType kDType = Tag::kDType;
  SHARDINIT_UNROLL
  for (std::int64_t i = 0; i < kPacks; ++i) {
    const Words pack = load(words + i * kLanesInPack);
    if constexpr (Tag::kFormula == Formula::kUniform && size_of(kDType) == 1) {
      store_float8_uniform<kDType>(unbounded_uniform(pack, c), c, out);
    } else {
      out.put(transform<Tag>(pack, c), i);
    }
  }
}

/// Narrowing has a loop of its own. At the end of a long chain, its instructions would crowd the
/// processor's scheduler while they wait.
template <class Tag>
SHARDINIT_PORTABLE void write_narrow(const Coefficients& c, const std::uint32_t* words, auto& out) {
  Floats values[kPacks];
  SHARDINIT_NO_UNROLL
  for (std::int64_t i = 0; i < kPacks; ++i)
    values[i] = transform_at<Tag>(words + i * kLanesInPack, c);
  SHARDINIT_NO_UNROLL
  for (std::int64_t i = 0; i < kPacks; ++i) out.put(values[i], i);
}

/// The longest chain of all is cut in two for the same reason.
template <DType kDType>
SHARDINIT_PORTABLE void write_jax_normal(const Coefficients& c, const std::uint32_t* words,
                                         auto& out) {
  Floats u[kPacks];
  Floats minus_w[kPacks];
  SHARDINIT_UNROLL
  for (std::int64_t i = 0; i < kPacks; ++i) {
    u[i] = jax_unit<kDType, false>(load(words + i * kLanesInPack), c.inner);
    minus_w[i] = minus_w_of(u[i]);
  }
  SHARDINIT_UNROLL
  for (std::int64_t i = 0; i < kPacks; ++i) out.put(jax_normal<kDType>(u[i], minus_w[i], c), i);
}

template <class Tag, class Output>
SHARDINIT_PORTABLE void write_step(const Coefficients& c, const std::uint32_t* words, Output& out) {
  if constexpr (kFuses<Tag::kAlgorithm>) {
    write_fused<Tag>(c, words, out);
  } else if constexpr (!Output::kTakesVectors && is_narrow(Tag::kDType) &&
                       Tag::kFormula != Formula::kConstant) {
    write_narrow<Tag>(c, words, out);
  } else if constexpr (Tag::kFormula == Formula::kJaxNormal) {
    write_jax_normal<Tag::kDType>(c, words, out);
  } else {
    SHARDINIT_UNROLL
    for (std::int64_t i = 0; i < kPacks; ++i)
      out.put(transform_at<Tag>(words + i * kLanesInPack, c), i);
  }
  out.flush();
}
