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
/// shards of the parts, joined along `axis`.
struct Fused {
  std::vector<Parameter> parts;
  std::int64_t axis = 0;  ///< A negative one counts from the end.

  /// If set, each whole part is this many equal groups along `axis`, and the buffer has the first
  /// group of every part, then the second, and so on. A rank must own whole groups. Megatron's QKV
  /// weight has a group for each key-value head.
  std::int64_t groups = 0;
};

/// A flat partition, as ZeRO and FSDP1 hold. A rank's shards of the parts are flattened and put end
/// to end, and that vector is cut into equal pieces for the ranks along `split_over`. Gaps are
/// zero.
struct Flat {
  std::vector<std::variant<Parameter, Fused>> parts;

  /// Mesh axes, outermost first. No part may use them too.
  std::vector<std::string> split_over = std::vector<std::string>();

  std::int64_t part_alignment = 1;  ///< Each part starts at a multiple of this many elements.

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
