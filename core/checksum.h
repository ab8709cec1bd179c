#pragma once

// The one hash that every digest is made of. It is frozen, and docs/values.md defines it.

#include <cstdint>

#include "core/portable.h"

namespace shardinit::detail {

/// What an index gives to its element's hash. The next index adds `kIndexStep` to it.
inline constexpr std::uint64_t kIndexStep = 0x9e3779b97f4a7c15U;
constexpr std::uint64_t salt_of(std::uint64_t index) { return (index + 1) * kIndexStep; }

/// SplitMix64's mixing is one to one, so other bits at one index always give another hash.
SHARDINIT_PORTABLE std::uint64_t element_hash(std::uint64_t salt, std::uint64_t bits) {
  std::uint64_t z = salt ^ bits;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
  return z ^ (z >> 31);
}

}  // namespace shardinit::detail
