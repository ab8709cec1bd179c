#include "cpu/task_queue.h"

#include <algorithm>

namespace shardinit::cpu {

TaskQueue::TaskQueue(std::span<const detail::BoundPlan> plans, CallSize call, InstructionSet set) {
  sets_.reserve(plans.size());
  ends_.reserve(plans.size());
  std::int64_t tasks = 0;
  for (const detail::BoundPlan& bound : plans) {
    tasks += sets_.emplace_back(bound, call, set).task_count();
    ends_.push_back(tasks);
  }
  const std::int64_t mean_task = call.elements / std::max<std::int64_t>(tasks, 1);
  tasks_at_a_time_ = std::max<std::int64_t>(1, kLeastElementsInTask / (mean_task + 1));
}

void TaskQueue::drain() {
  const std::int64_t task_count = ends_.empty() ? 0 : ends_.back();
  std::size_t set = 0;  // A thread's tasks only rise, and so do their sets.
  for (std::int64_t task = 0; (task = next_.fetch_add(tasks_at_a_time_)) < task_count;) {
    for (const std::int64_t end = std::min(task + tasks_at_a_time_, task_count); task < end;
         ++task) {
      while (ends_[set] <= task) ++set;
      sets_[set].run(task - (ends_[set] - sets_[set].task_count()));
    }
  }
  flush_streaming();
}

}  // namespace shardinit::cpu
