#include "cpu/team.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <future>
#include <sstream>
#include <string>

#include "shardinit/cpu.h"

namespace shardinit::cpu {
namespace {

// With libgomp, a forked child hangs in its first parallel region if the parent had entered one.
// Another library may have done that, so the handler is registered on loading, not on first use.
std::atomic<bool> is_forked_child = false;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

/// Whether the process has forked and not yet exec'd, by PF_FORKNOEXEC among the kernel's flags.
bool has_inherited_memory() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::ifstream file("/proc/self/stat");
  std::string status;
  std::getline(file, status, '\0');
  // The flags are the seventh field after the program's name, which may have any characters.
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

/// More threads than CPUs gain nothing, and libgomp aborts if it cannot create them.
int usable(int threads) { return is_forked_child ? 1 : std::min(threads, omp_get_num_procs()); }

}  // namespace

int default_threads() { return usable(omp_get_max_threads()); }

int team_size(std::int64_t most, int threads) {
  if (most <= 1) return 1;
  const int allowed = threads == 0 ? default_threads() : usable(threads);
  return static_cast<int>(std::min<std::int64_t>(most, allowed));
}

void run_in_team(int size, const std::function<void()>& work) {
  if (size == 1) return work();
  const auto start = [&] {
#pragma omp parallel num_threads(size)
    work();
  };
  // No handler has seen a fork from before the library was loaded. libgomp keeps a team for each
  // thread that starts one, so a new thread cannot have inherited a dead one.
  static const bool loaded_after_fork = has_inherited_memory();
  if (loaded_after_fork) {
    std::async(std::launch::async, start).get();
  } else {
    start();
  }
}

}  // namespace shardinit::cpu
