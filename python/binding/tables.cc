#include "python/binding/tables.h"

#include "core/dtypes.h"
#include "core/names.h"
#include "core/resolve.h"
#include "python/binding/distributions.h"

namespace shardinit::python {
namespace {

namespace py = pybind11;

constexpr bool saturates(DType dtype) { return detail::info_of(dtype).format.saturates; }

constexpr auto kSaturatingDTypes = detail::filter_list<detail::kDTypes, saturates>();

py::dict numbers_by_name(const auto& values, auto name_of_value) {
  py::dict numbers;
  for (const auto value : values) numbers[py::str(name_of_value(value))] = static_cast<int>(value);
  return numbers;
}

py::dict algorithms_by_float_dtype() {
  py::dict table;
  for (const DType dtype : detail::kFloatDTypes) {
    py::list algorithms;
    for (const Algorithm algorithm : detail::kAlgorithms) {
      if (detail::can_draw(algorithm, dtype)) algorithms.append(detail::algorithm_name(algorithm));
    }
    table[py::str(name_of(dtype))] = py::tuple(algorithms);
  }
  return table;
}

}  // namespace

void export_tables(py::module_& module) {
  module.attr("float_dtypes") = algorithms_by_float_dtype();
  module.attr("saturating_dtypes") = py::tuple(numbers_by_name(kSaturatingDTypes, name_of));
  module.attr("families") = numbers_by_name(detail::kFamilies, detail::family_name);
  module.attr("distribution_numbers") = distribution_numbers();
  module.attr("scaling_modes") = numbers_by_name(detail::kScalingModes, detail::mode_name);
  module.attr("scaling_bases") = numbers_by_name(detail::kScalingBases, detail::base_name);
}

}  // namespace shardinit::python
