#include "cpu/table.h"

#include <array>

#include "core/float_mode.h"
#include "cpu/dispatch.h"

namespace shardinit::cpu {

std::vector<std::byte> table_for(const detail::KernelSpec& spec, std::int64_t elements,
                                 InstructionSet set) {
  if (!has_codes(spec.formula, drawn_dtype(spec))) return {};
  return visit_table(spec, [&]<class Codes>(Codes, auto size) -> std::vector<std::byte> {
    if (elements < kLeastUsesOfTableEntry * Codes::kCount) return {};
    std::array<std::uint32_t, Codes::kCount> words{};
    for (unsigned code = 0; code < Codes::kCount; ++code) words[code] = Codes::word_with(code);
    std::vector<std::byte> table(Codes::kCount * size);
    const detail::StandardFloatMode mode;
    kernels_for(spec, set).transform(spec, words.data(), {table.data(), Codes::kCount});
    return table;
  });
}

}  // namespace shardinit::cpu
