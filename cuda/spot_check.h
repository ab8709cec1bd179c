#pragma once

#include "core/bound_plan.h"

namespace shardinit::cuda {

/// Carries out a plan in host memory.
using HostFill = void (*)(const detail::BoundPlan&);

/// Runs every kernel on a few thousand elements, and throws std::runtime_error if one cannot run or
/// has other bits than `reference`. It allocates and waits, on a stream of its own.
void spot_check(int device, HostFill reference);

/// The device that this thread's launches go to.
[[nodiscard]] int device_of_thread();

}  // namespace shardinit::cuda
