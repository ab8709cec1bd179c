#pragma once

#include <span>

#include "core/bound_plan.h"
#include "cpu/dispatch.h"

namespace shardinit::cpu {

/// Carries out plans on at most `threads` OpenMP threads, or on `default_threads()` for 0.
void run_plans(std::span<const detail::BoundPlan> plans, int threads,
               InstructionSet set = chosen_instruction_set());

}  // namespace shardinit::cpu
