// Walks a shard in the order of its memory, in tasks that the threads share.

#include "cpu/summary.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <vector>

#include "core/divide_up.h"
#include "core/float_mode.h"
#include "core/layout.h"
#include "core/refuse.h"
#include "cpu/dispatch.h"
#include "cpu/summary_block.h"
#include "cpu/team.h"

namespace shardinit::cpu {
namespace {

using detail::Axis;
using detail::Layout;
using summary::NarrowFloat;
using summary::Native;

// Tasks depend on the layout alone and are added in order, so threads do not change the rounding.
constexpr std::int64_t kLeastTask = 1 << 15;
constexpr std::int64_t kMostTasks = 512;

/// The elements from `first` to `last`, counted with the layout's first axis innermost.
template <class Format>
ShardSummary summarize_task(const Layout& layout, std::int64_t first, std::int64_t last,
                            InstructionSet set) {
  const auto all = [&]() __attribute__((always_inline)) {
    summary::Accumulator<Format> accumulator;
    const Axis& inner = layout.axes[0];
    while (first < last) {
      const std::byte* data = layout.data;
      std::uint64_t index = layout.first_index;
      std::int64_t rest = first;
      for (int d = 0; rest > 0; ++d) {
        const Axis& axis = layout.axes[d];
        data += rest % axis.extent * axis.byte_stride;
        index += static_cast<std::uint64_t>(rest % axis.extent) * axis.index_stride;
        rest /= axis.extent;
      }
      const std::int64_t count = std::min(last - first, inner.extent - first % inner.extent);
      accumulator.add(data, inner.byte_stride, index, inner.index_stride, count);
      first += count;
    }
    return accumulator.finish();
  };
  return with_instructions(set, all);
}

struct Reader {
  std::string_view dtype;
  std::int64_t size;
  ShardSummary (*summarize_task)(const Layout&, std::int64_t, std::int64_t, InstructionSet);
};

template <class Format>
constexpr Reader reader(std::string_view dtype) {
  return {dtype, sizeof(typename Format::Bits), summarize_task<Format>};
}

template <DType kDType>
constexpr Reader narrow_float() {
  return reader<NarrowFloat<kDType>>(detail::dtype_name(kDType));
}

template <class Integer>
constexpr Reader integer(std::string_view dtype) {
  return reader<Native<Integer, std::make_unsigned_t<Integer>>>(dtype);
}

constexpr std::array kReaders{reader<Native<float, std::uint32_t>>("float32"),
                              reader<Native<double, std::uint64_t>>("float64"),
                              narrow_float<DType::kBfloat16>(),
                              narrow_float<DType::kFloat16>(),
                              narrow_float<DType::kFloat8E4m3fn>(),
                              narrow_float<DType::kFloat8E5m2>(),
                              integer<std::uint8_t>("bool"),
                              integer<std::int8_t>("int8"),
                              integer<std::uint8_t>("uint8"),
                              integer<std::int16_t>("int16"),
                              integer<std::uint16_t>("uint16"),
                              integer<std::int32_t>("int32"),
                              integer<std::uint32_t>("uint32"),
                              integer<std::int64_t>("int64"),
                              integer<std::uint64_t>("uint64")};

/// The loops of a fill with elements of that size, reordered so that the finest in memory is first.
Layout layout_of(const ConstView& values, std::int64_t size, const Shard& shard) {
  const DType of_size = *std::ranges::find(detail::kDTypes, size, size_of);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): nothing is written through it.
  const View view{const_cast<void*>(values.data), of_size, values.shape, values.byte_strides};
  Layout layout = detail::plan_layout(view, shard);
  std::ranges::sort(layout.axes, layout.axes + layout.rank, {}, [](const Axis& axis) {
    return std::pair(axis.extent == 1, std::abs(axis.byte_stride));
  });
  return layout;
}

}  // namespace

std::int64_t size_of_summarized(std::string_view dtype) {
  const auto* const found = std::ranges::find(kReaders, dtype, &Reader::dtype);
  return found == kReaders.end() ? 0 : found->size;
}

ShardSummary summarize(const ConstView& values, const Shard& shard, int threads,
                       InstructionSet set) {
  if (threads < 0) detail::refuse("threads must not be negative, but is ", threads);
  const auto* const found = std::ranges::find(kReaders, values.dtype, &Reader::dtype);
  if (found == kReaders.end()) {
    detail::refuse("dtype '", values.dtype, "' cannot be summarized: use ",
                   detail::float_dtype_names(), "; or bool, or int8 to uint64");
  }
  const Layout layout = layout_of(values, found->size, shard);
  const std::int64_t task_size = std::max(kLeastTask, detail::divide_up(layout.count, kMostTasks));
  const std::int64_t tasks = detail::divide_up(layout.count, task_size);

  std::vector<ShardSummary> parts(static_cast<std::size_t>(tasks));
  std::atomic<std::int64_t> next = 0;
  const detail::StandardFloatMode mode;
  run_in_team(team_size(tasks, threads), [&] {
    const detail::StandardFloatMode threads_mode;
    for (std::int64_t task = next++; task < tasks; task = next++) {
      const std::int64_t first = task * task_size;
      parts[static_cast<std::size_t>(task)] =
          found->summarize_task(layout, first, std::min(first + task_size, layout.count), set);
    }
  });
  ShardSummary total;
  for (const ShardSummary& part : parts) total += part;
  return total;
}

ShardSummary summarize(const ConstView& values, const Shard& shard, int threads) {
  return summarize(values, shard, threads, chosen_instruction_set());
}

}  // namespace shardinit::cpu
