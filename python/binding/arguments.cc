#include "python/binding/arguments.h"

#include <string>

#include "core/refuse.h"

namespace shardinit::python {
namespace {

namespace py = pybind11;

/// A NumPy array has __index__ at every rank, but is one integer only at rank 0.
bool is_one_integer(py::handle value) {
  if (PyIndex_Check(value.ptr()) == 0) return false;
  return PySequence_Check(value.ptr()) == 0 ||
         py::getattr(value, "ndim", py::none()).equal(py::int_(0));
}

[[noreturn]] void refuse_type(std::string_view name, py::handle value) {
  throw py::type_error(std::string(name) + " must be given as integers, not " +
                       std::string(py::repr(value)));
}

}  // namespace

std::int64_t to_integer(py::handle number, std::string_view name) {
  if (!is_one_integer(number)) refuse_type(name, number);
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (overflow != 0) detail::refuse(name, " overflows 64 bits: ", std::string(py::repr(number)));
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

Shape to_shape(py::handle sizes, std::string_view name) {
  if (is_one_integer(sizes)) return {to_integer(sizes, name)};
  if (PySequence_Check(sizes.ptr()) == 0) refuse_type(name, sizes);
  Shape shape;
  for (const py::handle size : sizes) shape.push_back(to_integer(size, name));
  return shape;
}

Shard to_shard(const Shape& out_shape, py::handle global_shape, py::handle offset,
               py::handle step) {
  if (global_shape.is_none()) {
    if (!offset.is_none())
      detail::refuse("offset needs global_shape, the shape of the array that out is part of");
    return Shard::whole(out_shape);
  }
  Shape global = to_shape(global_shape, "global_shape");
  if (is_one_integer(offset) && !step.is_none()) {
    return Shard::strided(std::move(global), to_integer(offset, "offset"), out_shape,
                          to_shape(step, "step"));
  }
  if (is_one_integer(offset))
    return Shard::flat(std::move(global), to_integer(offset, "offset"), element_count(out_shape));
  Shape start = offset.is_none() ? Shape(global.size(), 0) : to_shape(offset, "offset");
  return Shard::block(std::move(global), std::move(start), out_shape,
                      step.is_none() ? Shape() : to_shape(step, "step"));
}

}  // namespace shardinit::python
