#pragma once

#include <cstdint>
#include <span>
#include <vector>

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

  [[nodiscard]] bool may_stream() const { return bytes >= kLeastStreamingBytes; }
};

/// A plan cut into tasks that write disjoint memory. Any threads may run them, in any order: OpenMP
/// does, and under JAX, XLA's own pool.
class TaskSet {
 public:
  /// `bound` must outlive the set. `call` is the size of all the plans that run with it. Also asks
  /// the system for huge pages under a large output.
  TaskSet(const detail::BoundPlan& bound, CallSize call, InstructionSet set);
  TaskSet(detail::BoundPlan&& bound, CallSize call, InstructionSet set) = delete;

  [[nodiscard]] std::int64_t task_count() const { return task_count_; }

  /// If the call `may_stream`, a thread must call `flush_streaming` after its last task.
  void run(std::int64_t task) const;

 private:
  /// What a task is a number of.
  enum class Cut : std::uint8_t { kElements, kRowsOfStrip, kCopies };

  [[nodiscard]] static Cut cut_for(const detail::BoundPlan& bound);

  /// The plan with the key and the position of one copy.
  [[nodiscard]] detail::Plan plan_of(std::int64_t copy) const;

  /// Runs a task within the copy that the plan is for.
  void write_part(const detail::Plan& plan, std::int64_t task) const;

  template <class Work>
  void with_writer(const detail::Plan& plan, Work work) const;

  [[nodiscard]] Rows strip(const detail::Layout& layout, std::int64_t task) const;

  const detail::BoundPlan& bound_;
  std::vector<std::byte> table_;
  Kernels kernels_;
  bool streaming_;
  Cut cut_;
  std::int64_t task_size_;  ///< In elements, rows or copies.
  std::int64_t tasks_in_copy_ = 1;
  std::int64_t task_count_ = 0;
};

}  // namespace shardinit::cpu
