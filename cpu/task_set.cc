#include "cpu/task_set.h"

#include <algorithm>

#include "core/divide_up.h"
#include "core/float_mode.h"
#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/writer.h"

namespace shardinit::cpu {
namespace {

using detail::divide_up;

std::int64_t elements_in_task(std::int64_t count) {
  const std::int64_t even_share = count / kTasksInFill / kTaskGrain * kTaskGrain;
  return std::clamp(even_share, kLeastElementsInTask, kMostElementsInTask);
}

/// Whether memory runs down the rows, for long enough to fill vectors.
bool is_transposed(const detail::Layout& layout, std::int64_t element_size) {
  return layout.rows().byte_stride == element_size && layout.rows().extent >= kLeastStripHeight &&
         layout.run().extent > 1;
}

}  // namespace

CallSize::CallSize(std::span<const detail::BoundPlan> plans) {
  for (const detail::BoundPlan& bound : plans) {
    elements += bound.plan.layout.count * bound.copies;
    bytes += bound.bytes_in_copy() * bound.copies;
  }
}

TaskSet::TaskSet(const detail::BoundPlan& bound, CallSize call, InstructionSet set)
    : bound_(bound),
      kernels_(kernels_for(bound.plan.spec, set)),
      streaming_(call.bytes >= kLeastStreamingBytes &&
                 bound.bytes_in_copy() >= kLeastBytesInStreamingCopy),
      transposed_(is_transposed(bound.plan.layout, size_of(bound.plan.spec.dtype))),
      task_size_(elements_in_task(call.elements)),
      tasks_in_copy_(divide_up(bound.plan.layout.count, task_size_)) {
  const detail::Layout& layout = bound.plan.layout;
  if (transposed_) {
    const std::int64_t height = layout.rows().extent;
    const std::int64_t width = layout.run().extent;
    task_size_ /= kStripWidth;
    tasks_in_copy_ = layout.count / (height * width) * divide_up(width, kStripWidth) *
                     divide_up(height, task_size_);
  }
  advise_huge_pages(bound);
}

Rows TaskSet::strip(const detail::Layout& layout, std::int64_t task) const {
  const std::int64_t height = layout.rows().extent;
  const std::int64_t width = layout.run().extent;
  const std::int64_t down = divide_up(height, task_size_);
  const std::int64_t across = divide_up(width, kStripWidth);
  const std::int64_t row = task % down * task_size_;
  const std::int64_t column = task / down % across * kStripWidth;
  const Cursor corner(layout, (task / down / across * height + row) * width + column);
  return {corner.index(), corner.address(), std::min(kStripWidth, width - column),
          std::min(task_size_, height - row), layout.rows().index_stride};
}

void TaskSet::run(std::int64_t task) const {
  if (bound_.keys == nullptr && bound_.origin == nullptr && bound_.copies == 1) {
    write(bound_.plan, task);  // A copy of the plan would cost a small fill a twentieth more.
    return;
  }
  const std::int64_t copy = task / tasks_in_copy_;
  detail::Plan plan = bound_.plan;
  plan.key = bound_.key_of(copy);
  plan.layout.first_index = bound_.first_index();
  plan.layout.data += bound_.offset_of(copy);
  write(plan, task % tasks_in_copy_);
}

void TaskSet::write(const detail::Plan& plan, std::int64_t task) const {
  const detail::StandardFloatMode mode;
  Writer writer(plan, kernels_, streaming_);
  if (transposed_) {
    writer.write_strip(strip(plan.layout, task));
  } else {
    writer.write_range(task * task_size_,
                       std::min(task_size_, plan.layout.count - task * task_size_));
  }
  if (streaming_) flush_streaming();
}

}  // namespace shardinit::cpu
