#pragma once

#include <cstdint>
#include <string_view>

#include "cpu/kernels.h"
#include "shardinit/summary.h"

namespace shardinit::cpu {

/// The bytes in an element of the dtype with this name, or 0 if it cannot be summarized.
[[nodiscard]] std::int64_t size_of_summarized(std::string_view dtype);

[[nodiscard]] ShardSummary summarize(const ConstView& values, const Shard& shard, int threads,
                                     InstructionSet set);

}  // namespace shardinit::cpu
