#pragma once

// In a 16-bit dtype, a value of `threefry` depends on only as many bits of its word as the mantissa
// has. Those bits are its code. A table with the value of each code, made by the transform and any
// finish, then takes their place.

#include <cstdint>

#include "core/kernel_list.h"
#include "core/portable.h"

namespace shardinit::detail {

/// Whether the formula has codes where it draws in this dtype.
constexpr bool has_codes(Formula formula, DType drawn) {
  return algorithm_of(formula) == Algorithm::kThreefry && size_of(drawn) == 2;
}

/// The dtype that a spec of `threefry` draws in.
constexpr DType drawn_dtype(const KernelSpec& spec) {
  return spec.finish ? spec.finish->working : spec.dtype;
}

/// Where `jax_unit` takes its mantissa from.
template <DType kDrawn>
struct Codes {
  static constexpr int kShift = kDrawn == DType::kBfloat16 ? 1 : 6;
  static constexpr unsigned kCount = kDrawn == DType::kBfloat16 ? 128 : 1024;

  static SHARDINIT_PORTABLE unsigned of(std::uint32_t word) {
    return word >> kShift & (kCount - 1);
  }
  static SHARDINIT_PORTABLE std::uint32_t word_with(unsigned code) { return code << kShift; }
};

constexpr bool is_16_bit(DType dtype) { return size_of(dtype) == 2; }

inline constexpr auto kCodedDTypes = filter_list<kDTypes, is_16_bit>();

}  // namespace shardinit::detail
