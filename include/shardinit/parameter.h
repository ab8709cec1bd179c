#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardinit/distribution.h"
#include "shardinit/export.h"
#include "shardinit/mesh.h"
#include "shardinit/shape.h"
#include "shardinit/shard.h"

namespace shardinit {

/// One tensor of a model. Its key is the model's key with `name` folded in.
struct Parameter {
  std::string name;
  Shape global_shape;
  Distribution distribution = Distribution();
  Partition partition = Partition();  ///< Empty means replicated.

  /// The ranks that hold it are at all of these positions. The others have an empty buffer.
  std::vector<MeshPosition> only_on = std::vector<MeshPosition>();

  /// A larger shape for the partition to cut, as for a padded vocabulary. The padding is zero, and
  /// the real elements and the fans are those of `global_shape`.
  Shape padded_shape = Shape();

  /// The name of the parameter whose values this one has. That one must be in the model too, on any
  /// rank, with the same global shape. `distribution` may be left out.
  std::string tied_to = std::string();

  /// The elements that `rank` owns, without any padding. `local_size` gives its buffer's size.
  [[nodiscard]] SHARDINIT_EXPORT Shard shard(const Mesh& mesh, std::int64_t rank) const;
};

}  // namespace shardinit
