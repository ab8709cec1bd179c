#pragma once

#include <cstdint>
#include <span>

#include "cpu/kernels.h"

namespace shardinit::cpu {

/// Turns each word into an integer below `count`, as `randint` is defined in docs/values.md, and
/// adds `low` modulo 2^32.
void words_to_integers(std::span<std::uint32_t> words, std::uint32_t count, std::uint32_t low,
                       InstructionSet set);

}  // namespace shardinit::cpu
