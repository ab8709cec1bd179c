#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "core/batch.h"
#include "core/model.h"
#include "core/refuse.h"
#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/status.h"
#include "shardinit/cuda.h"

namespace shardinit::cuda {
namespace {

/// A misaligned store would not just fail: it would end the process's CUDA context.
void check_alignment(const detail::Plan& plan) {
  const detail::Layout& layout = plan.layout;
  auto bits = reinterpret_cast<std::uintptr_t>(layout.data);
  for (int d = 0; d < layout.rank; ++d)
    bits |= static_cast<std::uintptr_t>(layout.axes[d].byte_stride);
  const std::int64_t size = size_of(plan.spec.dtype);
  if (bits % static_cast<std::uintptr_t>(size) != 0) {
    detail::refuse("on a GPU, the address and strides of a ", name_of(plan.spec.dtype),
                   " output must be multiples of ", size, " bytes");
  }
}

/// The device to launch on, unless all outputs are empty. Device memory decides it. Pinned and
/// managed memory go to the thread's current device or, if it has none, to their own.
std::optional<int> choose_device(std::span<const BoundPlan> plans) {
  std::optional<int> owner;
  std::optional<int> for_shared;
  for (const BoundPlan& bound : plans) {
    if (bound.plan.layout.count == 0) continue;
    const std::optional<Allocation> memory = allocation_at(bound.plan.layout.data);
    if (!memory) {
      detail::refuse(
          "the output is in ordinary host memory: use cpu::fill, or allocate it on a GPU");
    } else if (memory->is_shared) {
      for_shared = current_device().value_or(memory->device);
    } else if (owner && *owner != memory->device) {
      detail::refuse("the buffers lie on devices ", *owner, " and ", memory->device,
                     ", but a stream serves one device");
    } else {
      owner = memory->device;
    }
  }
  return owner ? owner : for_shared;
}

}  // namespace

void launch_all(std::span<const BoundPlan> plans, Stream stream) {
  for (const BoundPlan& bound : plans) {
    if (bound.plan.layout.count != 0) check_alignment(bound.plan);
  }
  const std::optional<int> device = choose_device(plans);
  if (!device) return;
  const DeviceScope scope(*device);
  for (const BoundPlan& bound : plans) launch(bound, stream);
}

void fill(const View& out, Key key, const Distribution& distribution, const Shard& shard,
          Stream stream, const Options& options) {
  const BoundPlan bound{detail::plan_fill(out, key, distribution, shard, options.algorithm)};
  launch_all({&bound, 1}, stream);
}

void fill(std::span<const Fill> batch, Stream stream, const Options& options) {
  launch_all(detail::plan_batch(batch, options.algorithm), stream);
}

template <class>
void fill(std::span<const View> buffers, Key key, std::span<const Weight> model, const Mesh& mesh,
          std::int64_t rank, Stream stream, const Options& options) {
  launch_all(detail::plan_model(buffers, key, model, mesh, rank, options.algorithm), stream);
}

template void fill(std::span<const View>, Key, std::span<const Weight>, const Mesh&, std::int64_t,
                   Stream, const Options&);

void fill(std::span<const View> buffers, Key key, std::span<const Parameter> parameters,
          const Mesh& mesh, std::int64_t rank, Stream stream, const Options& options) {
  launch_all(detail::plan_model(buffers, key, parameters, mesh, rank, options.algorithm), stream);
}

void load_kernels(int device) {
  const DeviceScope scope(device);
  load_all_kernels();
}

bool is_built() { return true; }

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  static_cast<void>(cudaGetLastError());
  return 0;
}

std::string why_no_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return "";
  std::string reason = explain_no_devices(status == cudaSuccess ? cudaErrorNoDevice : status);
  static_cast<void>(cudaGetLastError());
  return reason;
}

}  // namespace shardinit::cuda
