#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardinit {

struct MeshAxis {
  std::string name;
  std::int64_t size = 1;
};

/// A grid of ranks, numbered in row-major order: `{{"data", 2}, {"model", 4}}` has ranks 0 to 7.
using Mesh = std::vector<MeshAxis>;

/// For each leading dimension of a tensor, the mesh axes that split it, outermost first:
/// `{{}, {"model"}}` splits the columns. The tensor is replicated over the axes not named.
using Partition = std::vector<std::vector<std::string>>;

/// The ranks at one index of an axis: `{"pipeline", 0}` is the first stage.
struct MeshPosition {
  std::string axis;
  std::int64_t index = 0;

  friend bool operator==(const MeshPosition&, const MeshPosition&) = default;
};

}  // namespace shardinit
