#include "core/batch.h"

#include <algorithm>
#include <cmath>

#include "core/overlap.h"
#include "core/refuse.h"

namespace shardinit::detail {
namespace {

bool is_same_fill(const Plan& first, const Plan& second) {
  const Layout& a = first.layout;
  const Layout& b = second.layout;
  const auto sign = [](const Plan& plan) {
    return std::signbit(plan.spec.coefficients.outer.intercept);  // -0 is a constant of its own.
  };
  return sign(first) == sign(second) && first.key == second.key && first.spec == second.spec &&
         a.data == b.data && a.first_index == b.first_index &&
         std::equal(a.axes, a.axes + a.rank, b.axes, b.axes + b.rank);
}

using Clash = std::optional<std::pair<std::size_t, std::size_t>>;

struct Output {
  ByteRange bytes;
  std::size_t position;
};

void sort_by_address(std::vector<Output>& outputs) {
  std::ranges::sort(outputs, {}, [](const Output& output) { return output.bytes.begin; });
}

/// Outputs whose ranges intersect are mostly columns of one matrix. Modulo its rows' stride their
/// ranges lie apart again, so that few pairs need the exact test.
std::vector<Output> modulo_rows(std::span<const Output> tangled, std::span<const BoundPlan> plans) {
  const Layout& first = plans[tangled.front().position].plan.layout;
  std::int64_t period = 1;
  for (int d = 0; d < first.rank; ++d)
    period = std::max(period, std::abs(first.axes[d].byte_stride));
  const auto row = static_cast<std::uintptr_t>(period);
  std::vector<Output> folded;
  for (const Output& output : tangled) {
    const Plan& plan = plans[output.position].plan;
    const ByteRange bytes = byte_range_modulo(plan.layout, size_of(plan.spec.dtype), period);
    const std::uintptr_t end = bytes.begin % row + (bytes.end - bytes.begin);
    folded.push_back({{bytes.begin % row, end}, output.position});
    if (end > row) folded.push_back({{0, end - row}, output.position});
  }
  sort_by_address(folded);
  return folded;
}

Clash compare_neighbours(std::span<const Output> outputs, std::span<BoundPlan> plans) {
  for (auto lower = outputs.begin(); lower != outputs.end(); ++lower) {
    const Plan& first = plans[lower->position].plan;
    for (auto higher = lower + 1; first.layout.count > 0 && higher != outputs.end() &&
                                  higher->bytes.begin < lower->bytes.end;
         ++higher) {
      Plan& second = plans[higher->position].plan;
      if (&second == &first || second.layout.count == 0) continue;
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

}  // namespace

Clash drop_repeats_and_find_clash(std::span<BoundPlan> plans) {
  std::vector<Output> outputs;
  outputs.reserve(plans.size());
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const Plan& plan = plans[i].plan;
    if (plan.layout.count > 0)
      outputs.push_back({byte_range(plan.layout, size_of(plan.spec.dtype)), i});
  }
  sort_by_address(outputs);

  for (auto first = outputs.begin(), last = first; first != outputs.end(); first = last) {
    std::uintptr_t end = first->bytes.end;
    while (++last != outputs.end() && last->bytes.begin < end) end = std::max(end, last->bytes.end);
    if (last - first == 1) continue;
    if (const Clash clash = compare_neighbours(modulo_rows({first, last}, plans), plans))
      return clash;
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
