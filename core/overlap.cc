// Count up from the lowest byte of one layout, and down from the highest of the other. They share a
// byte if some steps along the axes of both add up to the distance between those two.

#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <span>

namespace shardinit::detail {
namespace {

/// For each size of step in bytes, the most steps that can be taken; largest first.
using Steps = std::map<std::uint64_t, std::uint64_t, std::greater<>>;

std::span<const Axis> axes_of(const Layout& layout) {
  return {layout.axes, static_cast<std::size_t>(layout.rank)};
}

void add_steps(const Layout& layout, std::int64_t element_size, Steps& steps) {
  steps[1] += static_cast<std::uint64_t>(element_size - 1);
  for (const Axis& axis : axes_of(layout)) {
    if (axis.extent == 1) continue;
    steps[static_cast<std::uint64_t>(std::abs(axis.byte_stride))] +=
        static_cast<std::uint64_t>(axis.extent - 1);
  }
}

/// `reach` is the sum of all the steps from `step` on. The last are single bytes.
// NOLINTNEXTLINE(misc-no-recursion): once for each size of step.
bool can_add_up_to(std::uint64_t distance, Steps::const_iterator step, std::uint64_t reach) {
  if (distance > reach) return false;
  const auto [size, most] = *step;
  if (size == 1) return true;
  const std::uint64_t finer = reach - size * most;
  // With fewer of these, the finer steps could not cover the rest.
  const std::uint64_t least = distance <= finer ? 0 : (distance - finer - 1) / size + 1;
  for (std::uint64_t taken = least; taken <= std::min(most, distance / size); ++taken) {
    if (can_add_up_to(distance - taken * size, std::next(step), finer)) return true;
  }
  return false;
}

}  // namespace

ByteRange byte_range(const Layout& layout, std::int64_t element_size) {
  return byte_range_modulo(layout, element_size, 0);
}

ByteRange byte_range_modulo(const Layout& layout, std::int64_t element_size, std::int64_t period) {
  const auto data = reinterpret_cast<std::uintptr_t>(layout.data);
  ByteRange range{data, data + static_cast<std::uintptr_t>(element_size)};
  for (const Axis& axis : axes_of(layout)) {
    if (period != 0 && axis.byte_stride % period == 0) continue;
    (axis.byte_stride < 0 ? range.begin : range.end) +=
        static_cast<std::uintptr_t>(axis.byte_stride * (axis.extent - 1));
  }
  return range;
}

bool overlap(const Layout& first, std::int64_t first_element_size, const Layout& second,
             std::int64_t second_element_size) {
  const ByteRange rising = byte_range(first, first_element_size);
  const ByteRange falling = byte_range(second, second_element_size);
  if (rising.end <= falling.begin || falling.end <= rising.begin) return false;
  Steps steps;
  add_steps(first, first_element_size, steps);
  add_steps(second, second_element_size, steps);
  const std::uint64_t reach = (rising.end - 1 - rising.begin) + (falling.end - 1 - falling.begin);
  return can_add_up_to(falling.end - 1 - rising.begin, steps.begin(), reach);
}

}  // namespace shardinit::detail
