// The same as philox_overlap-inl.h, for Threefry's rounds. Part of vector_kernels.cc, on AVX-512
// only. Here it also keeps more pipelines busy: the rounds are integer operations, which some
// pipelines do that have no multiplier.

/// In float32, `jax_uniform` for a step's vectors, in one stage.
class JaxUniformStages {
 public:
  static constexpr int kStages = 1;

  SHARDINIT_UNINITIALIZED(JaxUniformStages)

  SHARDINIT_PORTABLE void run(int /*stage*/, int i, const std::uint32_t* words,
                              const Coefficients& c, auto& out) {
    const single::Words word = single::load(words + i * kLanes);
    put_in_turn(single::jax_uniform<DType::kFloat32>(word, c).v[0], i, pack_, out);
  }

 private:
  Floats pack_;
};

/// In float32, `jax_normal` in three stages, since its one chain would fill the processor's
/// scheduler.
class JaxNormalStages {
 public:
  static constexpr int kStages = 3;

  SHARDINIT_UNINITIALIZED(JaxNormalStages)

  SHARDINIT_PORTABLE void run(int stage, int i, const std::uint32_t* words, const Coefficients& c,
                              auto& out) {
    if (stage == 0) {
      u_[i] = single::jax_unit<DType::kFloat32, false>(single::load(words + i * kLanes), c.inner);
      x_[i] = minus_square(u_[i]);
      minus_w_[i] = log1p_near_zero(x_[i]);
    } else if (stage == 1) {
      minus_w_[i] = xla_log1p(x_[i], minus_w_[i]);
    } else {
      put_in_turn(single::jax_normal<DType::kFloat32>(u_[i], minus_w_[i], c).v[0], i, pack_, out);
    }
  }

 private:
  single::Floats u_[kVectorsInStep];
  single::Floats x_[kVectorsInStep];
  single::Floats minus_w_[kVectorsInStep];
  Floats pack_;
};

/// Makes each step's words while it takes the step before through the stages, a vector at a time.
template <class Stages, class Tag, class Output, class Source, class Start>
void generate_in_stages(const KernelSpec& spec, Key key, Start start, Destination destination) {
  const Coefficients c = spec.coefficients;
  Output out(spec, destination);
  Source source(key, start);
  alignas(kCacheLine) std::uint32_t buffers[2][kStep];
  std::uint32_t* words = buffers[0];
  std::uint32_t* next_words = buffers[1];

  call_next(source, words);
  for (std::int64_t made = kStep; made < destination.count; made += kStep) {
    Stages stages;
    source.next(next_words, [&](int turn) SHARDINIT_INLINE_LAMBDA {
      constexpr int kJobs = Stages::kStages * kVectorsInStep;
      SHARDINIT_UNROLL
      for (int job = turn * kJobs / Threefry<>::kTurns;
           job < (turn + 1) * kJobs / Threefry<>::kTurns; ++job)
        stages.run(job / kVectorsInStep, job % kVectorsInStep, words, c, out);
    });
    out.flush();
    std::swap(words, next_words);
  }
  transform_words<Tag, Output>(spec, words, out.next(kStep));
}
