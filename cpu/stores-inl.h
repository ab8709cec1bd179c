// Rounds a pack of values to the output's dtype and stores it. Part of vector_kernels.cc.

using HalfTag = hn::Repartition<std::uint16_t, FloatTag>;
using HalfVector = hn::Vec<HalfTag>;

/// How a destination's stores treat the caches.
struct Caching {
  SHARDINIT_PORTABLE explicit Caching(const Destination& out)
      : streaming(out.streaming), prefetch_bytes(out.prefetch_bytes) {}

  bool streaming;
  std::uintptr_t prefetch_bytes;
};

template <class Vector>
SHARDINIT_PORTABLE void store_vector(Vector vector, std::byte*& out, Caching caching) {
  if (caching.streaming) {
    hn::Stream(hn::BitCast(WordTag(), vector), WordTag(), reinterpret_cast<std::uint32_t*>(out));
  } else {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not go past the output's end.
    __builtin_prefetch(
        reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(out) + caching.prefetch_bytes), 1);
    const hn::Repartition<std::uint8_t, FloatTag> bytes;
    hn::StoreU(hn::BitCast(bytes, vector), bytes, reinterpret_cast<std::uint8_t*>(out));
  }
  out += sizeof vector;
}

/// Rounds the high halves of floats to nearest even, which Highway 1.0 does not.
SHARDINIT_PORTABLE HalfVector round_halves(HalfVector kept, HalfVector dropped) {
  // Taking one from under an even half turns a tie into less than one.
  const HalfVector even = hn::AndNot(kept, hn::Set(HalfTag(), 1));
  return hn::Add(kept, hn::ShiftRight<15>(hn::SaturatedSub(dropped, even)));
}

/// Working on the halves of two vectors at once takes half the instructions.
SHARDINIT_PORTABLE HalfVector pack_bfloat16(FloatVector first, FloatVector second) {
  const HalfTag halves;
#if HWY_TARGET == HWY_AVX2
  // Moves across 128 bits are dear here, so one at the end serves both halves.
  const hn::Repartition<std::uint8_t, FloatTag> bytes;
  alignas(16) static constexpr std::uint8_t kLowThenHigh[] = {0, 1, 4, 5, 8,  9,  12, 13,
                                                              2, 3, 6, 7, 10, 11, 14, 15};
  const auto order = hn::BitCast(QuadTag(), hn::LoadDup128(bytes, kLowThenHigh));
  const QuadVector a = hn::TableLookupBytes(hn::BitCast(QuadTag(), first), order);
  const QuadVector b = hn::TableLookupBytes(hn::BitCast(QuadTag(), second), order);
  const HalfVector rounded =
      round_halves(hn::BitCast(halves, hn::InterleaveUpper(QuadTag(), a, b)),
                   hn::BitCast(halves, hn::InterleaveLower(QuadTag(), a, b)));
  return HalfVector{_mm256_permute4x64_epi64(rounded.raw, _MM_SHUFFLE(3, 1, 2, 0))};
#else
  const HalfVector a = hn::BitCast(halves, first);
  const HalfVector b = hn::BitCast(halves, second);
  return round_halves(hn::ConcatOdd(halves, b, a), hn::ConcatEven(halves, b, a));
#endif
}

SHARDINIT_PORTABLE HalfVector pack_float16(FloatVector first, FloatVector second) {
  const hn::Half<HalfTag> half;
  return hn::Combine(HalfTag(), hn::BitCast(half, demote_to_float16(second)),
                     hn::BitCast(half, demote_to_float16(first)));
}

/// Advances `out` past what it stores.
template <DType kDType>
SHARDINIT_PORTABLE void store(Floats values, std::byte*& out, Caching caching) {
  constexpr int kVectorsInStore = is_narrow(kDType) ? static_cast<int>(4 / size_of(kDType)) : 1;
  SHARDINIT_UNROLL
  for (int i = 0; i < kPack; i += kVectorsInStore) {
    if constexpr (size_of(kDType) == 1) {
      store_vector(pack_float8<detail::Float8Rounding<kDType>>(values), out, caching);
    } else if constexpr (kDType == DType::kBfloat16) {
      store_vector(pack_bfloat16(values.v[i], values.v[i + 1]), out, caching);
    } else if constexpr (kDType == DType::kFloat16) {
      store_vector(pack_float16(values.v[i], values.v[i + 1]), out, caching);
    } else if constexpr (kDType == DType::kFloat64) {
      const hn::Repartition<double, FloatTag> doubles;
      const hn::Half<FloatTag> half;
      store_vector(hn::PromoteTo(doubles, hn::LowerHalf(half, values.v[i])), out, caching);
      store_vector(hn::PromoteTo(doubles, hn::UpperHalf(half, values.v[i])), out, caching);
    } else {
      static_assert(kDType == DType::kFloat32 || kDType == DType::kUint32, "a dtype has no case");
      store_vector(values.v[i], out, caching);
    }
  }
}
