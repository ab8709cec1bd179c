#pragma once

#include <span>

#include "core/fold_in_batch.h"
#include "cuda/launch_shape.h"
#include "shardinit/cuda.h"

// These throw std::runtime_error if CUDA refuses.
namespace shardinit::cuda {

/// The error of a build without the kernels.
inline constexpr const char* kBuildAdvice =
    "this build of shardinit has no CUDA kernels: install a wheel that has them, or put the nvcc "
    "of CUDA 12 or later on PATH and build again with -DSHARDINIT_CUDA=ON (for pip: --no-cache-dir "
    "-C cmake.define.SHARDINIT_CUDA=ON)";

/// Checks the plans' memory, and enqueues them on the device that it belongs to.
void launch_all(std::span<const BoundPlan> plans, Stream stream);

// These use the current device.

void load_all_kernels();

void launch(BoundPlan bound, Stream stream);

void launch(const detail::FoldInBatch& batch, Stream stream);

}  // namespace shardinit::cuda
