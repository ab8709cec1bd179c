// Threefry's transforms, in stages for overlap-inl.h. Part of vector_kernels.cc, on AVX-512 only.
// Here overlapping also keeps more pipelines busy: the rounds are integer operations, which some
// pipelines do that have no multiplier.

static_assert(kThreefryChainsOnAvx512 == kVectorsInStep, "each turn must come once in a step");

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
      minus_w_[i] = log1p_near_zero(x_[i], log1p_ratio(x_[i]));
    } else if (stage == 1) {
      minus_w_[i] = choose_log1p(x_[i], minus_w_[i], log1p_far_from_zero(x_[i]));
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
