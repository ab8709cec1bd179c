#pragma once

#include <string>

namespace shardinit::xla {

/// Loads all the kernels on a GPU, once. Throws if it cannot run them.
void load_kernels_once(int device);

/// Why a GPU cannot run the kernels, with the cure; or nothing. The first call for a device loads
/// them all and compares each with the CPU, which waits for that device. Later calls only look.
[[nodiscard]] const std::string& problem_of_gpu(int device);

}  // namespace shardinit::xla
