#include "core/batch.h"

#include <algorithm>

#include "core/overlap.h"
#include "core/refuse.h"

namespace shardinit::detail {
namespace {

bool is_same_fill(const Plan& first, const Plan& second) {
  const Layout& a = first.layout;
  const Layout& b = second.layout;
  return first.key == second.key && first.spec == second.spec && a.data == b.data &&
         a.first_index == b.first_index &&
         std::equal(a.axes, a.axes + a.rank, b.axes, b.axes + b.rank);
}

}  // namespace

std::optional<std::pair<std::size_t, std::size_t>> drop_repeats_and_find_clash(
    std::span<BoundPlan> plans) {
  struct Output {
    ByteRange bytes;
    std::size_t position;
  };
  std::vector<Output> outputs;
  outputs.reserve(plans.size());
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const Plan& plan = plans[i].plan;
    if (plan.layout.count > 0)
      outputs.push_back({byte_range(plan.layout, size_of(plan.spec.dtype)), i});
  }
  std::ranges::sort(outputs, {}, [](const Output& output) { return output.bytes.begin; });

  for (auto lower = outputs.begin(); lower != outputs.end(); ++lower) {
    for (auto higher = lower + 1; higher != outputs.end() && higher->bytes.begin < lower->bytes.end;
         ++higher) {
      const Plan& first = plans[lower->position].plan;
      Plan& second = plans[higher->position].plan;
      if (first.layout.count == 0) break;
      if (second.layout.count == 0) continue;
      if (is_same_fill(first, second)) {
        second.layout = Layout{};
      } else if (overlap(first.layout, size_of(first.spec.dtype), second.layout,
                         size_of(second.spec.dtype))) {
        return std::minmax(lower->position, higher->position);
      }
    }
  }
  return std::nullopt;
}

void check_batch(std::span<BoundPlan> plans) {
  if (const auto clash = drop_repeats_and_find_clash(plans)) {
    refuse("fills ", clash->first, " and ", clash->second,
           " of the batch write the same memory: give each an output of its own");
  }
}

std::vector<BoundPlan> plan_batch(std::span<const Fill> batch, Algorithm algorithm) {
  std::vector<BoundPlan> plans;
  plans.reserve(batch.size());
  for (const Fill& fill : batch) {
    const auto plan = [&] {
      return plan_fill(fill.out, fill.key, fill.distribution, fill.shard, algorithm);
    };
    plans.push_back({in_context(plan, "fill ", plans.size(), " of the batch")});
  }
  check_batch(plans);
  return plans;
}

}  // namespace shardinit::detail
