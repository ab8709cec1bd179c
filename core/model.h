#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/bound_plan.h"
#include "shardinit/weight.h"

namespace shardinit::detail {

/// The batch that fills one rank of a model. `Kind` is Weight or Parameter. An error names the
/// parameter that caused it.
template <class Kind>
[[nodiscard]] std::vector<BoundPlan> plan_model(std::span<const View> buffers, Key key,
                                                std::span<const Kind> model, const Mesh& mesh,
                                                std::int64_t rank, Algorithm algorithm);

}  // namespace shardinit::detail
