// Philox4x32-10 on vectors. Part of vector_kernels.cc.

struct NoOtherWork {
  SHARDINIT_PORTABLE void operator()(int /*turn*/) const {}
};

class Philox {
 public:
  /// Before each of the last so many rounds, `next` and `listed` give the caller's `other_work` a
  /// turn, numbered from 0. It must not touch the words that they are making.
  static constexpr int kTurns = 8;

  SHARDINIT_PORTABLE Philox(Key key, std::uint64_t first_quad)
      : multiplier0_(hn::Set(WordTag(), kMultiplier0)),
        multiplier1_(hn::Set(WordTag(), kMultiplier1)),
        rise_(hn::Set(QuadTag(), std::uint64_t{kMultiplier0} * kQuadLanes)) {
    for (std::uint32_t round = 0; round < kRounds; ++round) {
      keys_[round][0] = hn::Set(WordTag(), key.words[0] + round * kKeyStep0);
      keys_[round][1] = hn::Set(WordTag(), key.words[1] + round * kKeyStep1);
    }
    const detail::Counter counter = detail::split(first_quad);
    const detail::Counter shared =
        detail::split(std::uint64_t{counter.high ^ key.words[0]} * kMultiplier0);
    shared_high_ = hn::Xor(hn::Set(WordTag(), shared.high), keys_[1][1]);
    shared_low_ = hn::Set(WordTag(), shared.low);
    seek(first_quad);
  }

  /// Has `next` go on from another quad, with the same high word.
  SHARDINIT_PORTABLE void seek(std::uint64_t quad) {
    next_product_ = low_product(hn::Add(hn::Set(QuadTag(), quad), lane_order()), multiplier0_);
  }

  /// Writes the next step of consecutive quads, which must share their counter's high word. The
  /// first round's products then rise evenly, and one of the second round's is a constant.
  template <class Work = NoOtherWork>
  SHARDINIT_PORTABLE void next(std::uint32_t* HWY_RESTRICT words, Work other_work = {}) {
    QuadVector next_product = next_product_;
    Blocks chains[kChains];
    SHARDINIT_UNROLL
    for (Blocks& chain : chains) {
      QuadVector products[kCounterVectors];
      SHARDINIT_UNROLL
      for (QuadVector& product : products) {
        product = next_product;
        next_product = hn::Add(next_product, rise_);
      }
      const Halves first = halves_of(products);
      const Halves second = multiply_wide(hn::Xor(first.high, keys_[0][1]), multiplier1_);
      chain = {hn::Xor(second.high, keys_[1][0]), second.low, hn::Xor(first.low, shared_high_),
               shared_low_};
    }
    next_product_ = next_product;
    remaining_rounds<2>(chains, words, other_work);
  }

  /// Writes one step of any quads.
  template <class Work = NoOtherWork>
  SHARDINIT_PORTABLE void listed(const std::uint64_t* quads, std::uint32_t* HWY_RESTRICT words,
                                 Work other_work = {}) const {
    const auto order = hn::IndicesFromVec(QuadTag(), lane_order());
    Blocks chains[kChains];
    SHARDINIT_UNROLL
    for (Blocks& chain : chains) {
      QuadVector counters[kCounterVectors];
      QuadVector products[kCounterVectors];
      SHARDINIT_UNROLL
      for (int i = 0; i < kCounterVectors; ++i, quads += kQuadLanes) {
        counters[i] = hn::TableLookupLanes(hn::LoadU(QuadTag(), quads), order);
        products[i] = low_product(counters[i], multiplier0_);
      }
      // The counter's last two words are zero, which saves half of the first round.
      const Halves first = halves_of(products);
      chain = {hn::Xor(high_words_of(counters), keys_[0][0]), hn::Zero(WordTag()),
               hn::Xor(first.high, keys_[0][1]), first.low};
    }
    remaining_rounds<1>(chains, words, other_work);
  }

 private:
  static constexpr int kRounds = 10;
  static constexpr std::uint32_t kMultiplier0 = 0xd2511f53U;
  static constexpr std::uint32_t kMultiplier1 = 0xcd9e8d57U;
  static constexpr std::uint32_t kKeyStep0 = 0x9e3779b9U;
  static constexpr std::uint32_t kKeyStep1 = 0xbb67ae85U;
  static constexpr std::int64_t kWordsInChain = kCounterVectors * kQuadLanes * detail::kQuad;
  static constexpr std::int64_t kChains = kStep / kWordsInChain;

  /// On AVX-512 the last round is part of storing the words.
  static constexpr int kPlainRounds = HWY_TARGET == HWY_AVX3 ? kRounds - 1 : kRounds;

  template <int kRoundsDone>
  SHARDINIT_PORTABLE void remaining_rounds(Blocks (&chains)[kChains], std::uint32_t* words,
                                           auto other_work) const {
    constexpr int kRoundOfFirstTurn = kRounds - kTurns;
    static_assert(kRoundsDone <= kRoundOfFirstTurn);
    SHARDINIT_UNROLL
    for (int round = kRoundsDone; round < kPlainRounds; ++round) {
      if (round >= kRoundOfFirstTurn) other_work(round - kRoundOfFirstTurn);
      const auto& key = keys_[round];
      const bool is_last = round == kRounds - 1;
      SHARDINIT_UNROLL
      for (Blocks& b : chains) {
        if (round == kRoundsDone) {
          b.x1 = set_aside(b.x1, key[0]);
          b.x3 = set_aside(b.x3, key[1]);
        }
        const Halves from2 = multiply_wide(b.x2, multiplier1_);
        const WordVector x0 = mix(from2.high, b.x1, key[0]);
        const WordVector x1 = is_last ? from2.low : set_aside(from2.low, keys_[round + 1][0]);
        const Halves from0 = multiply_wide(b.x0, multiplier0_);
        const WordVector x2 = mix(from0.high, b.x3, key[1]);
        const WordVector x3 = is_last ? from0.low : set_aside(from0.low, keys_[round + 1][1]);
        b = {x0, x1, x2, x3};
      }
    }
    if constexpr (kPlainRounds < kRounds) other_work(kTurns - 1);
    SHARDINIT_UNROLL
    for (const Blocks& b : chains) {
#if HWY_TARGET == HWY_AVX3
      const auto& key = keys_[kRounds - 1];
      const WordVector fronts = last_pair(multiply_wide(b.x2, multiplier1_).low, b.x1, key[0]);
      const WordVector backs = last_pair(multiply_wide(b.x0, multiplier0_).low, b.x3, key[1]);
      store_words(fronts, backs, words);
#else
      store_words(b, words);
#endif
      words += kWordsInChain;
    }
  }

  // Constants are members because GCC builds a literal vector anew in each call, in three steps.
  WordVector multiplier0_;
  WordVector multiplier1_;
  QuadVector rise_;  ///< Between the first products of two successive vectors of counters.
  WordVector keys_[kRounds][2];
  WordVector shared_high_;  ///< The second round's constant product, with its key.
  WordVector shared_low_;
  QuadVector next_product_;
};
