#pragma once

#include "core/finish.h"
#include "core/kernel_spec.h"
#include "core/layout.h"
#include "core/resolve.h"
#include "shardinit/key.h"
#include "shardinit/shard.h"
#include "shardinit/view.h"

namespace shardinit::detail {

/// A validated request. Kernels trust it.
struct Plan {
  Key key;
  KernelSpec spec;
  Layout layout;
};

[[nodiscard]] KernelSpec plan_kernel(const ResolvedDistribution& resolved, DType dtype,
                                     Algorithm algorithm);

[[nodiscard]] Plan plan_fill(const View& out, Key key, const Distribution& distribution,
                             const Shard& shard, Algorithm algorithm);

/// The same for a draw of `finish.drawn` and the steps after it, which end in the dtype of `out`.
[[nodiscard]] Plan plan_fill(const View& out, Key key, const Distribution& distribution,
                             const Shard& shard, Algorithm algorithm, const FinishSteps& finish);

}  // namespace shardinit::detail
