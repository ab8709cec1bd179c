// Loops that transform earlier steps between Philox's rounds. Part of vector_kernels.cc, on AVX-512
// only: they need its 32 registers.
//
// A transform is a long chain of dependent instructions. Placed right after its own words, it fills
// an Intel core's scheduler with instructions that must wait, and the next step's rounds cannot
// start. Here each round comes with one vector's work, whose inputs have been ready for a step.
// That also spreads the divisions and the stores evenly.

inline constexpr int kVectorsInStep = kStep / kLanes;
static_assert(kVectorsInStep == Philox::kTurns);

/// The lane types and the transforms again, with one vector in a pack.
namespace single {
inline constexpr int kPack = 1;
// clang-format off
#include "cpu/lanes-inl.h"
#include "core/transforms-inl.h"
// clang-format on

SHARDINIT_PORTABLE Floats as_pack(FloatVector vector) {
  Floats pack;
  pack.v[0] = vector;
  return pack;
}
}  // namespace single

/// Puts out vector `i` of a step. Unless the output takes it alone, it waits in `pack` until that
/// is full.
template <class Output>
SHARDINIT_PORTABLE void put_in_turn(FloatVector values, int i, Floats& pack, Output& out) {
  if constexpr (Output::kTakesVectors) {
    out.put_vector(values, i);
  } else {
    pack.v[i % kPack] = values;
    if (i % kPack == kPack - 1) out.put(pack, i / kPack);
  }
}

/// Makes each step's words while it writes the values of the step before.
template <class Tag, class Output, class Source, class Start>
void generate_uniform(const KernelSpec& spec, Key key, Start start, Destination destination) {
  const Coefficients c = spec.coefficients;
  Output out(spec, destination);
  Source source(key, start);
  alignas(kCacheLine) std::uint32_t buffers[2][kStep];
  std::uint32_t* words = buffers[0];
  std::uint32_t* next_words = buffers[1];

  call_next(source, words);
  for (std::int64_t made = kStep; made < destination.count; made += kStep) {
    Floats pack;
    source.next(next_words, [&](int i) SHARDINIT_INLINE_LAMBDA {
      const single::Words word = single::load(words + i * kLanes);
      if constexpr (size_of(Tag::kDType) == 1) {
        pack.v[i % kPack] = unbounded_uniform(word, c).v[0];
        if (i % kPack == kPack - 1) store_float8_uniform<Tag::kDType>(pack, c, out);
      } else {
        put_in_turn(single::transform<Tag>(word, c).v[0], i, pack, out);
      }
    });
    out.flush();
    std::swap(words, next_words);
  }
  transform_words<Tag, Output>(spec, words, out.next(kStep));
}

/// The operations of `normal` or `central_normal` for a step, in two halves. Between them, each
/// standard normal is held as factor * (top / bottom). Lanes in a tail of `normal` come out wrong.
template <Formula kFormula>
class Fractions {
 public:
  SHARDINIT_PORTABLE explicit Fractions(const Coefficients& c) : clamps_(c.clamps_body) {}

  /// The first half for vector `i` of the step's words.
  SHARDINIT_PORTABLE void start(const std::uint32_t* words, int i, const Coefficients& c) {
    const single::Words word = single::load(words + i * kLanes);
    const single::Floats x = kHasTails ? normal_variable(word) : apply(c.inner, centred(word));
    const single::Floats t = neg_mul_add(x, x, 1.0F);
    factors_[i] = x.v[0];
    if constexpr (kHasTails) {
      tails_[i] = in_tail(t).v[0];
      tops_[i] = polynomial(t, SHARDINIT_BODY_TOP).v[0];
      bottoms_[i] = monic(t, SHARDINIT_BODY_BOTTOM).v[0];
    } else {
      tops_[i] = polynomial(t, SHARDINIT_CENTRAL_TOP).v[0];
      bottoms_[i] = monic(t, SHARDINIT_CENTRAL_BOTTOM).v[0];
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

  [[nodiscard]] SHARDINIT_PORTABLE const auto& tails() const { return tails_; }

  /// Without this after a step, GCC carries some of the arrays in registers and stores them twice.
  SHARDINIT_PORTABLE void keep_in_memory() { asm("" : "+m"(*this)); }

  // At a run's two ends there are no rounds to go between. These are calls so that they are
  // compiled once for each formula, and not for every kernel.

  HWY_NOINLINE void start_all(const std::uint32_t* words, const Coefficients& c) {
    SHARDINIT_NO_UNROLL
    for (int i = 0; i < kVectorsInStep; ++i) start(words, i, c);
  }

  HWY_NOINLINE void complete_all(Floats (&packs)[kPacks], const Coefficients& c) const {
    SHARDINIT_NO_UNROLL
    for (int i = 0; i < kVectorsInStep; ++i) packs[i / kPack].v[i % kPack] = complete(i, c);
  }

 private:
  static constexpr bool kHasTails = kFormula == Formula::kNormal;

  FloatVector factors_[kVectorsInStep];
  FloatVector tops_[kVectorsInStep];
  FloatVector bottoms_[kVectorsInStep];
  hn::Mask<FloatTag> tails_[kVectorsInStep];
  bool clamps_;
};

/// For a run that is too short to overlap its steps.
template <class Tag, class Output, class Source>
void generate_step_by_step(const KernelSpec& spec, Source& source, Destination destination) {
  alignas(kCacheLine) std::uint32_t words[kStep];
  for (std::int64_t done = 0; done < destination.count; done += kStep) {
    call_next(source, words);
    transform_words<Tag, Output>(
        spec, words, {destination.data + done * size_of(spec.dtype), kStep, destination.streaming});
  }
}

/// Makes each step's words while it starts the step before and completes the one before that.
template <class Tag, class Output, class Source, class Start>
void generate_central_normal(const KernelSpec& spec, Key key, Start start,
                             Destination destination) {
  Source source(key, start);
  static_assert(kLeastOverlappedNormals >= 2 * kStep);
  if (destination.count < kLeastOverlappedNormals)
    return generate_step_by_step<Tag, Output>(spec, source, destination);

  alignas(kCacheLine) std::uint32_t buffers[2][kStep];
  std::uint32_t* words = buffers[0];
  std::uint32_t* next_words = buffers[1];
  const Coefficients c = spec.coefficients;
  Output out(spec, destination);
  Fractions<Formula::kCentralNormal> fractions(c);
  call_next(source, words);
  fractions.start_all(words, spec.coefficients);
  call_next(source, words);

  for (std::int64_t made = 2 * kStep; made < destination.count; made += kStep) {
    Floats pack;
    source.next(next_words, [&](int i) SHARDINIT_INLINE_LAMBDA {
      put_in_turn(fractions.complete(i, c), i, pack, out);
      fractions.start(words, i, c);
    });
    out.flush();
    fractions.keep_in_memory();
    std::swap(words, next_words);
  }

  Floats packs[kPacks];
  fractions.complete_all(packs, spec.coefficients);
  SHARDINIT_NO_UNROLL
  for (std::int64_t i = 0; i < kPacks; ++i) out.put(packs[i], i);
  out.flush();
  transform_words<Tag, Output>(spec, words, out.next(kStep));
}

/// The latest steps of a normal. Each is made as words, which its values then replace, except in a
/// tail. One step in four has a tail, and to stop for each would cost a fifth of the time. So
/// values wait here, and the tails of many steps are worked out together.
class NormalRing {
 public:
  /// `steps` is a power of two, up to kMostStepsInRing.
  SHARDINIT_PORTABLE explicit NormalRing(std::int64_t steps) : steps_(steps) {}

  [[nodiscard]] SHARDINIT_PORTABLE std::uint32_t* at(std::int64_t step) {
    return elements_ + (step & (steps_ - 1)) * kStep;
  }

  /// Notes the tails of the step that `fractions` has started.
  SHARDINIT_PORTABLE void note_tails(std::int64_t step,
                                     const Fractions<Formula::kNormal>& fractions) {
    static_assert(sizeof fractions.tails() == kStep / 8);
    std::memcpy(tails_ + (step & (steps_ - 1)) * kStep / 64, fractions.tails(), kStep / 8);
  }

  static SHARDINIT_PORTABLE void complete(const Fractions<Formula::kNormal>& fractions, int i,
                                          const Coefficients& c, std::uint32_t* step) {
    hn::BlendedStore(fractions.complete(i, c), hn::Not(fractions.tails()[i]), FloatTag(),
                     reinterpret_cast<float*>(step) + i * kLanes);
  }

  HWY_NOINLINE void complete_all(const Fractions<Formula::kNormal>& fractions, std::int64_t step,
                                 const Coefficients& c) {
    note_tails(step, fractions);
    SHARDINIT_NO_UNROLL
    for (int i = 0; i < kVectorsInStep; ++i) complete(fractions, i, c, at(step));
  }

  /// Gives every noted tail its value, a vector of them at a time.
  HWY_NOINLINE void mend_tails(const Coefficients& c) {
    std::uint64_t noted = 0;  // A bit for each number of `tails_` that is not zero.
    for (std::int64_t i = 0; i < steps_ * kStep / 64; i += kQuadLanes) {
      const QuadVector bits = hn::Load(QuadTag(), tails_ + i);
      noted |= std::uint64_t{hn::Ne(bits, hn::Zero(QuadTag())).raw} << i;
    }
    while (noted != 0) {
      int places[kLanes];
      unsigned count = 0;
      single::Words word(0);
      for (; count < kLanes && noted != 0; ++count) {
        const int group = std::countr_zero(noted);
        std::uint64_t& bits = tails_[group];
        places[count] = 64 * group + std::countr_zero(bits);
        const hn::Mask<WordTag> lane{static_cast<__mmask16>(1U << count)};
        word.v[0] = hn::IfThenElse(lane, hn::Set(WordTag(), elements_[places[count]]), word.v[0]);
        bits &= bits - 1;
        noted &= noted - (bits == 0 ? 1 : 0);
      }
      const single::Floats z = tail_quantile(normal_variable(word), mass_beyond(word));
      alignas(kCacheLine) std::uint32_t values[kLanes];
      hn::Store(as_bits(clamp(apply(c.outer, z), c)).v[0], WordTag(), values);
      for (unsigned i = 0; i < count; ++i) elements_[places[i]] = values[i];
    }
  }

 private:
  static_assert(kMostStepsInRing * kStep <= 64 * 64, "mend_tails has one number of bits");

  alignas(kCacheLine) std::uint32_t elements_[kMostStepsInRing * kStep];
  alignas(kCacheLine) std::uint64_t tails_[kMostStepsInRing * kStep / 64] = {};  ///< A bit each.
  std::int64_t steps_;
};

/// As `generate_central_normal`, but values go by way of a ring, and out from its far end.
template <class Tag, class Output, class Source, class Start>
void generate_normal(const KernelSpec& spec, Key key, Start start, Destination destination) {
  Source source(key, start);
  if (destination.count < kLeastOverlappedNormals)
    return generate_step_by_step<Tag, Output>(spec, source, destination);

  // What is in the ring at the end goes out in one burst, so a short run has a short ring.
  const std::int64_t steps = destination.count / kStep;
  const auto quarter = static_cast<std::int64_t>(std::bit_floor(std::uint64_t(steps) / 4));
  const std::int64_t ring_steps = std::clamp(quarter, kLeastStepsInRing, kMostStepsInRing);
  const std::int64_t delay = ring_steps - 3;  // The others are being made, started and completed.
  NormalRing ring(ring_steps);

  const Coefficients c = spec.coefficients;
  Output out(spec, destination);
  Fractions<Formula::kNormal> fractions(c);
  call_next(source, ring.at(0));
  fractions.start_all(ring.at(0), spec.coefficients);
  call_next(source, ring.at(1));

  for (std::int64_t step = 0, until_mending = delay; step < steps - 2; ++step) {
    const auto* const oldest = reinterpret_cast<const float*>(ring.at(step - delay));
    std::uint32_t* const to_complete = ring.at(step);
    const std::uint32_t* const to_start = ring.at(step + 1);
    const bool puts = step >= delay;
    ring.note_tails(step, fractions);
    Floats pack(0);
    source.next(ring.at(step + 2), [&](int i) SHARDINIT_INLINE_LAMBDA {
      if (puts) [[likely]]
        put_in_turn(hn::Load(FloatTag(), oldest + i * kLanes), i, pack, out);
      NormalRing::complete(fractions, i, c, to_complete);
      fractions.start(to_start, i, c);
    });
    if (puts) out.flush();
    fractions.keep_in_memory();
    if (--until_mending == 0) {
      ring.mend_tails(spec.coefficients);
      until_mending = delay;
    }
  }

  ring.complete_all(fractions, steps - 2, spec.coefficients);
  fractions.start_all(ring.at(steps - 1), spec.coefficients);
  ring.complete_all(fractions, steps - 1, spec.coefficients);
  ring.mend_tails(spec.coefficients);
  for (std::int64_t step = std::max<std::int64_t>(0, steps - 2 - delay); step < steps; ++step) {
    SHARDINIT_NO_UNROLL
    for (std::int64_t i = 0; i < kPacks; ++i)
      out.put(as_float(load(ring.at(step) + i * kLanesInPack)), i);
    out.flush();
  }
}
