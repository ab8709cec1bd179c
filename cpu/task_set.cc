#include "cpu/task_set.h"

#include <algorithm>

#include "core/divide_up.h"
#include "core/float_mode.h"
#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/table.h"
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

TaskSet::Cut TaskSet::cut_for(const detail::BoundPlan& bound) {
  const detail::Layout& layout = bound.plan.layout;
  const std::int64_t element_size = size_of(bound.plan.spec.dtype);
  if (bound.copies > 1 && bound.keys != nullptr && layout.count > 0 &&
      layout.count <= kMostElementsAcrossKeys && is_dense(layout, element_size) &&
      bound.offset_of(1) == bound.bytes_in_copy())
    return Cut::kCopies;
  const bool has_strips = is_transposed(layout, element_size) && !is_worth_staging(layout);
  return has_strips ? Cut::kRowsOfStrip : Cut::kElements;
}

TaskSet::TaskSet(const detail::BoundPlan& bound, CallSize call, InstructionSet set)
    : bound_(bound),
      table_(table_for(bound.plan.spec, bound.plan.layout.count * bound.copies, set)),
      kernels_(kernels_for(bound.plan.spec, set,
                           table_.empty() ? Values::kComputed : Values::kFromTable)),
      streaming_(call.may_stream() && bound.bytes_in_copy() >= kLeastBytesInStreamingCopy),
      cut_(cut_for(bound)),
      task_size_(elements_in_task(call.elements)) {
  const detail::Layout& layout = bound.plan.layout;
  if (cut_ == Cut::kCopies) {
    task_size_ /= layout.count;
  } else if (cut_ == Cut::kRowsOfStrip) {
    const std::int64_t height = layout.rows().extent;
    const std::int64_t width = layout.run().extent;
    task_size_ /= kStripWidth;
    tasks_in_copy_ = layout.count / (height * width) * divide_up(width, kStripWidth) *
                     divide_up(height, task_size_);
  } else {
    tasks_in_copy_ = divide_up(layout.count, task_size_);
  }
  task_count_ =
      cut_ == Cut::kCopies ? divide_up(bound.copies, task_size_) : tasks_in_copy_ * bound.copies;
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
  if (cut_ == Cut::kCopies) {
    const std::int64_t first = task * task_size_;
    const detail::Plan plan = plan_of(first);
    with_writer(plan, [&](Writer& writer) {
      writer.write_copies(bound_.keys + 2 * first, std::min(task_size_, bound_.copies - first),
                          plan.layout.data);
    });
  } else if (bound_.keys == nullptr && bound_.origin == nullptr && bound_.copies == 1) {
    write_part(bound_.plan, task);  // A copy of the plan would cost a small fill a twentieth more.
  } else {
    write_part(plan_of(task / tasks_in_copy_), task % tasks_in_copy_);
  }
}

detail::Plan TaskSet::plan_of(std::int64_t copy) const {
  detail::Plan plan = bound_.plan;
  plan.key = bound_.key_of(copy);
  plan.layout.first_index = bound_.first_index();
  plan.layout.data += bound_.offset_of(copy);
  return plan;
}

void TaskSet::write_part(const detail::Plan& plan, std::int64_t task) const {
  with_writer(plan, [&](Writer& writer) {
    if (cut_ == Cut::kRowsOfStrip) {
      writer.write_strip(strip(plan.layout, task));
    } else {
      const std::int64_t first = task * task_size_;
      writer.write_range(first, std::min(task_size_, plan.layout.count - first));
    }
  });
}

template <class Work>
void TaskSet::with_writer(const detail::Plan& plan, Work work) const {
  const detail::StandardFloatMode mode;
  Writer writer(plan, kernels_, table_.data(), streaming_);
  work(writer);
}

}  // namespace shardinit::cpu
