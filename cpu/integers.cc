#include "cpu/integers.h"

#include "cpu/with_instructions.h"

namespace shardinit::cpu {

void words_to_integers(std::span<std::uint32_t> words, std::uint32_t count, std::uint32_t low,
                       InstructionSet set) {
  const auto all = [=]() __attribute__((always_inline)) {
    for (std::uint32_t& word : words)
      word = low + static_cast<std::uint32_t>(std::uint64_t{word} * count >> 32);
  };
  with_instructions(set, all);
}

}  // namespace shardinit::cpu
