#include "core/value_range.h"

#include <algorithm>
#include <cmath>

#include "core/dtypes.h"
#include "core/rounding.h"

namespace shardinit::detail {
namespace {

/// The least mass of a word, 2^-33, lies at 6.34 sigma. JAX's normal ends at 5.42.
constexpr double kNormalReach = 7;

/// Bounds may lie far out in a tail, but the least mass that float32 holds lies at 14.1 sigma.
constexpr double kTruncatedNormalReach = 16;

/// The least size of `n * slope + intercept` for an integer n, unless that is zero. Each of the
/// two floats is a multiple of its last bit, and so is the sum of the smaller of those.
double least_on_line(double slope, double intercept) {
  const auto size = [](double x) { return x == 0 ? HUGE_VAL : std::abs(x); };
  return std::min(size(slope), size(intercept)) * 0x1p-25;
}

/// A standard normal is never smaller in size than the variable of its quantile function.
ValueRange normal_range(double reach, double least_variable) {
  return {-reach, reach, least_variable};
}

/// `n * slope + intercept`, for an integer n from 0 to `count`.
ValueRange uniform_range(Line line, double count, DType dtype) {
  ValueRange range = ValueRange{0, count, 1}.after(line, dtype);
  range.least = least_on_line(line.slope, line.intercept);
  return range;
}

/// JAX's unit variable is a multiple of 2^-23, and at most 1.
ValueRange jax_unit_range(Line line, DType dtype) {
  ValueRange range = ValueRange{0, 1, 1}.after(line, dtype);
  range.least = least_on_line(line.slope * 0x1p-23, line.intercept);
  return range;
}

}  // namespace

double ValueRange::reach() const { return std::max(std::abs(low), std::abs(high)); }

bool ValueRange::lies_in(DType dtype) const {
  const double largest = info_of(dtype).format.largest;
  return low >= -largest && high <= largest;
}

ValueRange ValueRange::after(Line line, DType dtype) const {
  if (line.slope == 1 && line.intercept == 0) return *this;
  const double slope = line.slope;
  const double intercept = line.intercept;
  // More than three roundings can move a value, counted from the size of the operands.
  const double error = is_narrow(dtype) ? 0x1p-6 : 0x1p-21;
  const double slack = (reach() * std::abs(slope) + std::abs(intercept)) * error +
                       info_of(dtype).format.least_normal;
  const double from_low = low * slope + intercept;
  const double from_high = high * slope + intercept;
  // A product that nearly cancels the intercept has 48 bits, and their sum is a multiple of its
  // last. A result that rounds to a subnormal of the dtype loses less than half, or all.
  const double smallest = intercept == 0 ? least * std::abs(slope) : std::abs(intercept) * 0x1p-49;
  return {std::min(from_low, from_high) - slack, std::max(from_low, from_high) + slack,
          smallest / 2};
}

ValueRange ValueRange::rounded_to(DType dtype) const {
  return {round_down(low, dtype), round_up(high, dtype), least / 2};
}

ValueRange ValueRange::clamped(double min, double max) const {
  // JAX's bounds cross where its interval holds no value, and then the upper one wins.
  const auto clamp = [&](double x) { return std::min(std::max(x, min), max); };
  ValueRange range{clamp(low), clamp(high), least};
  for (const double bound : {min, max}) {
    if (bound != 0) range.least = std::min(range.least, std::abs(bound));
  }
  return range;
}

ValueRange range_of(const KernelSpec& spec) {
  constexpr DType kSingle = DType::kFloat32;
  const Coefficients& c = spec.coefficients;
  const auto bounded = [&](const ValueRange& range) { return range.clamped(c.min, c.max); };
  ValueRange range{-HUGE_VAL, HUGE_VAL, 0};
  switch (spec.formula) {
    case Formula::kPhiloxBits:
    case Formula::kThreefryBits:
      break;
    case Formula::kConstant: {
      const double value = c.outer.intercept;
      range = {value, value, value == 0 ? HUGE_VAL : std::abs(value)};
      break;
    }
    case Formula::kUniform:
      range = bounded(uniform_range(c.inner, 0x1p31, kSingle));
      break;
    case Formula::kRescaledUniform:
      range = bounded(uniform_range(c.inner, 0x1p31, kSingle).after(c.rescale, kSingle));
      break;
    case Formula::kNormal:
      range = bounded(normal_range(kNormalReach, 0x1p-32).after(c.outer, kSingle));
      break;
    case Formula::kCentralNormal:
      range = normal_range(kNormalReach, least_on_line(c.inner.slope, c.inner.intercept));
      range = bounded(range.after(c.outer, kSingle));
      break;
    case Formula::kGeneralNormal:
      // The variable is the difference of two masses, of which one is above a quarter.
      range = normal_range(kTruncatedNormalReach, 0x1p-27);
      range = bounded(range.after(c.outer, kSingle).after(c.rescale, kSingle));
      break;
    case Formula::kJaxUniform:
      range = jax_unit_range(c.inner, spec.dtype).after(c.outer, spec.dtype);
      break;
    case Formula::kJaxNormal:
      // JAX's truncated normal can be infinite before it is clipped.
      range = normal_range(c.clamps_body ? HUGE_VAL : kNormalReach,
                           jax_unit_range(c.inner, spec.dtype).least / 2);
      range = bounded(range).after(c.outer, spec.dtype);
      break;
  }
  if (c.flush) range = {std::min(range.low, 0.0), std::max(range.high, 0.0), range.least};
  return range.rounded_to(spec.dtype);
}

}  // namespace shardinit::detail
