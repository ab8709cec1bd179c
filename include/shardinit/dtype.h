#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include "shardinit/export.h"

// CUDA's narrow types, by name alone, so that none of its headers is needed.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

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

/// The DType of a C++ type. Specialize it for another library's:
///
///     template <>
///     inline constexpr auto shardinit::kDTypeOf<Eigen::bfloat16> = shardinit::DType::kBfloat16;
template <class T>
inline constexpr auto kDTypeOf = nullptr;

// clang-format off
template <> inline constexpr auto kDTypeOf<float> = DType::kFloat32;
template <> inline constexpr auto kDTypeOf<double> = DType::kFloat64;
template <> inline constexpr auto kDTypeOf<std::uint32_t> = DType::kUint32;
template <> inline constexpr auto kDTypeOf<::__half> = DType::kFloat16;
template <> inline constexpr auto kDTypeOf<::__nv_bfloat16> = DType::kBfloat16;
template <> inline constexpr auto kDTypeOf<::__nv_fp8_e4m3> = DType::kFloat8E4m3fn;
template <> inline constexpr auto kDTypeOf<::__nv_fp8_e5m2> = DType::kFloat8E5m2;

// The compiler's own, which C++23 calls std::float16_t and std::bfloat16_t. nvcc shows its host
// compiler's macros without always knowing the types.
#if defined(__FLT16_MAX__) && !defined(__NVCC__)
template <> inline constexpr auto kDTypeOf<_Float16> = DType::kFloat16;
#endif
#if !defined(__NVCC__) && (defined(__BFLT16_MAX__) || \
    (__clang_major__ >= 17 && (defined(__x86_64__) || defined(__aarch64__))))
template <> inline constexpr auto kDTypeOf<__bf16> = DType::kBfloat16;
#endif
// clang-format on

/// A type that has a DType.
template <class T>
concept Element = std::same_as<decltype(kDTypeOf<T>), const DType>;

}  // namespace shardinit
