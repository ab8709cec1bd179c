#pragma once

#include <cstdint>
#include <span>

#include "cpu/kernels.h"

namespace shardinit::cpu {

/// Turns each word into an integer below `count`, as `randint` is defined in docs/values.md, and
/// adds `low` modulo 2^32.
void words_to_integers(std::span<std::uint32_t> words, std::uint32_t count, std::uint32_t low,
                       InstructionSet set);

/// `randint`'s integers from `low` to below `low + count`, from `philox`'s words.
struct Integers {
  Key key;
  std::int64_t low = 0;
  std::uint32_t count = 1;
};

/// Writes those of consecutive indices from `first` on, with all threads. `Element` is an
/// unsigned type, and gets their low bytes.
template <class Element>
void fill_integers(std::span<Element> out, Integers integers, std::int64_t first);

}  // namespace shardinit::cpu
