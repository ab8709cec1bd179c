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
#elif HWY_TARGET == HWY_AVX2
/// The codes of 32 words as bytes. Each half of the vector has four from each vector of words.
template <class Codes>
SHARDINIT_PORTABLE __m256i code_bytes(const std::uint32_t* words) {
  const WordVector mask = hn::Set(WordTag(), Codes::word_with(Codes::kCount - 1));
  const auto pair = [&](const std::uint32_t* first) SHARDINIT_INLINE_LAMBDA {
    const __m256i halves =
        _mm256_packus_epi32(hn::And(hn::LoadU(WordTag(), first), mask).raw,
                            hn::And(hn::LoadU(WordTag(), first + kLanes), mask).raw);
    return _mm256_srli_epi16(halves, Codes::kShift);
  };
  return _mm256_packus_epi16(pair(words), pair(words + 2 * kLanes));
}

/// `look_up` among 128 entries of two bytes. A shuffle chooses among 16 bytes, and gives zero where
/// an index has its top bit set. So each row of 16 entries is tried in turn, a byte at a time.
template <class Codes, std::int64_t kCount>
SHARDINIT_PORTABLE void look_up_by_shuffles(const std::byte* table, const std::uint32_t* words,
                                            std::byte*& out, Caching caching) {
  constexpr std::int64_t kVectors = kCount / 32;
  __m256i codes[kVectors];
  __m256i low[kVectors] = {};
  __m256i high[kVectors] = {};
  SHARDINIT_UNROLL
  for (std::int64_t i = 0; i < kVectors; ++i) codes[i] = code_bytes<Codes>(words + 32 * i);

  const __m256i low_bytes_first = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  for (std::int64_t first = 0; first < Codes::kCount; first += 16) {
    const __m256i row = _mm256_shuffle_epi8(
        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(table + 2 * first)), low_bytes_first);
    const __m256i row_low = _mm256_permute4x64_epi64(row, _MM_SHUFFLE(2, 0, 2, 0));
    const __m256i row_high = _mm256_permute4x64_epi64(row, _MM_SHUFFLE(3, 1, 3, 1));
    SHARDINIT_UNROLL
    for (std::int64_t i = 0; i < kVectors; ++i) {
      const __m256i index = _mm256_adds_epu8(codes[i], _mm256_set1_epi8(128 - 16));
      low[i] |= _mm256_shuffle_epi8(row_low, index);
      high[i] |= _mm256_shuffle_epi8(row_high, index);
      codes[i] = _mm256_sub_epi8(codes[i], _mm256_set1_epi8(16));
    }
  }

  const auto put = [&](__m256i entries) SHARDINIT_INLINE_LAMBDA {
    store_vector(HalfVector{_mm256_permute4x64_epi64(entries, _MM_SHUFFLE(3, 1, 2, 0))}, out,
                 caching);
  };
  SHARDINIT_UNROLL
  for (std::int64_t i = 0; i < kVectors; ++i) {
    put(_mm256_unpacklo_epi8(low[i], high[i]));
    put(_mm256_unpackhi_epi8(low[i], high[i]));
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
#elif HWY_TARGET == HWY_AVX2
  if constexpr (kSize == 2 && Codes::kCount == 128)
    return look_up_by_shuffles<Codes, kCount>(table, words, out, caching);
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
