#include "tests/cpp/host_grid.h"

#include <cstring>
#include <vector>

#include "core/float_mode.h"
#include "cuda/thread_body.h"

namespace shardinit::test {
namespace {

struct HostMemory {
  const StoreObserver* observer;
  std::uint16_t* entries;

  [[nodiscard]] std::uint16_t* table() const { return entries; }

  template <class Value>
  void store(std::byte* address, Value value) const {
    if (*observer) (*observer)(address, sizeof value);
    std::memcpy(address, &value, sizeof value);
  }
};

/// All blocks have the same table, so one serves them here.
template <class Tag>
void run_threads(const cuda::GridPlan& grid, unsigned in_block, const StoreObserver& observer) {
  std::vector<std::uint16_t> table(cuda::CodesOf<Tag>::kCount);
  const HostMemory memory{&observer, table.data()};
  if constexpr (cuda::kHasTable<Tag>) {
    for (unsigned thread = 0; thread < in_block; ++thread)
      cuda::make_table<Tag>(grid, thread, in_block, memory);
  }
  for (std::uint32_t z = 0; z < grid.threads.z; ++z) {
    for (std::uint32_t y = 0; y < grid.threads.y; ++y) {
      for (std::uint32_t x = 0; x < grid.threads.x; ++x)
        cuda::fill_thread<Tag>(grid, {x, y, z}, memory);
    }
  }
}

}  // namespace

void run_grid(const detail::BoundPlan& bound, cuda::LaunchShape shape,
              const StoreObserver& observer) {
  // A GPU has no float mode for the caller to change.
  const detail::StandardFloatMode mode;
  const auto body_of = []<class Tag>(Tag) { return &run_threads<Tag>; };
  const detail::KernelSpec& spec = bound.plan.spec;
  const auto body = spec.finish ? cuda::visit_finish_kernel(spec.formula, spec.finish->working,
                                                            spec.dtype, body_of)
                                : detail::visit_kernel(spec, body_of);
  body(cuda::plan_grid(bound, shape), shape.block.x * shape.block.y * shape.block.z, observer);
}

}  // namespace shardinit::test
