#pragma once

#include <cmath>
#include <optional>
#include <string_view>

#include "core/enumerators.h"
#include "shardinit/algorithm.h"
#include "shardinit/dtype.h"

namespace shardinit::detail {

/// The arithmetic that turns a word into a value. docs/values.md defines each.
enum class Formula {
  kPhiloxBits,
  kConstant,
  kUniform,
  kRescaledUniform,  ///< A range too narrow, for its position, for one multiply-add.
  kNormal,           ///< No bound within 9 sigma.
  kCentralNormal,    ///< Both bounds within 2 sigma.
  kGeneralNormal,    ///< Any bounds, mean and std.
  kThreefryBits,
  kJaxUniform,
  kJaxNormal,
};

struct FormulaInfo {
  std::string_view name{};
  Algorithm algorithm = Algorithm::kPhilox;
};

/// Empty for a number that is no formula.
constexpr FormulaInfo info_of(Formula formula) {
  switch (formula) {
    case Formula::kPhiloxBits:
      return {"philox bits", Algorithm::kPhilox};
    case Formula::kConstant:  // It uses no words, and serves both algorithms.
      return {"constant", Algorithm::kPhilox};
    case Formula::kUniform:
      return {"philox uniform", Algorithm::kPhilox};
    case Formula::kRescaledUniform:
      return {"philox rescaled uniform", Algorithm::kPhilox};
    case Formula::kNormal:
      return {"philox normal", Algorithm::kPhilox};
    case Formula::kCentralNormal:
      return {"philox central normal", Algorithm::kPhilox};
    case Formula::kGeneralNormal:
      return {"philox general normal", Algorithm::kPhilox};
    case Formula::kThreefryBits:
      return {"threefry bits", Algorithm::kThreefry};
    case Formula::kJaxUniform:
      return {"threefry uniform", Algorithm::kThreefry};
    case Formula::kJaxNormal:
      return {"threefry normal", Algorithm::kThreefry};
  }
  return {};
}

constexpr std::string_view formula_name(Formula formula) { return info_of(formula).name; }
constexpr Algorithm algorithm_of(Formula formula) { return info_of(formula).algorithm; }

inline constexpr auto kFormulas = list_enumerators<Formula, formula_name>();

/// The map x -> x * slope + intercept.
struct Line {
  float slope = 1;
  float intercept = 0;

  bool operator==(const Line&) const = default;
};

/// The normal's mass below and above a point, as lines in the word read as a signed integer. That
/// integer is small at both ends of the interval, so both masses keep their relative precision.
struct Masses {
  float slope = 0;
  float below[2] = {};  ///< The intercepts for words below 2^31, and for the rest.
  float above[2] = {};

  bool operator==(const Masses&) const = default;
};

/// The numbers in a formula.
struct Coefficients {
  Line inner;  ///< From the word to the uniform variable.
  Line outer;  ///< From the standard variable to the value.
  Line rescale;
  Masses masses;
  float min = 0;  ///< Inclusive bounds, which the dtype can represent.
  float max = 0;
  bool clamps_body = true;   ///< Normals: false if the bounds act in the far tails at most.
  bool reaches_tail = true;  ///< The JAX normal: false if no element needs erf_inv's tail.
  bool flush = false;        ///< The JAX formulas: whether a subnormal can arise, for XLA to flush.

  bool operator==(const Coefficients&) const = default;
};

/// What follows a draw in its kernel, as core/finish.cc arranges it: up to three steps, a clamp,
/// and the rounding to the stored dtype. Each line is a product or a sum, never both, and the
/// defaults change no value.
struct Finish {
  DType working = DType::kFloat32;  ///< The draw and each step are rounded to it.
  Line first{1, -0.0F};
  Line middle{1, -0.0F};  ///< Only where the working dtype is float32.
  Line last{1, -0.0F};

  /// Where the middle step is a division, these correct its product. Elsewhere `reciprocal` is
  /// zero, and `divisor` has the sign of the middle slope, so that the correction keeps a zero's
  /// sign.
  float divisor = 1;
  float reciprocal = 0;

  float min = -HUGE_VALF;  ///< Values of the working dtype, and never zero.
  float max = HUGE_VALF;
  bool has_first = false;
  bool has_middle = false;
  bool has_last = false;
  bool clamps = false;

  [[nodiscard]] bool computes() const { return has_first || has_middle || clamps; }

  bool operator==(const Finish&) const = default;
};

/// All that decides an element's bits, but for its key and index.
struct KernelSpec {
  Formula formula = Formula::kPhiloxBits;
  DType dtype = DType::kUint32;  ///< In memory.
  Coefficients coefficients;
  std::optional<Finish> finish{};

  /// With kThreefryBits, on the CPU alone: each block's first word, in place of the XOR of its two.
  /// JAX's 64-bit draws need both.
  bool takes_first_word = false;

  bool operator==(const KernelSpec&) const = default;
};

/// Every element equal to `value`, rounded to float32 and then to the dtype.
[[nodiscard]] inline KernelSpec constant_spec(double value, DType dtype) {
  KernelSpec spec{Formula::kConstant, dtype, {}};
  spec.coefficients.outer.intercept = static_cast<float>(value);
  return spec;
}

/// Sets the bounds, with the signs of zero that `clamp` relies on.
inline void set_bounds(Coefficients& c, float min, float max) {
  c.min = min == 0 ? 0.0F : min;
  c.max = max == 0 ? -0.0F : max;
}

}  // namespace shardinit::detail
