#pragma once

#include "core/layout.h"

namespace shardinit::detail {

/// The addresses from a layout's lowest byte up to the one after its highest.
struct ByteRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

/// For a layout that is not empty.
[[nodiscard]] ByteRange byte_range(const Layout& layout, std::int64_t element_size);

/// The same without the axes whose strides are multiples of `period`. Modulo that, it still has
/// every byte of the layout.
[[nodiscard]] ByteRange byte_range_modulo(const Layout& layout, std::int64_t element_size,
                                          std::int64_t period);

/// Whether two layouts that are not empty have a byte in common. It is exact, so the columns of one
/// matrix do not overlap.
[[nodiscard]] bool overlap(const Layout& first, std::int64_t first_element_size,
                           const Layout& second, std::int64_t second_element_size);

}  // namespace shardinit::detail
