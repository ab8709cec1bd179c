#include "tests/cpp/backends.h"

#include "cpu/dispatch.h"
#include "cpu/schedule.h"
#include "tests/cpp/host_grid.h"

#if SHARDINIT_HAS_CUDA
#include "cuda/launch.h"
#include "tests/cpp/device_buffer.h"
#endif

namespace shardinit::test {
namespace {

void fill_with_cuda_body(const Request& request, std::span<std::byte> /*buffer*/) {
  detail::BoundPlan bound{request.plan()};
  if (bound.plan.layout.count == 0) return;
  cuda::prefer_long_rows(bound.plan.layout, request.out.dtype);
  run_grid(bound, cuda::choose_launch_shape(bound));
}

#if SHARDINIT_HAS_CUDA
/// The device's copy of the buffer has the host's alignment.
void fill_on_gpu(const Request& request, std::span<std::byte> buffer) {
  const std::size_t skew = reinterpret_cast<std::uintptr_t>(buffer.data()) % 256;
  const DeviceBuffer device(buffer.size() + 256);
  device.write(skew, buffer);
  Request moved = request;
  moved.out.data =
      device.data() + skew + (static_cast<std::byte*>(request.out.data) - buffer.data());
  if (moved.finish) {
    const detail::BoundPlan bound{moved.plan()};
    cuda::launch_all({&bound, 1}, nullptr);  // Only the front ends ask for a finish.
  } else {
    cuda::fill(moved.out, moved.key, moved.distribution, moved.shard, nullptr, {moved.algorithm});
  }
  device.read(skew, buffer);
}
#endif

}  // namespace

detail::Plan Request::plan() const {
  return finish ? detail::plan_fill(out, key, distribution, shard, algorithm, *finish)
                : detail::plan_fill(out, key, distribution, shard, algorithm);
}

std::vector<Backend> backends() {
  std::vector<Backend> all;
  for (const cpu::InstructionSet set : cpu::supported_instruction_sets()) {
    all.push_back({std::string(name_of(set)), [set](const Request& request, std::span<std::byte>) {
                     const detail::BoundPlan bound{request.plan()};
                     cpu::run_plans({&bound, 1}, 0, set);
                   }});
  }
  all.push_back({"cuda_body", fill_with_cuda_body});
#if SHARDINIT_HAS_CUDA
  all.push_back({"gpu", fill_on_gpu});
#endif
  return all;
}

}  // namespace shardinit::test
