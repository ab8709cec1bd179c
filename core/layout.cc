// From a view and a shard to the loops that visit their elements.

#include "core/layout.h"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "core/refuse.h"

namespace shardinit::detail {
namespace {

/// Fills `layout` with one axis for each dimension that has more than one element.
void list_axes(const View& out, const Shard& shard, Layout& layout) {
  const bool row_major = is_row_major(out);
  if (!row_major && !shard.is_flat() && out.shape != shard.shape()) {
    refuse("a strided output of shape ", out.shape, " cannot hold a shard of shape ",
           shard.shape());
  }
  const Shape& shape = shard.is_flat() ? out.shape : shard.shape();
  const bool is_block = !shard.is_flat() && !shard.is_strided();
  layout.first_index = is_block ? 0 : static_cast<std::uint64_t>(shard.offset()[0]);
  layout.rank = 0;
  std::uint64_t index_stride = 1;
  std::int64_t dense_stride = size_of(out.dtype);
  for (std::size_t d = shape.size(); d-- > 0;) {
    Axis axis{shape[d], index_stride, row_major ? dense_stride : out.byte_strides[d]};
    if (shard.is_strided()) axis.index_stride = static_cast<std::uint64_t>(shard.step()[d]);
    if (is_block) {
      layout.first_index += static_cast<std::uint64_t>(shard.offset()[d]) * index_stride;
      axis.index_stride *= static_cast<std::uint64_t>(shard.step()[d]);
    }
    if (axis.extent > 1) layout.axes[layout.rank++] = axis;
    index_stride *= static_cast<std::uint64_t>(is_block ? shard.global_shape()[d] : shape[d]);
    dense_stride *= shape[d];
  }
}

/// Each axis must step over all that the finer ones reach, as in any sliced or transposed array.
void check_no_overlap(std::span<const Axis> finest_first, const View& out) {
  std::int64_t reach = size_of(out.dtype);
  for (const Axis& axis : finest_first) {
    const std::int64_t stride = std::abs(axis.byte_stride);
    if (stride < reach) {
      refuse("the output overlaps itself or interleaves its dimensions: shape ", out.shape,
             " with byte strides ", out.byte_strides,
             "; fill an array with memory for every element");
    }
    std::int64_t span = 0;
    if (__builtin_mul_overflow(stride, axis.extent - 1, &span) ||
        __builtin_add_overflow(reach, span, &reach)) {
      refuse("shape ", out.shape, " with byte strides ", out.byte_strides,
             " overflows the address space");
    }
  }
}

/// Joins neighbours that continue each other both in the global array and in memory.
int merge(std::span<Axis> finest_first) {
  std::size_t kept = 0;
  for (const Axis axis : finest_first) {
    if (kept > 0) {
      Axis& inner = finest_first[kept - 1];
      const auto extent = static_cast<std::uint64_t>(inner.extent);
      if (axis.index_stride == inner.index_stride * extent &&
          static_cast<std::uint64_t>(axis.byte_stride) ==
              static_cast<std::uint64_t>(inner.byte_stride) * extent) {
        inner.extent *= axis.extent;
        continue;
      }
    }
    finest_first[kept++] = axis;
  }
  return static_cast<int>(kept);
}

/// Puts axes that stand finest first into the order that Layout promises.
void arrange(Layout& layout, std::int64_t element_size) {
  Axis* const first = layout.axes;
  Axis* run = std::ranges::find(first, first + layout.rank, 1U, &Axis::index_stride);
  if (run == first + layout.rank) layout.axes[layout.rank++] = {1, 1, element_size};
  std::rotate(first, run, run + 1);
  if (layout.rank == 1) layout.axes[layout.rank++] = Axis{};
  std::reverse(first, first + layout.rank);
}

}  // namespace

bool is_row_major(const View& out) {
  if (out.byte_strides.empty()) return true;
  auto stride = static_cast<std::uint64_t>(size_of(out.dtype));
  for (std::size_t d = out.shape.size(); d-- > 0;) {
    if (out.shape[d] > 1 && static_cast<std::uint64_t>(out.byte_strides[d]) != stride) return false;
    stride *= static_cast<std::uint64_t>(out.shape[d]);
  }
  return true;
}

std::int64_t check_holds(const View& out, const Shape& shape, bool is_flat) {
  const std::int64_t count = element_count(out.shape);
  // With the right count and other sizes, rows and columns have most likely been swapped.
  const bool fits =
      out.shape == shape || (count == element_count(shape) &&
                             (is_flat || count == 0 || out.shape.size() != shape.size()));
  if (!fits) refuse("an output of shape ", out.shape, " cannot hold a shard of shape ", shape);
  if (!out.byte_strides.empty() && out.byte_strides.size() != out.shape.size()) {
    refuse("byte strides ", out.byte_strides, " do not have the rank of shape ", out.shape);
  }
  if (count == 0) return 0;
  if (out.data == nullptr) refuse("the output of shape ", out.shape, " has a null data pointer");
  std::int64_t bytes = 0;
  if (__builtin_mul_overflow(count, size_of(out.dtype), &bytes) ||
      std::ranges::count(out.byte_strides, INT64_MIN) > 0) {
    refuse("an output of shape ", out.shape, " overflows the address space");
  }
  return count;
}

Layout plan_layout(const View& out, const Shard& shard) {
  Layout layout;
  layout.data = static_cast<std::byte*>(out.data);
  layout.count = check_holds(out, shard.shape(), shard.is_flat());
  if (layout.count == 0) return layout;

  list_axes(out, shard, layout);
  const std::span<Axis> axes(layout.axes, static_cast<std::size_t>(layout.rank));
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.byte_stride); });
  check_no_overlap(axes, out);
  layout.rank = merge(axes);
  arrange(layout, size_of(out.dtype));
  return layout;
}

}  // namespace shardinit::detail
