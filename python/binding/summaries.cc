#include "python/binding/summaries.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstring>
#include <string>
#include <tuple>
#include <vector>

#include "core/refuse.h"
#include "cpu/summary.h"

namespace shardinit::python {
namespace {

namespace py = pybind11;

/// `array` has the bits of `dtype`. Only the indices matter, so the global shape is any that fits.
ShardSummary summarize(const py::array& array, std::string dtype, std::int64_t first, Shape steps) {
  if (cpu::size_of_summarized(dtype) != array.itemsize())
    detail::refuse("the array does not have elements of ", dtype);
  const auto rank = array.ndim();
  const ConstView values(array.data(), std::move(dtype), Shape(array.shape(), array.shape() + rank),
                         Shape(array.strides(), array.strides() + rank));
  const Shard shard = Shard::strided({INT64_MAX}, first, values.shape, std::move(steps));
  const py::gil_scoped_release unlocked;
  return cpu::summarize(values, shard);
}

/// A digest needs only the checksum.
using Described = std::tuple<std::string, std::string, Shape, std::uint64_t>;

TensorSummary to_tensor(const Described& described) {
  const auto& [name, dtype, shape, checksum] = described;
  TensorSummary tensor{name, dtype, shape, {}};
  tensor.summary.count = element_count(shape);
  tensor.summary.checksum = checksum;
  return tensor;
}

py::bytes to_bytes(const ShardSummary& summary) {
  return {reinterpret_cast<const char*>(&summary), sizeof summary};
}

ShardSummary from_bytes(const py::bytes& state) {
  const std::string_view bytes = state;
  if (bytes.size() != sizeof(ShardSummary)) detail::refuse("the ranks run different releases");
  ShardSummary summary;
  std::memcpy(&summary, bytes.data(), sizeof summary);
  return summary;
}

}  // namespace

void export_summaries(py::module_& module) {
  py::class_<ShardSummary>(module, "ShardSummary")
      .def(py::init<>())
      .def_readonly("count", &ShardSummary::count)
      .def_readonly("zeros", &ShardSummary::zeros)
      .def_readonly("nonfinite", &ShardSummary::nonfinite)
      .def_readonly("mean", &ShardSummary::mean)
      .def_readonly("variance", &ShardSummary::variance)
      .def_readonly("min", &ShardSummary::min)
      .def_readonly("max", &ShardSummary::max)
      .def_readwrite("checksum", &ShardSummary::checksum)
      .def_property_readonly("exponent", [](const ShardSummary& s) { return s.histogram.exponent; })
      .def_property_readonly("counts", [](const ShardSummary& s) { return s.histogram.counts; })
      .def("add", [](ShardSummary& total, const ShardSummary& other) { total += other; })
      .def(py::pickle(&to_bytes, &from_bytes));
  module.def("summarize", summarize);
  module.def("can_summarize",
             [](std::string_view dtype) { return cpu::size_of_summarized(dtype) > 0; });
  module.def("tensor_digest", [](const Described& tensor) { return digest(to_tensor(tensor)); });
  module.def("model_digest", [](const std::vector<Described>& model) {
    std::vector<TensorSummary> tensors;
    tensors.reserve(model.size());
    for (const Described& tensor : model) tensors.push_back(to_tensor(tensor));
    return digest(tensors);
  });
}

}  // namespace shardinit::python
