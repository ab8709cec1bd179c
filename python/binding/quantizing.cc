#include "python/binding/quantizing.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "core/refuse.h"
#include "cpu/dispatch.h"
#include "cpu/quantize.h"
#include "python/binding/arrays.h"

namespace shardinit::python {
namespace {

namespace py = pybind11;
using cpu::ElementFormat;
using cpu::ScaleFormat;
using detail::refuse;
using Bytes = py::array_t<std::uint8_t, py::array::c_style>;

ElementFormat element_named(std::string_view name) {
  if (name == "e4m3") return ElementFormat::kE4m3;
  if (name == "e2m1") return ElementFormat::kE2m1;
  if (name == "int4") return ElementFormat::kInt4;
  refuse("no format of elements is called '", name, "'");
}

/// By the names of PyTorch's dtypes.
ScaleFormat scale_named(std::string_view name) {
  if (name == "float32") return ScaleFormat::kFloat32;
  if (name == "bfloat16") return ScaleFormat::kBfloat16;
  if (name == "float16") return ScaleFormat::kFloat16;
  if (name == "float8_e4m3fn") return ScaleFormat::kE4m3;
  if (name == "float8_e8m0fnu") return ScaleFormat::kE8m0;
  refuse("no format of scales is called '", name, "'");
}

cpu::Matrix to_matrix(py::handle array) {
  const auto [view, on_gpu] = to_output(array);
  if (on_gpu || view.shape.size() != 2) refuse("only a matrix on the CPU can be quantized");
  const cpu::Matrix matrix{view.data, view.dtype, view.shape[0], view.shape[1]};
  const auto size = static_cast<std::int64_t>(size_of(view.dtype));
  const Shape& strides = view.byte_strides;
  const bool is_row_major = strides.empty() || matrix.rows * matrix.columns == 0 ||
                            ((matrix.rows == 1 || strides[0] == matrix.columns * size) &&
                             (matrix.columns == 1 || strides[1] == size));
  if (!is_row_major) refuse("only a contiguous matrix can be quantized");
  return matrix;
}

/// `empty` gives the memory for the codes, and for the scales: a NumPy array of so many bytes.
std::optional<std::pair<Bytes, Bytes>> quantize(py::handle array, std::string_view element,
                                                std::optional<std::string_view> scale,
                                                std::array<std::int64_t, 2> block,
                                                float tensor_scale, bool transposes,
                                                const py::function& empty) {
  const cpu::Matrix matrix = to_matrix(array);
  cpu::Quantization how{element_named(element), {}, block[0], block[1], tensor_scale, transposes};
  if (scale) how.scale = scale_named(*scale);
  const cpu::QuantizedSizes sizes = cpu::quantized_sizes(matrix, how);
  Bytes codes = empty(sizes.code_bytes);
  Bytes scales = empty(sizes.scale_bytes);
  if (codes.size() != sizes.code_bytes || scales.size() != sizes.scale_bytes)
    refuse("`empty` must give as many bytes as it is asked for");
  auto* const code_data = reinterpret_cast<std::byte*>(codes.mutable_data());
  auto* const scale_data = reinterpret_cast<std::byte*>(scales.mutable_data());
  {
    const py::gil_scoped_release unlocked;
    if (!cpu::quantize(matrix, how, code_data, scale_data, cpu::chosen_instruction_set()))
      return std::nullopt;
  }
  return std::pair{codes, scales};
}

float greatest_magnitude(py::handle array) {
  const cpu::Matrix matrix = to_matrix(array);
  const py::gil_scoped_release unlocked;
  return cpu::greatest_magnitude(matrix, cpu::chosen_instruction_set());
}

}  // namespace

void export_quantizing(py::module_& module) {
  module.def("quantize", quantize);
  module.def("greatest_magnitude", greatest_magnitude);
}

}  // namespace shardinit::python
