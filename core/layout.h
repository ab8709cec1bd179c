#pragma once

#include <cstddef>
#include <cstdint>

#include "shardinit/shard.h"
#include "shardinit/view.h"

namespace shardinit::detail {

/// One loop over a shard.
struct Axis {
  std::int64_t extent = 1;
  std::uint64_t index_stride = 0;  ///< The step in the global row-major index.
  std::int64_t byte_stride = 0;    ///< The step in the output.

  bool operator==(const Axis&) const = default;
};

/// Where a shard's elements lie, in the global array and in memory, in as few loops as possible.
///
/// The last axis is the run: its index stride is 1, and its extent is 1 where no elements are
/// neighbours. The axis before it counts rows. The others stand in order of falling byte stride.
/// Both of the last two always exist.
struct Layout {
  std::byte* data = nullptr;
  std::uint64_t first_index = 0;
  std::int64_t count = 0;
  int rank = 2;
  Axis axes[kMaxRank + 1];

  [[nodiscard]] constexpr const Axis& run() const { return axes[rank - 1]; }
  [[nodiscard]] constexpr const Axis& rows() const { return axes[rank - 2]; }
};

[[nodiscard]] bool is_row_major(const View& out);

/// The first checks of `plan_layout`, which are all that a row-major output needs. `shape` is the
/// shard's. Returns the number of elements.
std::int64_t check_holds(const View& out, const Shape& shape, bool is_flat);

[[nodiscard]] Layout plan_layout(const View& out, const Shard& shard);

}  // namespace shardinit::detail
