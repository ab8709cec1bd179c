#pragma once

#include "cpu/kernels.h"

namespace shardinit::cpu {

/// Whether the processor, and the operating system, can run what Highway compiles for this set.
[[nodiscard]] bool processor_has(InstructionSet set);

}  // namespace shardinit::cpu
