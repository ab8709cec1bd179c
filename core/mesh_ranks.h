#pragma once

// Where a rank lies on a mesh. These throw for an invalid mesh, rank or name.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "shardinit/mesh.h"
#include "shardinit/shape.h"

namespace shardinit::detail {

/// The position of `rank` along each axis of the mesh.
[[nodiscard]] Shape coordinates_of(const Mesh& mesh, std::int64_t rank);

/// The number of the axis called `name`. `argument` is what named it, for the message.
[[nodiscard]] std::size_t axis_named(const Mesh& mesh, std::string_view name,
                                     std::string_view argument);

}  // namespace shardinit::detail
