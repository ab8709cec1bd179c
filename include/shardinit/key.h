#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "shardinit/export.h"

namespace shardinit {

/// Two 32-bit words that select a stream of values. They are those of JAX's default key.
struct Key {
  std::array<std::uint32_t, 2> words{};

  /// The child key number `n`, equal to `jax.random.fold_in`. Throws unless 0 <= n < 2^32.
  [[nodiscard]] SHARDINIT_EXPORT Key fold_in(std::int64_t n) const;

  /// The child key for a UTF-8 name, such as "layers.0.wq".
  [[nodiscard]] SHARDINIT_EXPORT Key fold_in(std::string_view name) const;

  friend bool operator==(const Key&, const Key&) = default;
};

/// The key of a seed: its high word, then its low word.
[[nodiscard]] constexpr Key key(std::uint64_t seed) {
  return {{static_cast<std::uint32_t>(seed >> 32), static_cast<std::uint32_t>(seed)}};
}

}  // namespace shardinit
