#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/task_set.h"

namespace shardinit::cpu {

/// The tasks of all of a call's plans in one line, so that no thread waits at the end of a small
/// tensor. The plans must outlive it.
class TaskQueue {
 public:
  TaskQueue(std::span<const detail::BoundPlan> plans, CallSize call, InstructionSet set);

  /// Runs tasks until none is left. Any number of threads may call it at once.
  void drain();

 private:
  std::vector<TaskSet> sets_;
  std::vector<std::int64_t> ends_;  ///< For each set, the tasks up to its end.
  std::int64_t tasks_at_a_time_;    ///< Above 1 where tasks are too small to take one by one.
  std::atomic<std::int64_t> next_ = 0;
};

}  // namespace shardinit::cpu
