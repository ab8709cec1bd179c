#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "shardinit/export.h"
#include "shardinit/mesh.h"
#include "shardinit/parameter.h"
#include "shardinit/shape.h"

namespace shardinit {

/// Several parameters in one buffer, each with the values that it has alone. A rank's buffer is its
/// shards of the parts, joined along `axis`. The parts agree in every other dimension, and in how
/// it is split. Their `only_on` names the same axes, at any indices: a rank joins those that it
/// holds.
struct Fused {
  std::vector<Parameter> parts;
  std::int64_t axis = 0;  ///< A negative one counts from the end.

  /// If set, each whole part is this many equal groups along `axis`, and the buffer has the first
  /// group of every part, then the second, and so on. A rank must own whole groups, with no
  /// padding among them. Megatron's QKV weight has a group for each key-value head.
  std::int64_t groups = 0;

  /// Splits the joined tensor again, as FSDP2 does. No part may use these mesh axes too.
  Partition partition = Partition();
};

/// A flat partition, as ZeRO and FSDP1 hold. A rank's shards of the parts are flattened and put end
/// to end, and that vector is cut into equal pieces by `partition`. Gaps are zero.
struct Flat {
  std::vector<std::variant<Parameter, Fused>> parts;

  /// Of that one dimension, as `{{"data"}}`. No part may use these mesh axes too.
  Partition partition = Partition();

  /// Each part of which the rank has elements starts at a multiple of this many.
  std::int64_t part_alignment = 1;

  /// The vector is padded to the next multiple of both this and the number of pieces.
  std::int64_t total_alignment = 1;
};

/// What one buffer of a model holds.
using Weight = std::variant<Parameter, Fused, Flat>;

/// The shape of the buffer that `rank` needs, with any padding; `{0}` if it holds none of it.
[[nodiscard]] SHARDINIT_EXPORT Shape local_shape(const Weight& weight, const Mesh& mesh,
                                                 std::int64_t rank);

/// The number of elements in that buffer.
[[nodiscard]] inline std::int64_t local_size(const Weight& weight, const Mesh& mesh,
                                             std::int64_t rank) {
  return element_count(local_shape(weight, mesh, rank));
}

}  // namespace shardinit
