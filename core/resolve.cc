// From a user's distribution to a resolved one: validation and fans.

#include "core/resolve.h"

#include <cmath>
#include <limits>

#include "core/dtypes.h"
#include "core/float_mode.h"
#include "core/refuse.h"
#include "core/rounding.h"

namespace shardinit::detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The standard deviation of a standard normal cut at two sigma.
constexpr double kStdWithinTwoSigma = 0.87962566103423978;

// Setting up a string_view for the message would take longer than the check.
void check_finite(const char* name, double value) {
  if (!std::isfinite(static_cast<float>(value)))
    refuse(name, " must be finite in float32, not ", value);
}

void check_not_negative(const char* name, double value) {
  check_finite(name, value);
  if (value < 0) refuse(name, " must not be negative, but is ", value);
}

ResolvedDistribution standard_form_of(const Bits& /*bits*/) { return {Family::kBits}; }
ResolvedDistribution standard_form_of(const Constant& d) {
  return {.family = Family::kConstant, .shift = d.value};
}
ResolvedDistribution standard_form_of(const Uniform& d) {
  return {Family::kUniform, d.low, d.high};
}
ResolvedDistribution standard_form_of(const Normal& d) {
  return {Family::kNormal, -kInfinity, kInfinity, d.std, d.mean};
}
ResolvedDistribution standard_form_of(const TruncatedNormal& d) {
  return {Family::kTruncatedNormal, d.lower, d.upper, d.std, d.mean};
}

/// The distribution before its factor, which needs a shape.
ResolvedDistribution standard_form_of(const VarianceScaling& d) {
  check_not_negative("scale", d.scale);
  switch (d.distribution) {
    case VarianceScaling::Base::kTruncatedNormal:
      return standard_form_of(TruncatedNormal{});
    case VarianceScaling::Base::kNormal:
      return standard_form_of(Normal{});
    case VarianceScaling::Base::kUniform:
      return standard_form_of(Uniform{-1, 1});
  }
  refuse("unknown variance-scaling distribution number ", static_cast<int>(d.distribution));
}

ResolvedDistribution checked_form_of(const Distribution& distribution) {
  const ResolvedDistribution resolved =
      std::visit([](const auto& d) { return standard_form_of(d); }, distribution);
  validate(resolved);
  return resolved;
}

double size_along(std::string_view name, const Shape& axes, const Shape& shape) {
  const auto rank = static_cast<std::int64_t>(shape.size());
  double size = 1;
  for (const std::int64_t axis : axes) {
    if (axis < -rank || axis >= rank) {
      refuse(name, " ", axis, " is out of range for global shape ", shape,
             ": variance scaling needs two dimensions, or explicit axes");
    }
    size *= static_cast<double>(shape[static_cast<std::size_t>(axis < 0 ? axis + rank : axis)]);
  }
  return size;
}

double variance_of(const VarianceScaling& d, const Shape& shape) {
  const double inputs = size_along("in_axis", d.in_axis, shape);
  const double outputs = size_along("out_axis", d.out_axis, shape);
  const double batch = size_along("batch_axis", d.batch_axis, shape);
  const auto count = static_cast<double>(element_count(shape));
  if (count == 0) return 0;
  const double receptive_field = count / inputs / outputs / batch;
  const double fan_in = inputs * receptive_field;
  const double fan_out = outputs * receptive_field;
  switch (d.mode) {
    case VarianceScaling::Mode::kFanIn:
      return d.scale / fan_in;
    case VarianceScaling::Mode::kFanOut:
      return d.scale / fan_out;
    case VarianceScaling::Mode::kFanAvg:
      return d.scale / ((fan_in + fan_out) / 2);
    case VarianceScaling::Mode::kFanGeoAvg:
      return d.scale / std::sqrt(fan_in * fan_out);
  }
  refuse("unknown variance-scaling mode number ", static_cast<int>(d.mode));
}

/// The factor that gives a family's standard variable this variance, with `round` after each step.
template <class Round>
double factor_for(double variance, Family family, Round round) {
  variance = round(variance);
  if (family == Family::kUniform) return round(std::sqrt(round(3 * variance)));
  const double deviation = round(std::sqrt(variance));
  return family == Family::kNormal ? deviation : round(deviation / round(kStdWithinTwoSigma));
}

}  // namespace

void validate(const ResolvedDistribution& resolved) {
  switch (resolved.family) {
    case Family::kBits:
      return;
    case Family::kConstant:
      if (std::isnan(resolved.shift)) refuse("value must be a number, not nan");
      if (!std::isinf(resolved.shift)) check_finite("value", resolved.shift);
      return;
    case Family::kUniform:
      check_finite("low", resolved.lower);
      check_finite("high", resolved.upper);
      if (resolved.lower > resolved.upper)
        refuse("low ", resolved.lower, " is above high ", resolved.upper);
      check_not_negative("scale", resolved.scale);
      check_finite("the scaled low", resolved.lower * resolved.scale + resolved.shift);
      check_finite("the scaled high", resolved.upper * resolved.scale + resolved.shift);
      return;
    case Family::kTruncatedNormal:
      if (!(resolved.lower < resolved.upper))
        refuse("lower ", resolved.lower, " must be below upper ", resolved.upper);
      if (resolved.lower > 10 || resolved.upper < -10) {
        refuse("the interval from lower ", resolved.lower, " to upper ", resolved.upper,
               " lies more than 10 sigma from the mean, beyond float32's reach");
      }
      [[fallthrough]];
    case Family::kNormal:
      check_finite("mean", resolved.shift);
      check_not_negative("std", resolved.scale);
      return;
  }
  refuse("unknown distribution family number ", static_cast<int>(resolved.family));
}

ResolvedDistribution resolve(const Distribution& distribution, const Shape& global_shape,
                             DType dtype, Algorithm algorithm) {
  const StandardFloatMode mode;
  ResolvedDistribution resolved = checked_form_of(distribution);
  if (const auto* scaling = std::get_if<VarianceScaling>(&distribution)) {
    const bool as_jax = algorithm == Algorithm::kThreefry && is_float(dtype);
    resolved.scale = factor_for(variance_of(*scaling, global_shape), resolved.family,
                                [&](double x) { return as_jax ? flushed(nearest(x, dtype)) : x; });
  }
  return resolved;
}

}  // namespace shardinit::detail

void shardinit::validate(const Distribution& distribution) {
  const detail::StandardFloatMode mode;
  detail::checked_form_of(distribution);
}
