#pragma once

#include <pybind11/pybind11.h>

namespace shardinit::python {

void export_summaries(pybind11::module_& module);

}  // namespace shardinit::python
