#pragma once

#include <pybind11/pybind11.h>

namespace shardinit::python {

/// Gives the module the functions that quantize a checkpoint's matrices.
void export_quantizing(pybind11::module_& module);

}  // namespace shardinit::python
