#pragma once

#include <pybind11/pybind11.h>

namespace shardinit::python {

/// Adds `fill` and `fill_batch`.
void export_fills(pybind11::module_& module);

}  // namespace shardinit::python
