// Threefry2x32-20 on vectors, one element in each lane. Part of vector_kernels.cc.

template <int kBits>
SHARDINIT_PORTABLE WordVector rotate_left(WordVector v) {
  if constexpr (kBits % 8 == 0 && HWY_TARGET != HWY_AVX3) {
    // Only AVX-512 can rotate. Elsewhere one shuffle of whole bytes replaces three instructions.
    static constexpr auto kOrder = [] {
      std::array<std::uint32_t, kLanes> order{};
      for (std::uint32_t i = 0; i < kLanes; ++i)
        order[i] = std::rotl(0x03020100U, kBits) + i % 4 * 0x04040404U;
      return order;
    }();
    return hn::TableLookupBytes(v, hn::LoadU(WordTag(), kOrder.data()));
  } else {
    return hn::RotateRight<32 - kBits>(v);
  }
}

template <bool kFirstWord = false>
class Threefry {
 public:
  /// Before each round, `next` and `listed` give the caller's `other_work` a turn, as Philox's do.
  /// That is once in a step only where all of a step's vectors fit in the registers.
  static constexpr int kTurns = 20;

  SHARDINIT_PORTABLE Threefry(Key key, std::uint64_t first_quad)
      : rise_(hn::Set(WordTag(), kLanes)) {
    const std::uint32_t schedule[] = {key.words[0], key.words[1],
                                      key.words[0] ^ key.words[1] ^ kParity};
    for (std::uint32_t i = 0; i < kInjections; ++i) {
      keys_[i][0] = hn::Set(WordTag(), schedule[i % 3]);
      keys_[i][1] = hn::Set(WordTag(), schedule[(i + 1) % 3] + i);
    }
    seek(first_quad);
  }

  /// Has `next` go on from another quad.
  SHARDINIT_PORTABLE void seek(std::uint64_t quad) {
    const detail::Counter index = detail::split(quad * detail::kQuad);
    next_ = {hn::Set(WordTag(), index.high),
             hn::Add(hn::Iota(WordTag(), 0), hn::Set(WordTag(), index.low))};
    inject(next_, 0);
  }

  /// Writes the next step of consecutive quads, which must share their indices' high word.
  template <class Work = NoOtherWork>
  SHARDINIT_PORTABLE void next(std::uint32_t* HWY_RESTRICT words, Work other_work = {}) {
    next_vectors<kStep / kLanes>(words, other_work);
  }

  /// Writes one step of any quads.
  template <class Work = NoOtherWork>
  SHARDINIT_PORTABLE void listed(const std::uint64_t* quads, std::uint32_t* HWY_RESTRICT words,
                                 Work other_work = {}) const {
    const WordTag tag;
    const WordVector lane = hn::Iota(tag, 0);
    // Lanes 4q to 4q + 3 all take their index from quad q, which is two lanes wide.
    const WordVector low_lane = hn::ShiftLeft<1>(hn::ShiftRight<2>(lane));
    for (std::int64_t done = 0; done < kStep; done += kListedChains * kLanes) {
      Block blocks[kListedChains];
      SHARDINIT_UNROLL
      for (int i = 0; i < kListedChains; ++i) {
        const WordVector starts =
            hn::BitCast(tag, hn::ShiftLeft<2>(hn::LoadU(QuadTag(), quads + i / 2 * kQuadLanes)));
        const WordVector low_from =
            hn::Add(low_lane, hn::Set(tag, static_cast<std::uint32_t>(i % 2 * kLanes / 2)));
        const WordVector high_from = hn::Add(low_from, hn::Set(tag, 1));
        const WordVector start = hn::TableLookupLanes(starts, hn::IndicesFromVec(tag, low_from));
        blocks[i] = {hn::TableLookupLanes(starts, hn::IndicesFromVec(tag, high_from)),
                     hn::OrAnd(start, lane, hn::Set(tag, 3))};
        inject(blocks[i], 0);
      }
      all_rounds(blocks, words + done, other_work);
      quads += kListedChains * kLanes / detail::kQuad;
    }
  }

 private:
  static constexpr std::uint32_t kParity = 0x1bd11bdaU;
  static constexpr std::uint32_t kInjections = 6;
  static constexpr std::int64_t kMostChains =
      HWY_TARGET == HWY_AVX3 ? kThreefryChainsOnAvx512 : kThreefryChains;
  static constexpr auto kListedChains = static_cast<int>(std::bit_floor(std::size_t{kMostChains}));

  struct Block {
    WordVector x0, x1;

    SHARDINIT_UNINITIALIZED(Block)
    SHARDINIT_PORTABLE Block(WordVector a, WordVector b) : x0(a), x1(b) {}
  };

  /// Makes the last `kVectors` vectors of a step, in even groups of at most kMostChains.
  template <std::int64_t kVectors>
  SHARDINIT_PORTABLE void next_vectors(std::uint32_t* words, auto other_work) {
    constexpr std::int64_t kChains =
        detail::divide_up(kVectors, detail::divide_up(kVectors, kMostChains));
    Block blocks[kChains];
    SHARDINIT_UNROLL
    for (Block& block : blocks) {
      block = next_;
      next_.x1 = hn::Add(next_.x1, rise_);
    }
    all_rounds(blocks, words, other_work);
    if constexpr (kVectors > kChains)
      next_vectors<kVectors - kChains>(words + kChains * kLanes, other_work);
  }

  SHARDINIT_PORTABLE void inject(Block& b, int number) const {
    b = {hn::Add(b.x0, keys_[number][0]), hn::Add(b.x1, keys_[number][1])};
  }

  template <int kRotation>
  static SHARDINIT_PORTABLE void round(auto& blocks) {
    SHARDINIT_UNROLL
    for (Block& b : blocks) {
      const WordVector rotated = rotate_left<kRotation>(b.x1);
      b.x0 = hn::Add(b.x0, b.x1);
      b.x1 = hn::Xor(rotated, b.x0);
    }
  }

  /// Four rounds, then an injection of the key.
  template <int... kRotations>
  SHARDINIT_PORTABLE void rounds(auto& blocks, int injection, auto other_work) const {
    int turn = 4 * (injection - 1);
    ((other_work(turn++), round<kRotations>(blocks)), ...);
    SHARDINIT_UNROLL
    for (Block& block : blocks) inject(block, injection);
  }

  /// From blocks that have had their first injection to their words.
  SHARDINIT_PORTABLE void all_rounds(auto& blocks, std::uint32_t* words, auto other_work) const {
    rounds<13, 15, 26, 6>(blocks, 1, other_work);
    rounds<17, 29, 16, 24>(blocks, 2, other_work);
    rounds<13, 15, 26, 6>(blocks, 3, other_work);
    rounds<17, 29, 16, 24>(blocks, 4, other_work);
    rounds<13, 15, 26, 6>(blocks, 5, other_work);
    SHARDINIT_UNROLL
    for (const Block& block : blocks) {
      hn::Store(kFirstWord ? block.x0 : hn::Xor(block.x0, block.x1), WordTag(), words);
      words += kLanes;
    }
  }

  WordVector rise_;
  WordVector keys_[kInjections][2];
  Block next_;  ///< The next vector's counters, after the first injection.
};
