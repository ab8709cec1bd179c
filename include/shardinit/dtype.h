#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include "shardinit/export.h"

namespace shardinit {

/// The type of an output's elements. `Bits` fills kUint32; every other distribution, the floats.
enum class DType { kFloat32, kBfloat16, kFloat16, kFloat64, kUint32, kFloat8E4m3fn, kFloat8E5m2 };

/// The bytes in one element.
[[nodiscard]] constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4m3fn:
    case DType::kFloat8E5m2:
      return 1;
    case DType::kBfloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kUint32:
      return 4;
    case DType::kFloat64:
      return 8;
  }
  return 4;  // A number that is no dtype, which every fill refuses.
}

/// NumPy's name for the type, such as "bfloat16".
[[nodiscard]] SHARDINIT_EXPORT std::string_view name_of(DType dtype);

/// The inverse of `name_of`. Throws for a type that the library cannot fill.
[[nodiscard]] SHARDINIT_EXPORT DType dtype_named(std::string_view name);

/// The element types that C++20 has a name for.
template <class T>
concept Element =
    std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, std::uint32_t>;

template <Element T>
inline constexpr DType kDTypeOf = std::same_as<T, float>    ? DType::kFloat32
                                  : std::same_as<T, double> ? DType::kFloat64
                                                            : DType::kUint32;

}  // namespace shardinit
