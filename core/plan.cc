#include "core/plan.h"

#include <cmath>
#include <string_view>

#include "core/dtypes.h"
#include "core/float_mode.h"
#include "core/names.h"
#include "core/philox/planning.h"
#include "core/refuse.h"
#include "core/rounding.h"
#include "core/threefry/planning.h"

namespace shardinit::detail {

namespace {

void check_constant(double value, DType dtype) {
  const bool is_held = std::isinf(value) ? info_of(dtype).format.has_infinity
                                         : std::isfinite(nearest(static_cast<float>(value), dtype));
  if (!is_held) {
    refuse(name_of(dtype), " cannot hold the constant ", value, ": its largest finite value is ",
           info_of(dtype).format.largest, "; use a smaller value or a wider dtype");
  }
}

/// The conversion to a saturating dtype takes no infinity, and no value beyond the largest. It
/// gives the code for infinity to the next power of two.
double storable(double constant, DType dtype) {
  const FloatFormat format = info_of(dtype).format;
  if (!format.saturates) return constant;
  if (std::isinf(constant)) return std::copysign(2 * power_of_two_below(format.largest), constant);
  return nearest(static_cast<float>(constant), dtype);
}

}  // namespace

KernelSpec plan_kernel(const ResolvedDistribution& resolved, DType dtype, Algorithm algorithm) {
  const StandardFloatMode mode;
  validate(resolved);
  if (algorithm_name(algorithm).empty())
    refuse("unknown algorithm number ", static_cast<int>(algorithm));
  const bool philox = algorithm == Algorithm::kPhilox;
  const std::string_view name = name_of(dtype);

  if (resolved.family == Family::kBits) {
    if (is_float(dtype)) refuse("Bits needs dtype uint32, not ", name);
    return {philox ? Formula::kPhiloxBits : Formula::kThreefryBits, dtype, {}};
  }
  if (!is_float(dtype))
    refuse("dtype ", name, " is for Bits alone: this distribution needs ", float_dtype_names());
  if (resolved.family == Family::kConstant) {
    check_constant(resolved.shift, dtype);
    return constant_spec(storable(resolved.shift, dtype), dtype);
  }
  if (!can_draw(algorithm, dtype)) {
    refuse("algorithm '", algorithm_name(algorithm), "' has no ", name,
           " values: use algorithm 'philox'");
  }
  return philox ? philox_spec(resolved, dtype) : threefry_spec(resolved, dtype);
}

Plan plan_fill(const View& out, Key key, const Distribution& distribution, const Shard& shard,
               Algorithm algorithm) {
  const ResolvedDistribution resolved =
      resolve(distribution, shard.global_shape(), out.dtype, algorithm);
  return {key, plan_kernel(resolved, out.dtype, algorithm), plan_layout(out, shard)};
}

Plan plan_fill(const View& out, Key key, const Distribution& distribution, const Shard& shard,
               Algorithm algorithm, const FinishSteps& finish) {
  const ResolvedDistribution resolved =
      resolve(distribution, shard.global_shape(), finish.drawn, algorithm);
  return {key, plan_kernel(resolved, finish, out.dtype, algorithm), plan_layout(out, shard)};
}

}  // namespace shardinit::detail
