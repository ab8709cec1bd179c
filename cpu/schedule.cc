#include "cpu/schedule.h"

#include "cpu/task_queue.h"
#include "cpu/team.h"

namespace shardinit::cpu {

void run_plans(std::span<const detail::BoundPlan> plans, int threads, InstructionSet set) {
  const CallSize call(plans);
  const int team = team_size(call.threads_worth_using(), threads);
  if (team == 1) {
    for (const detail::BoundPlan& bound : plans) {
      const TaskSet tasks(bound, call, set);
      for (std::int64_t task = 0; task < tasks.task_count(); ++task) tasks.run(task);
    }
    if (call.may_stream()) flush_streaming();
    return;
  }
  TaskQueue queue(plans, call, set);
  run_in_team(team, [&] { queue.drain(); });
}

}  // namespace shardinit::cpu
