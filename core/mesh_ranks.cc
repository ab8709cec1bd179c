#include "core/mesh_ranks.h"

#include <algorithm>

#include "core/refuse.h"

namespace shardinit::detail {

Shape coordinates_of(const Mesh& mesh, std::int64_t rank) {
  Shape sizes;
  for (const MeshAxis& axis : mesh) {
    if (axis.size < 1)
      refuse("mesh axis '", axis.name, "' has size ", axis.size, "; it must be positive");
    if (std::ranges::count(mesh, axis.name, &MeshAxis::name) > 1) {
      refuse("the mesh has two axes named '", axis.name, "'");
    }
    sizes.push_back(axis.size);
  }
  if (rank < 0 || rank >= element_count(sizes))
    refuse("rank ", rank, " is outside a mesh of shape ", sizes);
  Shape coordinates(mesh.size());
  for (std::size_t a = mesh.size(); a-- > 0;) {
    coordinates[a] = rank % sizes[a];
    rank /= sizes[a];
  }
  return coordinates;
}

std::size_t axis_named(const Mesh& mesh, std::string_view name, std::string_view argument) {
  const auto axis = std::ranges::find(mesh, name, &MeshAxis::name);
  if (axis == mesh.end()) refuse(argument, " names '", name, "', which is not an axis of the mesh");
  return static_cast<std::size_t>(axis - mesh.begin());
}

}  // namespace shardinit::detail
