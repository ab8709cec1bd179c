#include "tests/cpp/host_grid.h"

#include <cstring>

#include "core/float_mode.h"
#include "cuda/thread_body.h"

namespace shardinit::test {
namespace {

struct HostMemory {
  const StoreObserver* observer;

  template <class Value>
  void store(std::byte* address, Value value) const {
    if (*observer) (*observer)(address, sizeof value);
    std::memcpy(address, &value, sizeof value);
  }
};

}  // namespace

void run_grid(const detail::BoundPlan& bound, cuda::LaunchShape shape,
              const StoreObserver& observer) {
  // A GPU has no float mode for the caller to change.
  const detail::StandardFloatMode mode;
  const auto body_of = []<class Tag>(Tag) { return &cuda::fill_thread<Tag, HostMemory>; };
  const detail::KernelSpec& spec = bound.plan.spec;
  const auto body = spec.finish ? cuda::visit_finish_kernel(spec.formula, spec.finish->working,
                                                            spec.dtype, body_of)
                                : detail::visit_kernel(spec, body_of);
  const cuda::GridPlan grid = cuda::plan_grid(bound, shape);
  for (std::uint32_t z = 0; z < grid.threads.z; ++z) {
    for (std::uint32_t y = 0; y < grid.threads.y; ++y) {
      for (std::uint32_t x = 0; x < grid.threads.x; ++x) body(grid, {x, y, z}, {&observer});
    }
  }
}

}  // namespace shardinit::test
