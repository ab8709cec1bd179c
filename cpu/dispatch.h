#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernels.h"

namespace shardinit::cpu {

[[nodiscard]] std::string_view name_of(InstructionSet set);

/// The sets that can run here, best first. The last is always the scalar one.
[[nodiscard]] std::vector<InstructionSet> supported_instruction_sets();

/// The best supported set that SHARDINIT_ISA allows. Throws if that names no set.
[[nodiscard]] InstructionSet chosen_instruction_set();

[[nodiscard]] Kernels kernels_for(const detail::KernelSpec& spec, InstructionSet set,
                                  Values values = Values::kComputed);

}  // namespace shardinit::cpu
