#pragma once

#include <cstdint>

#include "core/philox/words.h"
#include "core/portable.h"
#include "core/quad.h"
#include "core/threefry/words.h"
#include "shardinit/algorithm.h"

namespace shardinit::detail {

template <Algorithm kAlgorithm, bool kFirstWord = false>
SHARDINIT_PORTABLE void quad_words(Key key, std::uint64_t quad, std::uint32_t* words) {
  if constexpr (kAlgorithm == Algorithm::kPhilox) {
    philox_quad(key, split(quad), words);
  } else {
    static_assert(kAlgorithm == Algorithm::kThreefry);
    threefry_quad<kFirstWord>(key, split(quad * kQuad), words);
  }
}

/// The word at one index for each of many keys. It is inlined where compilers can vectorize it.
template <Algorithm kAlgorithm, bool kFirstWord = false>
SHARDINIT_PORTABLE void words_of_keys(const std::uint32_t* __restrict keys, std::uint64_t index,
                                      std::uint32_t* __restrict words, std::int64_t count) {
  const auto phase = static_cast<unsigned>(index % kQuad);
  for (std::int64_t i = 0; i < count; ++i) {
    const Key key{{keys[2 * i], keys[2 * i + 1]}};
    if constexpr (kAlgorithm == Algorithm::kThreefry) {
      words[i] = threefry_word<kFirstWord>(key, split(index));
    } else {
      std::uint32_t quad[kQuad];
      quad_words<kAlgorithm>(key, index / kQuad, quad);
      const auto at = [&](unsigned place) { return quad[place] & (phase == place ? ~0U : 0U); };
      words[i] = at(0) | at(1) | at(2) | at(3);
    }
  }
}

}  // namespace shardinit::detail
