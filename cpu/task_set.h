#pragma once

#include <cstdint>
#include <span>

#include "core/bound_plan.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace shardinit::cpu {

/// All that one call writes, which decides its threads, the size of its tasks, and its stores.
struct CallSize {
  std::int64_t elements = 0;
  std::int64_t bytes = 0;

  explicit CallSize(std::span<const detail::BoundPlan> plans);

  [[nodiscard]] std::int64_t threads_worth_using() const {
    return elements / kElementsWorthAThread;
  }
};

/// A plan cut into tasks that write disjoint memory. Any threads may run them, in any order: OpenMP
/// does, and under JAX, XLA's own pool.
class TaskSet {
 public:
  /// `call` is the size of all the plans that run with this one, which must outlive the set. Also
  /// asks the system for huge pages under a large output.
  TaskSet(const detail::BoundPlan& bound, CallSize call, InstructionSet set);

  [[nodiscard]] std::int64_t task_count() const { return tasks_in_copy_ * bound_.copies; }

  void run(std::int64_t task) const;

 private:
  /// Runs a task of one copy, whose key and position the plan holds.
  void write(const detail::Plan& plan, std::int64_t task) const;

  [[nodiscard]] Rows strip(const detail::Layout& layout, std::int64_t task) const;

  const detail::BoundPlan& bound_;
  Kernels kernels_;
  bool streaming_;
  bool transposed_;
  std::int64_t task_size_;  ///< Elements in a task or, if transposed, rows.
  std::int64_t tasks_in_copy_;
};

}  // namespace shardinit::cpu
