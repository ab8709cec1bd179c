#include "python/xla/first_contact.h"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "cpu/schedule.h"
#include "cuda/spot_check.h"
#include "shardinit/cuda.h"

namespace shardinit::xla {
namespace {

std::string find_problem(int device) {
  try {
    load_kernels_once(device);
    cuda::spot_check(device, [](const detail::BoundPlan& bound) {
      cpu::run_plans({&bound, 1}, 1);
    });
    return "";
  } catch (const std::runtime_error& error) {
    return "shardinit's kernels cannot be used on GPU " + std::to_string(device) + ": " +
           error.what();
  }
}

struct Verdict {
  std::mutex checking;
  std::atomic<bool> is_loaded = false;
  std::optional<std::string> problem;
};

/// The lock is not held during a check, so that no device's thread waits for another device.
Verdict& verdict_on(int device) {
  static std::mutex mutex;
  static std::map<int, Verdict> verdicts;
  const std::scoped_lock lock(mutex);
  return verdicts[device];
}

}  // namespace

void load_kernels_once(int device) {
  std::atomic<bool>& is_loaded = verdict_on(device).is_loaded;
  if (is_loaded) return;
  cuda::load_kernels(device);
  is_loaded = true;
}

const std::string& problem_of_gpu(int device) {
  Verdict& verdict = verdict_on(device);
  const std::scoped_lock lock(verdict.checking);
  if (!verdict.problem) verdict.problem = find_problem(device);
  return *verdict.problem;
}

}  // namespace shardinit::xla
