#pragma once

#include <cstdint>

#include "core/plan.h"
#include "core/portable.h"

namespace shardinit::detail {

/// A plan as a back end takes it. Under JAX the keys and the shard's position are results of the
/// running program, so they are read where they lie: on a GPU, by the kernel, and the host never
/// waits.
struct BoundPlan {
  Plan plan;
  const std::uint32_t* keys = nullptr;    ///< If set, replaces the plan's: two words for each copy.
  const std::uint32_t* origin = nullptr;  ///< If set, adds to the first index: low word, high word.
  std::int64_t copies = 1;                ///< The layout repeats in memory, once for each key.
  std::int64_t copy_stride = 0;           ///< If set, the bytes between copies; else they abut.

  /// All devices run one program, so one that holds no part of a draw gets an origin past 2^63.
  [[nodiscard]] SHARDINIT_PORTABLE bool is_elsewhere() const {
    return origin != nullptr && origin[1] >> 31 != 0;
  }

  [[nodiscard]] SHARDINIT_PORTABLE Key key_of(std::int64_t copy) const {
    return keys == nullptr ? plan.key : Key{{keys[2 * copy], keys[2 * copy + 1]}};
  }

  [[nodiscard]] SHARDINIT_PORTABLE std::uint64_t first_index() const {
    return plan.layout.first_index +
           (origin == nullptr ? 0 : origin[0] | std::uint64_t{origin[1]} << 32);
  }

  [[nodiscard]] SHARDINIT_PORTABLE std::int64_t bytes_in_copy() const {
    return plan.layout.count * size_of(plan.spec.dtype);
  }

  [[nodiscard]] SHARDINIT_PORTABLE std::int64_t offset_of(std::int64_t copy) const {
    return copy * (copy_stride == 0 ? bytes_in_copy() : copy_stride);
  }
};

}  // namespace shardinit::detail
