#include "python/binding/fills.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/batch.h"
#include "core/refuse.h"
#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/integers.h"
#include "cpu/schedule.h"
#include "cuda/launch.h"
#include "python/binding/arguments.h"
#include "python/binding/arrays.h"
#include "python/binding/distributions.h"

namespace shardinit::python {
namespace {

namespace py = pybind11;
using Words = std::array<std::uint32_t, 2>;

/// The stream that a fill is enqueued on, or nothing for the CPU.
using Queue = std::optional<std::uintptr_t>;

struct Planned {
  detail::BoundPlan bound;
  Queue queue;
};

int to_threads(py::handle threads) {
  if (threads.is_none()) return 0;
  const std::int64_t count = to_integer(threads, "threads");
  if (count < 1) detail::refuse("threads must be at least 1, or None, not ", count);
  return static_cast<int>(std::min<std::int64_t>(count, INT32_MAX));
}

Planned plan(py::handle array, Words words, const py::tuple& fields, py::handle global_shape,
             py::handle offset, py::handle step, Algorithm algorithm, std::uintptr_t stream,
             std::optional<std::string_view> finish) {
  const auto [out, on_gpu] = to_output(array);
  const Distribution distribution = to_distribution(fields);
  const Shard shard = to_shard(out.shape, global_shape, offset, step);
  return {{finish ? detail::plan_fill(out, {words}, distribution, shard, algorithm,
                                      detail::parse_finish(*finish))
                  : detail::plan_fill(out, {words}, distribution, shard, algorithm)},
          on_gpu ? Queue(stream) : std::nullopt};
}

void run(std::span<const detail::BoundPlan> plans, Queue queue, int threads) {
  const py::gil_scoped_release unlocked;
  if (queue) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Python frameworks hand streams out as integers.
    cuda::launch_all(plans, reinterpret_cast<cuda::Stream>(*queue));
  } else {
    cpu::run_plans(plans, threads);
  }
}

void fill(py::handle array, Words words, const py::tuple& fields, py::handle global_shape,
          py::handle offset, py::handle step, std::string_view algorithm, py::handle threads,
          std::uintptr_t stream, std::optional<std::string_view> finish) {
  const auto [bound, queue] = plan(array, words, fields, global_shape, offset, step,
                                   algorithm_named(algorithm), stream, finish);
  run({&bound, 1}, queue, to_threads(threads));
}

/// `fill` has the arguments of the single fill, without the algorithm and the threads.
Planned plan_from(const py::tuple& fill, Algorithm algorithm) {
  return plan(fill[0], fill[1].cast<Words>(), fill[2], fill[3], fill[4], fill[5], algorithm,
              fill[6].cast<std::uintptr_t>(), fill[7].cast<std::optional<std::string_view>>());
}

/// The caller's tuples keep the arrays alive.
void fill_batch(const std::vector<py::tuple>& batch, std::string_view algorithm_name,
                py::handle threads) {
  const Algorithm algorithm = algorithm_named(algorithm_name);
  const int thread_count = to_threads(threads);
  std::vector<detail::BoundPlan> plans;
  plans.reserve(batch.size());
  Queue queue;
  for (const py::tuple& fill : batch) {
    const std::size_t position = plans.size();
    try {
      const Planned planned = detail::in_context([&] { return plan_from(fill, algorithm); },
                                                 "fill ", position, " of the batch");
      if (position > 0 && planned.queue != queue) {
        detail::refuse("fills 0 and ", position,
                       " of the batch are on different devices or streams: make a batch for each");
      }
      queue = planned.queue;
      plans.push_back(planned.bound);
    } catch (const py::type_error& error) {
      throw py::type_error("fill " + std::to_string(position) + " of the batch: " + error.what());
    }
  }
  detail::check_batch(plans);
  run(plans, queue, thread_count);
}

void words_to_integers(py::array_t<std::uint32_t, py::array::c_style> words, std::uint32_t count,
                       std::int32_t low) {
  const std::span all(words.mutable_data(), static_cast<std::size_t>(words.size()));
  const py::gil_scoped_release unlocked;
  cpu::words_to_integers(all, count, static_cast<std::uint32_t>(low),
                         cpu::chosen_instruction_set());
}

template <class Element>
void fill_integers(py::array_t<Element, py::array::c_style> out, Words words, std::int64_t low,
                   std::uint32_t count, std::int64_t first) {
  const std::span all(out.mutable_data(), static_cast<std::size_t>(out.size()));
  const py::gil_scoped_release unlocked;
  cpu::fill_integers(all, {{words}, low, count}, first);
}

}  // namespace

void export_fills(py::module_& module) {
  using namespace py::literals;
  module.def("fill", fill, "array"_a, "words"_a, "fields"_a, "global_shape"_a, "offset"_a, "step"_a,
             "algorithm"_a, "threads"_a, "stream"_a, "finish"_a = py::none());
  module.def("fill_batch", fill_batch);
  module.def("advise_huge_pages",
             py::overload_cast<std::uintptr_t, std::int64_t>(cpu::advise_huge_pages));
  // A conversion would change a copy.
  module.def("words_to_integers", words_to_integers, "words"_a.noconvert(), "count"_a, "low"_a);
  const auto export_integers = [&](auto... overloads) {
    (module.def("fill_integers", overloads, "out"_a.noconvert(), "words"_a, "low"_a, "count"_a,
                "first"_a),
     ...);
  };
  export_integers(&fill_integers<std::uint64_t>, &fill_integers<std::uint32_t>,
                  &fill_integers<std::uint16_t>, &fill_integers<std::uint8_t>);
}

}  // namespace shardinit::python
