#pragma once

#include <cstdint>
#include <vector>

#include "shardinit/export.h"

namespace shardinit {

/// One number for each dimension, outermost first: sizes, offsets or strides.
using Shape = std::vector<std::int64_t>;

inline constexpr int kMaxRank = 16;

/// The number of elements. Throws for a negative size, a rank above 16 or a count above 2^63 - 1.
[[nodiscard]] SHARDINIT_EXPORT std::int64_t element_count(const Shape& shape);

}  // namespace shardinit
