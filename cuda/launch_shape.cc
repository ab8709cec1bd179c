#include "cuda/launch_shape.h"

#include <algorithm>
#include <bit>

#include "core/divide_up.h"
#include "core/threefry/codes.h"

namespace shardinit::cuda {
namespace {

using detail::divide_up;

/// A thread's id has 32 bits.
constexpr std::int64_t kMostBlocksInX = INT32_MAX / kThreadsInBlock;
constexpr std::int64_t kMostBlocksInYOrZ = 65535;
constexpr unsigned kMostThreadsInZ = 64;

unsigned threads_for(std::int64_t items, unsigned room) {
  return std::bit_ceil(static_cast<unsigned>(std::min<std::int64_t>(items, room)));
}

/// The blocks along one dimension. The iterations that it gives each thread come out of `depth`.
unsigned blocks_for(std::int64_t items, unsigned threads, std::int64_t most, std::int64_t& depth) {
  const std::int64_t passes = divide_up(items, threads);
  const std::int64_t blocks = std::min(divide_up(passes, depth), most);
  depth = std::max<std::int64_t>(1, depth / divide_up(passes, blocks));
  return static_cast<unsigned>(blocks);
}

bool has_adjacent_rows(const detail::Layout& layout, DType dtype) {
  return layout.rows().byte_stride == size_of(dtype);
}

bool has_whole_chunks(const detail::Layout& layout, DType dtype) {
  return layout.run().byte_stride == size_of(dtype) &&
         layout.run().extent % elements_in_chunk(dtype) == 0 &&
         layout.rows().byte_stride % kVectorBytes == 0;
}

}  // namespace

std::int64_t plane_count(const BoundPlan& bound) {
  const detail::Layout& layout = bound.plan.layout;
  std::int64_t planes = bound.copies;
  for (int d = 0; d < layout.rank - 2; ++d) planes *= layout.axes[d].extent;
  return planes;
}

void prefer_long_rows(detail::Layout& layout, DType dtype) {
  if (has_adjacent_rows(layout, dtype) ||
      layout.rows().extent * layout.run().extent >= kLeastElementsInPlane)
    return;
  detail::Axis* const rows = layout.axes + layout.rank - 2;
  detail::Axis* const longest =
      std::ranges::max_element(layout.axes, rows + 1, {}, &detail::Axis::extent);
  std::rotate(longest, longest + 1, rows + 1);
}

LaunchShape choose_launch_shape(const BoundPlan& bound) {
  const detail::Layout& layout = bound.plan.layout;
  const DType dtype = bound.plan.spec.dtype;
  const std::int64_t chunks = divide_up(layout.run().extent, elements_in_chunk(dtype));
  const std::int64_t rows = layout.rows().extent;
  const std::int64_t planes = plane_count(bound);

  // A warp must follow memory: along the run or, in a transposed view, down the rows.
  Extents block;
  if (has_adjacent_rows(layout, dtype)) block.y = threads_for(rows, kThreadsInBlock);
  block.x = threads_for(chunks, kThreadsInBlock / block.y);
  block.y = threads_for(rows, kThreadsInBlock / block.x);
  block.z = threads_for(planes, std::min(kMostThreadsInZ, kThreadsInBlock / (block.x * block.y)));
  // Threads with no element to write still share the making of a table.
  if (has_codes(bound.plan.spec.formula, drawn_dtype(bound.plan.spec)))
    block.x = kThreadsInBlock / (block.y * block.z);

  std::int64_t depth = std::clamp<std::int64_t>(chunks * rows * planes / kThreadsToFillDevice, 1,
                                                kMostChunksInThread);
  Extents grid;
  if (has_whole_chunks(layout, dtype) &&
      std::min(divide_up(rows, block.y), depth) > divide_up(chunks, block.x)) {
    // A thread's loop is longer down one column of chunks than along a row.
    grid.y = blocks_for(rows, block.y, kMostBlocksInYOrZ, depth);
    grid.x = static_cast<unsigned>(divide_up(chunks, block.x));
  } else {
    grid.x = blocks_for(chunks, block.x, kMostBlocksInX, depth);
    grid.y = blocks_for(rows, block.y, kMostBlocksInYOrZ, depth);
  }
  grid.z = blocks_for(planes, block.z, kMostBlocksInYOrZ, depth);
  return {grid, block};
}

}  // namespace shardinit::cuda
