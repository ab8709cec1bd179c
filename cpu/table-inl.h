// The kernels that look each word's element up in a table. Part of vector_kernels.cc.

#if HWY_TARGET == HWY_AVX3
/// The entries of 32 codes among the `kEntries` from `table` on. A permutation chooses among 64,
/// and leaves the codes in its other lanes for a second one. Each higher bit of a code chooses
/// between two such results.
template <unsigned kEntries>
SHARDINIT_PORTABLE __m512i entries_of(__m512i codes, const std::byte* table) {
  const __m512i bit = _mm512_set1_epi16(kEntries / 2);
  const __mmask32 is_high = _mm512_test_epi16_mask(codes, bit);
  if constexpr (kEntries == 128) {
    const auto at = [=](int vector) SHARDINIT_INLINE_LAMBDA {
      return _mm512_loadu_si512(table + vector * kCacheLine);
    };
    const __m512i high = _mm512_mask2_permutex2var_epi16(at(2), codes, is_high, at(3));
    return _mm512_mask2_permutex2var_epi16(at(0), high, _mm512_testn_epi16_mask(codes, bit), at(1));
  } else {
    return _mm512_mask_blend_epi16(is_high, entries_of<kEntries / 2>(codes, table),
                                   entries_of<kEntries / 2>(codes, table + kEntries));
  }
}
#endif

/// Writes the elements of `kCount` words, which are whole packs, and advances `out`.
template <class Codes, std::int64_t kSize, std::int64_t kCount>
SHARDINIT_PORTABLE void look_up(const std::byte* table, const std::uint32_t* words, std::byte*& out,
                                Caching caching) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kSize == 2) {
    SHARDINIT_UNROLL
    for (std::int64_t done = 0; done < kCount; done += 2 * kLanes) {
      const auto halves = [&](std::int64_t first) SHARDINIT_INLINE_LAMBDA {
        return hn::BitCast(HalfTag(), hn::LoadU(WordTag(), words + first));
      };
      const HalfVector low_halves = hn::ConcatEven(HalfTag(), halves(done + kLanes), halves(done));
      const HalfVector codes = hn::ShiftRight<Codes::kShift>(low_halves);
      store_vector(HalfVector{entries_of<Codes::kCount>(codes.raw, table)}, out, caching);
    }
    return;
  }
#endif
  // Single stores go through the caches, so these elements do not stream.
  std::ignore = caching;
  look_up_each<Codes, kSize>(table, words, kCount, out);
  out += kCount * kSize;
}

template <class Codes, std::int64_t kSize, class Source, class Start>
void generate_by_table(const KernelSpec& /*spec*/, Key key, Start start, Destination destination) {
  Source source(key, start);
  for (std::int64_t done = 0; done < destination.count; done += kStep) {
    alignas(kCacheLine) std::uint32_t words[kStep];
    if constexpr (HWY_TARGET == HWY_AVX3 && kSize == 2) {
      source.next(words);
    } else {
      call_next(source, words);
    }
    look_up<Codes, kSize, kStep>(destination.table, words, destination.data, Caching(destination));
  }
}

template <class Codes, std::int64_t kSize>
void transform_by_table(const KernelSpec& /*spec*/, const std::uint32_t* words,
                        Destination destination) {
  for (std::int64_t done = 0; done < destination.count; done += kLanesInPack) {
    look_up<Codes, kSize, kLanesInPack>(destination.table, words + done, destination.data,
                                        Caching(destination));
  }
}
