// Philox's transforms, in stages for overlap-inl.h. Part of vector_kernels.cc, on AVX-512 only.

static_assert(kVectorsInStep == Philox::kTurns, "each turn has one vector's work");

/// `uniform` for a step's vectors, in one stage.
template <class Tag>
class UniformStages {
 public:
  static constexpr int kStages = 1;

  SHARDINIT_UNINITIALIZED(UniformStages)

  SHARDINIT_PORTABLE void run(int /*stage*/, int i, const std::uint32_t* words,
                              const Coefficients& c, auto& out) {
    const single::Words word = single::load(words + i * kLanes);
    if constexpr (size_of(Tag::kDType) == 1) {
      pack_.v[i % kPack] = unbounded_uniform(word, c).v[0];
      if (i % kPack == kPack - 1) store_float8_uniform<Tag::kDType>(pack_, c, out);
    } else {
      put_in_turn(single::transform<Tag>(word, c).v[0], i, pack_, out);
    }
  }

 private:
  Floats pack_;
};

/// A bit for each vector of a step's words that may have a lane in a tail of `normal`. It looks
/// only at each word's high half, which as a signed number is near zero in both tails.
SHARDINIT_PORTABLE unsigned vectors_near_tails(const std::uint32_t* words) {
  constexpr std::uint8_t kReach = 0x41;
  constexpr double kGreatestOtherVariable = 1 - kReach * 0x1p-15;
  static_assert(1 - kGreatestOtherVariable * kGreatestOtherVariable > 1.01 * 0x1p-8);
  // Saturated to bytes, two vectors fit in one. Each 16 bytes have 8 of the first, then 8 of the
  // second, and the odd ones are high halves.
  constexpr std::uint64_t kOfFirst = 0x00aa00aa00aa00aa;
  const hn::Repartition<std::uint8_t, WordTag> bytes;
  unsigned vectors = 0;
  SHARDINIT_UNROLL
  for (int i = 0; i < kVectorsInStep; i += 2) {
    const ByteVector halves{_mm512_packs_epi16(hn::Load(WordTag(), words + i * kLanes).raw,
                                               hn::Load(WordTag(), words + (i + 1) * kLanes).raw)};
    const std::uint64_t near =
        hn::Lt(hn::Add(halves, hn::Set(bytes, kReach)), hn::Set(bytes, 2 * kReach)).raw;
    vectors |= unsigned{(near & kOfFirst) != 0} << i;
    vectors |= unsigned{(near & kOfFirst << 8) != 0} << (i + 1);
  }
  asm volatile("" : "+r"(vectors));  // Or GCC would put this work off until its use.
  return vectors;
}

/// The operations of `normal` or `central_normal` for a step, in two halves. Between them, each
/// standard normal is held as factor * (top / bottom).
template <Formula kFormula>
class Fractions {
 public:
  SHARDINIT_PORTABLE explicit Fractions(const Coefficients& c) : clamps_(can_clamp(c)) {}

  /// The vectors that `mend_tails` must visit. One step in four has some, so the processor often
  /// guesses that branch wrongly. If they were found long before it, that costs little: earlier
  /// instructions are still waiting, and keep the pipelines busy.
  static SHARDINIT_PORTABLE unsigned find_tails(const std::uint32_t* words) {
    return kHasTails ? vectors_near_tails(words) : 0;
  }

  /// The first half for vector `i` of the step's words. Lanes in a tail come out wrong.
  SHARDINIT_PORTABLE void start(const std::uint32_t* words, int i, const Coefficients& c) {
    const single::Words word = single::load(words + i * kLanes);
    const single::Floats x = kHasTails ? normal_variable(word) : apply(c.inner, centred(word));
    const single::Floats t = neg_mul_add(x, x, 1.0F);
    factors_[i] = x.v[0];
    if constexpr (kHasTails) {
      tops_[i] = polynomial(t, SHARDINIT_BODY_TOP).v[0];
      bottoms_[i] = monic(t, SHARDINIT_BODY_BOTTOM).v[0];
    } else {
      tops_[i] = polynomial(t, SHARDINIT_CENTRAL_TOP).v[0];
      bottoms_[i] = monic(t, SHARDINIT_CENTRAL_BOTTOM).v[0];
    }
  }

  /// Once every vector has been started, makes each fraction in a tail its quantile * (1 / 1).
  /// Between steps, no round's state is in the registers that this needs.
  SHARDINIT_PORTABLE void mend_tails(const std::uint32_t* words, unsigned vectors) {
    // Without this, GCC carries some of the arrays in registers and stores them twice.
    asm("" : "+m"(*this));
    while (vectors != 0) [[unlikely]] {
        mend_vector(words, std::countr_zero(vectors));
        vectors &= vectors - 1;
      }
  }

  /// The second half, which gives the values of vector `i`.
  [[nodiscard]] SHARDINIT_PORTABLE FloatVector complete(int i, const Coefficients& c) const {
    const FloatVector z = hn::Mul(factors_[i], hn::Div(tops_[i], bottoms_[i]));
    const single::Floats value = apply(c.outer, single::as_pack(z));
    if constexpr (!kHasTails) return clamp(value, c).v[0];
    if (clamps_) [[unlikely]]
      return clamp(value, c).v[0];
    return value.v[0];
  }

  // At a run's two ends there are no rounds to go between. These are calls so that they are
  // compiled once for each formula, and not for every kernel.

  HWY_NOINLINE void start_all(const std::uint32_t* words, const Coefficients& c) {
    SHARDINIT_NO_UNROLL
    for (int i = 0; i < kVectorsInStep; ++i) start(words, i, c);
    mend_tails(words, find_tails(words));
  }

  HWY_NOINLINE void complete_all(Floats (&packs)[kPacks], const Coefficients& c) const {
    SHARDINIT_NO_UNROLL
    for (int i = 0; i < kVectorsInStep; ++i) packs[i / kPack].v[i % kPack] = complete(i, c);
  }

 private:
  static constexpr bool kHasTails = kFormula == Formula::kNormal;

  /// Whether any value of `normal` can reach a bound.
  static SHARDINIT_PORTABLE bool can_clamp(const Coefficients& c) {
    constexpr float kBeyondAnyQuantile = 7;  // The least mass, 2^-33, gives 6.34.
    return !(c.min < detail::scalar::apply(c.outer, -kBeyondAnyQuantile) &&
             c.max > detail::scalar::apply(c.outer, kBeyondAnyQuantile));
  }

  SHARDINIT_PORTABLE void mend_vector(const std::uint32_t* words, int i) {
    const single::Words word = single::load(words + i * kLanes);
    const single::Floats x = normal_variable(word);
    const single::Floats z = tail_quantile(x, mass_beyond(word));
    const hn::Mask<FloatTag> tail = in_tail(neg_mul_add(x, x, 1.0F)).v[0];
    const FloatVector one = hn::Set(FloatTag(), 1);
    factors_[i] = hn::IfThenElse(tail, z.v[0], factors_[i]);
    tops_[i] = hn::IfThenElse(tail, one, tops_[i]);
    bottoms_[i] = hn::IfThenElse(tail, one, bottoms_[i]);
  }

  FloatVector factors_[kVectorsInStep];
  FloatVector tops_[kVectorsInStep];
  FloatVector bottoms_[kVectorsInStep];
  bool clamps_;
};

/// Makes each step's words while it starts the step before and completes the one before that.
template <class Tag, class Output, class Source, class Start>
HWY_NOINLINE std::size_t generate_normal(const KernelSpec& spec, Key key, Start start,
                                         Destination destination, Frame frame) {
  // Together, so that one place suits all the arrays.
  struct Arrays {
    SHARDINIT_PORTABLE explicit Arrays(const Coefficients& c) : fractions(c) {}

    alignas(kCacheLine) std::uint32_t buffers[2][kStep];
    Fractions<Tag::kFormula> fractions;
  } arrays(spec.coefficients);
  if (const std::size_t descent = wanted_descent(frame, &arrays, destination.data)) return descent;

  Source source(key, start);
  std::uint32_t* words = arrays.buffers[0];
  std::uint32_t* next_words = arrays.buffers[1];

  static_assert(kLeastOverlappedNormals >= 2 * kStep);
  if (destination.count < kLeastOverlappedNormals) {
    for (std::int64_t done = 0; done < destination.count; done += kStep) {
      call_next(source, words);
      transform_words<Tag, Output>(
          spec, words,
          {destination.data + done * size_of(spec.dtype), kStep, destination.streaming});
    }
    return 0;
  }

  const Coefficients c = spec.coefficients;
  Output out(spec, destination);
  auto& fractions = arrays.fractions;
  call_next(source, words);
  fractions.start_all(words, spec.coefficients);
  call_next(source, words);

  for (std::int64_t made = 2 * kStep; made < destination.count; made += kStep) {
    Floats pack;
    unsigned to_mend = 0;
    source.next(next_words, [&](int i) SHARDINIT_INLINE_LAMBDA {
      // In the first turn, the last of these words would only just have been stored.
      if (i == 1) to_mend = fractions.find_tails(words);
      put_in_turn(fractions.complete(i, c), i, pack, out);
      fractions.start(words, i, c);
    });
    out.flush();
    fractions.mend_tails(words, to_mend);
    std::swap(words, next_words);
  }

  Floats packs[kPacks];
  fractions.complete_all(packs, spec.coefficients);
  SHARDINIT_NO_UNROLL
  for (std::int64_t i = 0; i < kPacks; ++i) out.put(packs[i], i);
  out.flush();
  transform_words<Tag, Output>(spec, words, out.next(kStep));
  return 0;
}
