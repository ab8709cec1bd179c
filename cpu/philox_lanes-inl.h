// How Philox's blocks lie in vectors. Four vectors hold a chain's state, a word of each block in
// each. Part of vector_kernels.cc.

using QuadTag = hn::Repartition<std::uint64_t, WordTag>;
using QuadVector = hn::Vec<QuadTag>;

inline constexpr std::int64_t kQuadLanes = kLanes / 2;

struct Blocks {
  WordVector x0, x1, x2, x3;

  SHARDINIT_UNINITIALIZED(Blocks)
  SHARDINIT_PORTABLE Blocks(WordVector a, WordVector b, WordVector c, WordVector d)
      : x0(a), x1(b), x2(c), x3(d) {}
};

/// The high and low halves of 64-bit numbers.
struct Halves {
  WordVector high;
  WordVector low;
};

/// Which of a vector's counters each 64-bit lane takes. Shuffles work within 128 bits, and with
/// this order the quads are stored in sequence.
SHARDINIT_PORTABLE QuadVector lane_order() {
  const QuadVector halved = hn::ShiftRight<1>(hn::Iota(QuadTag(), 0));
  return hn::OddEven(hn::Add(halved, hn::Set(QuadTag(), kQuadLanes / 2)), halved);
}

/// The product of each 64-bit lane's low half.
SHARDINIT_PORTABLE QuadVector low_product(QuadVector v, WordVector multiplier) {
  return hn::MulEven(hn::BitCast(WordTag(), v), multiplier);
}

#if HWY_TARGET == HWY_AVX3

// A block in each 64-bit lane, whose high half holds whatever the last operation left. With a
// three-way xor this takes as few operations as the other layout, and a third fewer shuffles.

/// The vectors of counters that make a chain.
inline constexpr int kCounterVectors = 1;

SHARDINIT_PORTABLE Halves halves_of(const QuadVector (&numbers)[1]) {
  const WordVector low = hn::BitCast(WordTag(), numbers[0]);
  return {hn::Reverse2(WordTag(), low), low};
}

SHARDINIT_PORTABLE WordVector high_words_of(const QuadVector (&counters)[1]) {
  return halves_of(counters).high;
}

SHARDINIT_PORTABLE Halves multiply_wide(WordVector v, WordVector multiplier) {
  return halves_of({hn::MulEven(v, multiplier)});
}

/// What a product's low half becomes while it waits for the next round, which has this key.
SHARDINIT_PORTABLE WordVector set_aside(WordVector low, WordVector /*key*/) { return low; }

/// A product's high half, xored with the word that was set aside and with the round's key.
SHARDINIT_PORTABLE WordVector mix(WordVector high, WordVector aside, WordVector key) {
  return hn::Xor3(high, aside, key);
}

/// The last round's two words from one product: its low half, and above that the mixed high half.
/// The swap costs nothing: the round before made the same one, and the compiler uses it again.
SHARDINIT_PORTABLE WordVector last_pair(WordVector product, WordVector aside, WordVector key) {
  constexpr __mmask16 kHighHalves = 0xaaaa;
  constexpr int kXorOfThree = 0x96;
  const WordVector swapped = hn::Reverse2(WordTag(), aside);
  return WordVector{
      _mm512_mask_ternarylogic_epi32(product.raw, kHighHalves, swapped.raw, key.raw, kXorOfThree)};
}

/// Brings each block's four words together, from its pairs (x1, x0) and (x3, x2).
SHARDINIT_PORTABLE void store_words(WordVector fronts, WordVector backs, std::uint32_t* words) {
  const __m512 first = hn::BitCast(FloatTag(), fronts).raw;
  const __m512 second = hn::BitCast(FloatTag(), backs).raw;
  const FloatVector lower{_mm512_shuffle_ps(first, second, _MM_SHUFFLE(0, 1, 0, 1))};
  const FloatVector upper{_mm512_shuffle_ps(first, second, _MM_SHUFFLE(2, 3, 2, 3))};
  hn::Store(hn::BitCast(WordTag(), lower), WordTag(), words);
  hn::Store(hn::BitCast(WordTag(), upper), WordTag(), words + kLanes);
}

#else

// A block in each 32-bit lane, which halves the xors and the registers. The widening multiply takes
// even and odd lanes apart, and the shuffle that joins its products again swaps lanes 1 and 2 of
// every four. Nothing undoes that: x2 and x3 stand in natural order, x0 and x1 in swapped order,
// and each round's products cross from one pair to the other.

inline constexpr int kCounterVectors = 2;

/// In every 128 bits, the halves of the first vector's two numbers and then of the second's.
SHARDINIT_PORTABLE Halves halves_of(const QuadVector (&numbers)[2]) {
#if HWY_TARGET == HWY_AVX2
  // Highway 1.0 has this shuffle only for whole vectors, where it needs a second instruction.
  const auto first = hn::BitCast(FloatTag(), numbers[0]).raw;
  const auto second = hn::BitCast(FloatTag(), numbers[1]).raw;
  const FloatVector high{_mm256_shuffle_ps(first, second, _MM_SHUFFLE(3, 1, 3, 1))};
  const FloatVector low{_mm256_shuffle_ps(first, second, _MM_SHUFFLE(2, 0, 2, 0))};
  return {hn::BitCast(WordTag(), high), hn::BitCast(WordTag(), low)};
#else
  static_assert(kLanes == 4);
  const WordVector first = hn::BitCast(WordTag(), numbers[0]);
  const WordVector second = hn::BitCast(WordTag(), numbers[1]);
  return {hn::ConcatOdd(WordTag(), second, first), hn::ConcatEven(WordTag(), second, first)};
#endif
}

/// In the order of x0.
SHARDINIT_PORTABLE WordVector high_words_of(const QuadVector (&counters)[2]) {
  return hn::OddEven(hn::BitCast(WordTag(), counters[1]),
                     hn::BitCast(WordTag(), hn::ShiftRight<32>(counters[0])));
}

/// The low halves come from a shuffle. A 32-bit multiply would do as well on AMD's cores, but takes
/// two operations on Intel's.
SHARDINIT_PORTABLE Halves multiply_wide(WordVector v, WordVector multiplier) {
  const QuadVector pairs = hn::BitCast(QuadTag(), v);
  const QuadVector even = low_product(pairs, multiplier);
  const QuadVector odd = low_product(hn::ShiftRight<32>(pairs), multiplier);
  return halves_of({even, odd});
}

/// The key goes in early. If the word is spilled while it waits, `mix` can then read it in place.
SHARDINIT_PORTABLE WordVector set_aside(WordVector low, WordVector key) {
  return hn::Xor(low, key);
}

SHARDINIT_PORTABLE WordVector mix(WordVector high, WordVector aside, WordVector /*key*/) {
  return hn::Xor(high, aside);
}

SHARDINIT_PORTABLE void store_pairs(QuadVector pairs, std::uint32_t* words) {
  hn::Store(hn::BitCast(WordTag(), pairs), WordTag(), words);
}

/// Brings each block's four words together.
SHARDINIT_PORTABLE void store_words(const Blocks& b, std::uint32_t* words) {
  const WordTag tag;
  const QuadTag pairs;
  const QuadVector fronts_0_2 = hn::BitCast(pairs, hn::InterleaveLower(tag, b.x0, b.x1));
  const QuadVector fronts_1_3 = hn::BitCast(pairs, hn::InterleaveUpper(tag, b.x0, b.x1));
  const QuadVector backs_0_1 = hn::BitCast(pairs, hn::InterleaveLower(tag, b.x2, b.x3));
  const QuadVector backs_2_3 = hn::BitCast(pairs, hn::InterleaveUpper(tag, b.x2, b.x3));
  store_pairs(hn::InterleaveLower(pairs, fronts_0_2, backs_0_1), words);
  store_pairs(hn::OddEven(backs_0_1, fronts_1_3), words + kLanes);
  store_pairs(hn::CombineShiftRightBytes<8>(pairs, backs_2_3, fronts_0_2), words + 2 * kLanes);
  store_pairs(hn::InterleaveUpper(pairs, fronts_1_3, backs_2_3), words + 3 * kLanes);
}

#endif
