#pragma once

// From Python's arguments to the library's types.

#include <pybind11/pybind11.h>

#include <cstdint>
#include <string_view>

#include "shardinit/shard.h"

namespace shardinit::python {

/// `name` is the argument's, for the error message.
[[nodiscard]] std::int64_t to_integer(pybind11::handle number, std::string_view name);

/// A sequence of integers, or one integer.
[[nodiscard]] Shape to_shape(pybind11::handle sizes, std::string_view name);

/// The shard that `shardinit.fill` means by these arguments, each of which may be None. One
/// integer as the offset, with a step, means a strided shard.
[[nodiscard]] Shard to_shard(const Shape& out_shape, pybind11::handle global_shape,
                             pybind11::handle offset, pybind11::handle step);

}  // namespace shardinit::python
