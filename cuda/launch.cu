#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/fill_kernel.h"
#include "cuda/launch.h"
#include "cuda/status.h"

namespace shardinit::cuda {
namespace {

__global__ void fold_in_kernel(const detail::FoldInBatch batch) {
  batch.run(this_thread().x, gridDim.x * blockDim.x);
}

template <class Argument>
void enqueue(void (*kernel)(Argument), LaunchShape shape, Argument argument, Stream stream) {
  const auto [grid, block] = shape;
  void* arguments[] = {&argument};
  check(cudaLaunchKernel(kernel, dim3(grid.x, grid.y, grid.z), dim3(block.x, block.y, block.z),
                         arguments, 0, stream),
        "launch a kernel");
}

FillKernel kernel_for(const detail::KernelSpec& spec) {
  if (spec.finish) return finish_kernel(spec.formula, spec.finish->working, spec.dtype);
  return detail::visit_kernel(spec, FillKernelOf{});
}

template <class Argument>
void load(void (*kernel)(Argument)) {
  // CUDA loads a kernel on first use, and documents this query as the way to have it do so sooner.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
}

}  // namespace

void load_all_kernels() {
  load(fold_in_kernel);
  for (const detail::KernelSpec& spec : detail::all_kernels()) load(kernel_for(spec));
  for (const Formula formula : detail::kFinishedFormulas) {
    for (const DType working : detail::kWorkingDTypes) {
      for (const DType stored : detail::kFloatDTypes) load(finish_kernel(formula, working, stored));
    }
  }
}

void launch(BoundPlan bound, Stream stream) {
  if (bound.plan.layout.count == 0 || bound.copies == 0) return;
  prefer_long_rows(bound.plan.layout, bound.plan.spec.dtype);
  const LaunchShape shape = choose_launch_shape(bound);
  enqueue(kernel_for(bound.plan.spec), shape, plan_grid(bound, shape), stream);
}

void launch(const detail::FoldInBatch& batch, Stream stream) {
  if (batch.count == 0) return;
  const auto blocks =
      static_cast<unsigned>(std::min<std::int64_t>(batch.count / kThreadsInBlock + 1, 4096));
  enqueue(fold_in_kernel, {{blocks}, {kThreadsInBlock}}, batch, stream);
}

}  // namespace shardinit::cuda
