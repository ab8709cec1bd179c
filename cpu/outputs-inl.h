// Where a kernel puts the values of a step. Part of vector_kernels.cc.

inline constexpr std::int64_t kPacks = kStep / kLanesInPack;

// Each output takes a step's packs with `put`, and then a `flush`. If `kTakesVectors`, it does not
// narrow them as they come, and takes their vectors one by one too.

/// Stores each pack as it comes.
template <DType kDType>
class PlainOutput {
 public:
  static constexpr bool kTakesVectors = kDType == DType::kFloat32;

  SHARDINIT_PORTABLE PlainOutput(const KernelSpec& /*spec*/, Destination out)
      : data_(out.data), caching_(out) {}

  SHARDINIT_PORTABLE void put(const Floats& pack, std::int64_t /*place_in_step*/) {
    store<kDType>(pack, data_, caching_);
  }

  /// Takes one vector of elements that need no more rounding.
  template <class Vector>
  SHARDINIT_PORTABLE void put_vector(Vector elements, std::int64_t /*place_in_step*/ = 0) {
    store_vector(elements, data_, caching_);
  }

  SHARDINIT_PORTABLE void flush(std::int64_t /*packs*/ = kPacks) {}

  /// The next `count` elements.
  [[nodiscard]] SHARDINIT_PORTABLE Destination next(std::int64_t count) const {
    return {data_, count, caching_.streaming, nullptr, caching_.prefetch_bytes};
  }

 private:
  std::byte* data_;
  Caching caching_;
};

/// Returns the end of what it stored.
template <DType kWorking, DType kStored>
std::byte* store_finished(const Finish& finish, const Floats* packs, std::int64_t count,
                          std::byte* data, Caching caching) {
  SHARDINIT_NO_UNROLL
  for (std::int64_t i = 0; i < count; ++i)
    store<kStored>(finished<kWorking, kStored, true>(packs[i], finish), data, caching);
  return data;
}

/// Holds a step's values until `flush`, which finishes and stores them in one call. So a formula's
/// loops are compiled once for all finishes and dtypes. A longer wait would bring the streaming
/// stores in bursts that stall.
class FinishingOutput {
 public:
  static constexpr bool kTakesVectors = true;

  SHARDINIT_PORTABLE FinishingOutput(const KernelSpec& spec, Destination out)
      : finish_(*spec.finish),
        store_(detail::visit_dtypes(
            finish_.working, spec.dtype,
            [](auto working, auto stored) {
              return &store_finished<decltype(working)::value, decltype(stored)::value>;
            })),
        data_(out.data),
        caching_(out) {}

  SHARDINIT_PORTABLE void put(const Floats& pack, std::int64_t place_in_step) {
    SHARDINIT_UNROLL
    for (int i = 0; i < kPack; ++i) packs_[place_in_step].v[i] = pack.v[i];
  }

  SHARDINIT_PORTABLE void put_vector(FloatVector values, std::int64_t place_in_step) {
    packs_[place_in_step / kPack].v[place_in_step % kPack] = values;
  }

  SHARDINIT_PORTABLE void flush(std::int64_t packs = kPacks) {
    data_ = store_(finish_, packs_, packs, data_, caching_);
  }

  [[nodiscard]] SHARDINIT_PORTABLE Destination next(std::int64_t count) const {
    return {data_, count, caching_.streaming, nullptr, caching_.prefetch_bytes};
  }

 private:
  Floats packs_[kPacks];
  const Finish& finish_;
  decltype(&store_finished<DType::kFloat32, DType::kFloat32>) store_;
  std::byte* data_;
  Caching caching_;
};
