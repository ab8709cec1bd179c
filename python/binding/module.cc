// shardinit._core. The package wraps all of it; _core.pyi gives the types.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include "core/plan.h"
#include "cuda/launch.h"
#include "python/binding/arguments.h"
#include "python/binding/arrays.h"
#include "python/binding/distributions.h"
#include "python/binding/fills.h"
#include "python/binding/quantizing.h"
#include "python/binding/summaries.h"
#include "python/binding/tables.h"
#include "python/xla/first_contact.h"
#include "python/xla/handlers.h"
#include "shardinit/shardinit.h"

namespace shardinit::python {
namespace {

namespace py = pybind11;
using Words = std::array<std::uint32_t, 2>;
using ResolvedFields = std::tuple<int, double, double, double, double>;

detail::ResolvedDistribution to_resolved(const ResolvedFields& fields) {
  const auto [family, lower, upper, scale, shift] = fields;
  return {static_cast<detail::Family>(family), lower, upper, scale, shift};
}

bool finish_is_safe(const ResolvedFields& fields, std::string_view finish,
                    std::string_view algorithm) {
  return detail::try_plan_kernel(to_resolved(fields), detail::parse_finish(finish),
                                 algorithm_named(algorithm))
      .has_value();
}

detail::KernelSpec spec_of(const ResolvedFields& fields, std::string_view dtype,
                           std::string_view algorithm) {
  return detail::plan_kernel(to_resolved(fields), to_dtype(dtype), algorithm_named(algorithm));
}

void check_resolved(const ResolvedFields& fields, std::string_view dtype,
                    std::string_view algorithm) {
  std::ignore = spec_of(fields, dtype, algorithm);
}

/// Equal for two requests if they run the same code: the same kernel, with the same branches.
py::tuple kernel_of(const ResolvedFields& fields, std::optional<std::string_view> steps,
                    std::string_view dtype, std::string_view algorithm) {
  const std::optional<detail::KernelSpec> spec =
      steps ? detail::try_plan_kernel(to_resolved(fields), detail::parse_finish(*steps),
                                      algorithm_named(algorithm))
            : spec_of(fields, dtype, algorithm);
  if (!spec) throw py::value_error("the finish is not safe for this draw");
  const detail::Coefficients& c = spec->coefficients;
  py::object finish = py::none();
  if (const std::optional<detail::Finish>& f = spec->finish) {
    finish = py::make_tuple(static_cast<int>(f->working), f->has_first, f->has_middle, f->has_last,
                            f->clamps, f->reciprocal != 0);
  }
  return py::make_tuple(detail::formula_name(spec->formula), dtype, c.clamps_body, c.reaches_tail,
                        c.flush, finish);
}

/// The least and greatest value that `philox` may give.
std::tuple<float, float> bounds(const ResolvedFields& fields, std::string_view dtype) {
  const detail::KernelSpec spec = spec_of(fields, dtype, "philox");
  const detail::Coefficients& c = spec.coefficients;
  if (spec.formula == detail::Formula::kConstant) return {c.outer.intercept, c.outer.intercept};
  return {c.min, c.max};
}

ResolvedFields resolve(const py::tuple& fields, py::handle shape, std::string_view dtype,
                       std::string_view algorithm) {
  const Shard whole = Shard::whole(to_shape(shape, "shape"));
  const detail::ResolvedDistribution resolved = detail::resolve(
      to_distribution(fields), whole.shape(), to_dtype(dtype), algorithm_named(algorithm));
  const ResolvedFields result{static_cast<int>(resolved.family), resolved.lower, resolved.upper,
                              resolved.scale, resolved.shift};
  check_resolved(result, dtype, algorithm);
  return result;
}

/// For each call, its handler for each stage, as `jax.ffi.register_ffi_target` takes them.
py::dict capsules_of(const xla::Handlers& handlers) {
  using namespace py::literals;
  const auto stages = [&](XLA_FFI_Handler* execute) {
    py::dict capsules("execute"_a = py::capsule(reinterpret_cast<void*>(execute)));
    if (handlers.initialize != nullptr)
      capsules["initialize"] = py::capsule(reinterpret_cast<void*>(handlers.initialize));
    return capsules;
  };
  return py::dict("fill"_a = stages(handlers.fill), "fill_shard"_a = stages(handlers.fill_shard),
                  "fold_in"_a = stages(handlers.fold_in));
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.attr("version") = SHARDINIT_VERSION;
  module.attr("jaxlib_version") = SHARDINIT_JAXLIB_VERSION;
  module.attr("cuda_build_advice") = cuda::kBuildAdvice;
  module.attr("cuda_fallback_reason") = SHARDINIT_CUDA_FALLBACK_REASON;
  export_tables(module);
  export_quantizing(module);
  export_summaries(module);

  module.def("fold_in_number", [](Words words, py::handle n) {
    return Key{words}.fold_in(to_integer(n, "fold_in's number")).words;
  });
  module.def("fold_in_name",
             [](Words words, std::string_view name) { return Key{words}.fold_in(name).words; });
  module.def("validate", [](const py::tuple& fields) { validate(to_distribution(fields)); });
  module.def("checked_shape",
             [](py::handle shape) { return Shard::whole(to_shape(shape, "shape")).shape(); });
  export_fills(module);
  module.def("finish_fits",
             [](std::string_view finish) { return detail::fits(detail::parse_finish(finish)); });
  module.def("finish_is_safe", finish_is_safe);
  module.def("resolve", resolve);
  module.def("check_resolved", check_resolved);
  module.def("kernel_of", kernel_of);
  module.def("bounds", bounds);

  module.def("instruction_set", cpu::instruction_set);
  module.def("default_threads", cpu::default_threads);
  module.def("cuda_is_built", cuda::is_built);
  module.def("cuda_device_count", cuda::device_count);
  module.def("why_no_cuda_devices", cuda::why_no_devices);
  module.def("problem_of_gpu", xla::problem_of_gpu, py::call_guard<py::gil_scoped_release>());
  module.def("cpu_handlers", [] { return capsules_of(xla::cpu_handlers()); });
  module.def("cuda_handlers", [] { return capsules_of(xla::cuda_handlers()); });
}

}  // namespace shardinit::python
