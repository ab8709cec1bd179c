#pragma once

// Starts OpenMP's threads, also in a process that has forked.

#include <cstdint>
#include <functional>

namespace shardinit::cpu {

/// The threads for work that is worth `most` of them, where the caller allows `threads`, or
/// `default_threads()` for 0.
[[nodiscard]] int team_size(std::int64_t most, int threads);

/// Calls `work` once on each of up to `size` threads. It must not throw.
void run_in_team(int size, const std::function<void()>& work);

}  // namespace shardinit::cpu
