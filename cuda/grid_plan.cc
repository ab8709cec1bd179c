#include "cuda/grid_plan.h"

#include "core/quad.h"

namespace shardinit::cuda {

GridPlan plan_grid(const BoundPlan& bound, LaunchShape shape) {
  GridPlan grid;
  grid.bound = bound;
  grid.run = bound.plan.layout.run();
  grid.rows = bound.plan.layout.rows();
  grid.planes = plane_count(bound);
  grid.copy_stride = bound.offset_of(1);
  grid.threads = {shape.grid.x * shape.block.x, shape.grid.y * shape.block.y,
                  shape.grid.z * shape.block.z};

  const std::int64_t width = grid.threads.x * elements_in_chunk(bound.plan.spec.dtype);
  grid.along = {static_cast<std::uint64_t>(width / detail::kQuad),
                width * size_of(bound.plan.spec.dtype)};
  if (width >= grid.run.extent && grid.threads.y < grid.rows.extent) {
    const std::uint64_t indices = grid.threads.y * grid.rows.index_stride;
    grid.down = {indices / detail::kQuad, grid.threads.y * grid.rows.byte_stride};
    grid.has_columns = indices % detail::kQuad == 0 && grid.down.bytes % kVectorBytes == 0;
  }
  return grid;
}

}  // namespace shardinit::cuda
