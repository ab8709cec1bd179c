#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace shardinit::cuda {

/// CUDA's own words for a failure, and the cure where the machine's setup is the cause.
[[nodiscard]] std::string explain(cudaError_t status);

/// Why counting the GPUs gave this status and none. Having no GPU is no fault, so it is said
/// plainly: CUDA's own words for it blame the driver's version.
[[nodiscard]] std::string explain_no_devices(cudaError_t status);

/// Throws for a failed call. `action` completes "CUDA failed to ...".
void check(cudaError_t status, const char* action);

}  // namespace shardinit::cuda
