#pragma once

#include <string_view>

#include "shardinit/export.h"

namespace shardinit {

/// How a key and an index become a value. An algorithm's values never change.
enum class Algorithm {
  kPhilox,    ///< The fastest and most accurate numbers.
  kThreefry,  ///< JAX's own numbers.
};

/// The algorithm called "philox" or "threefry". Throws for any other name.
[[nodiscard]] SHARDINIT_EXPORT Algorithm algorithm_named(std::string_view name);

}  // namespace shardinit
