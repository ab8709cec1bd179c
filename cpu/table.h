#pragma once

// The table of a draw that has codes (core/threefry/codes.h): its stored elements, by code.

#include <cstddef>
#include <cstring>
#include <vector>

#include "core/threefry/codes.h"
#include "cpu/kernels.h"

namespace shardinit::cpu {

/// Empty if the spec has no codes, or if so few elements would not repay a table.
[[nodiscard]] std::vector<std::byte> table_for(const detail::KernelSpec& spec,
                                               std::int64_t elements, InstructionSet set);

/// Calls `visitor` with a spec's Codes, and its element size as a std::integral_constant.
template <class Visitor>
auto visit_table(const detail::KernelSpec& spec, Visitor visitor) {
  return detail::visit_among<detail::kCodedDTypes>(drawn_dtype(spec), [&](auto drawn) {
    return detail::visit_among<detail::kFloatDTypes>(spec.dtype, [&](auto stored) {
      return visitor(detail::Codes<decltype(drawn)::value>{},
                     std::integral_constant<std::int64_t, size_of(decltype(stored)::value)>{});
    });
  });
}

/// Looks words up one by one. `count` is a multiple of 4.
template <class Codes, std::int64_t kSize>
SHARDINIT_PORTABLE void look_up_each(const std::byte* table, const std::uint32_t* words,
                                     std::int64_t count, std::byte* out) {
  for (std::int64_t done = 0; done < count; done += detail::kQuad) {
    SHARDINIT_UNROLL
    for (std::int64_t i = done; i < done + detail::kQuad; ++i)
      std::memcpy(out + i * kSize, table + Codes::of(words[i]) * kSize, kSize);
  }
}

}  // namespace shardinit::cpu
