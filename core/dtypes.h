#pragma once

// The dtype table. Planning, the kernel list, the Python package and the tests all read it.

#include <cfloat>
#include <string>
#include <string_view>

#include "core/enumerators.h"
#include "shardinit/algorithm.h"
#include "shardinit/dtype.h"

namespace shardinit::detail {

/// The values that a float dtype takes.
struct FloatFormat {
  int mantissa_bits = 0;  ///< Without the leading 1.
  float least_normal = 0;
  float largest = 0;
  bool has_infinity = true;
  bool saturates = false;  ///< Whether a draw beyond `largest` gives that, and not an infinity.
};

/// Kernels compute in float32, so a float64 output holds these values too.
inline constexpr FloatFormat kFloat32Format{23, FLT_MIN, FLT_MAX};

struct DTypeInfo {
  std::string_view name{};  ///< NumPy's.
  FloatFormat format{};     ///< Empty for the dtype of raw words.
  bool has_threefry = false;
};

/// Empty for a number that is no dtype.
constexpr DTypeInfo info_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return {"float32", kFloat32Format, /*has_threefry=*/true};
    case DType::kBfloat16:
      return {"bfloat16", {7, FLT_MIN, 0x1.fep127F}, /*has_threefry=*/true};
    case DType::kFloat16:
      return {"float16", {10, 0x1p-14F, 65504}, /*has_threefry=*/true};
    case DType::kFloat64:
      return {"float64", kFloat32Format, /*has_threefry=*/false};
    case DType::kUint32:
      return {"uint32", {}, /*has_threefry=*/true};
    case DType::kFloat8E4m3fn:
      return {"float8_e4m3fn", {3, 0x1p-6F, 448, /*has_infinity=*/false, /*saturates=*/true}};
    case DType::kFloat8E5m2:
      return {"float8_e5m2", {2, 0x1p-14F, 57344, /*has_infinity=*/true, /*saturates=*/true}};
  }
  return {};
}

constexpr std::string_view dtype_name(DType dtype) { return info_of(dtype).name; }
constexpr bool is_float(DType dtype) { return info_of(dtype).format.mantissa_bits > 0; }

/// Whether the dtype is coarser than the float32 that kernels compute in.
constexpr bool is_narrow(DType dtype) { return size_of(dtype) < 4; }

/// Whether the algorithm has random values of this dtype.
constexpr bool can_draw(Algorithm algorithm, DType dtype) {
  return algorithm == Algorithm::kPhilox || info_of(dtype).has_threefry;
}

inline constexpr auto kDTypes = list_enumerators<DType, dtype_name>();
inline constexpr auto kFloatDTypes = filter_list<kDTypes, is_float>();

/// "float32, bfloat16, ... or ...", for messages.
[[nodiscard]] std::string float_dtype_names();

}  // namespace shardinit::detail
