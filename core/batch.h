#pragma once

// Planning many fills at once. All is checked here, so a back end may write in any order.

#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/bound_plan.h"
#include "shardinit/fill.h"

namespace shardinit::detail {

/// Empties each plan that only repeats another. Returns the positions of two that would still write
/// the same memory, if there are any.
[[nodiscard]] std::optional<std::pair<std::size_t, std::size_t>> drop_repeats_and_find_clash(
    std::span<BoundPlan> plans);

/// The same, but it throws for such a pair, and names them as fills of a batch.
void check_batch(std::span<BoundPlan> plans);

/// One plan for each fill. An error gives the position of the fill that caused it.
[[nodiscard]] std::vector<BoundPlan> plan_batch(std::span<const Fill> batch, Algorithm algorithm);

}  // namespace shardinit::detail
