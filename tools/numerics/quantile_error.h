#pragma once

// Measures `philox` values against float64 quantiles. The tests and the full sweep share this.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <span>
#include <vector>

#include "core/plan.h"
#include "cpu/dispatch.h"

namespace shardinit::tools {

/// The float32 values of chosen words, whose number must be a multiple of cpu::kMaxStep.
inline std::vector<float> values_of(std::span<const std::uint32_t> words,
                                    const Distribution& distribution, cpu::InstructionSet set) {
  const detail::ResolvedDistribution resolved =
      detail::resolve(distribution, {}, DType::kFloat32, Algorithm::kPhilox);
  const detail::KernelSpec spec =
      detail::plan_kernel(resolved, DType::kFloat32, Algorithm::kPhilox);
  std::vector<float> out(words.size());
  cpu::kernels_for(spec, set).transform(
      spec, words.data(), {reinterpret_cast<std::byte*>(out.data()), std::ssize(out)});
  return out;
}

/// A standard normal on an interval, by way of libm, which the library itself does not use.
class ExactNormal {
 public:
  ExactNormal(double lower, double upper)
      : below_(mass_above(-lower)),
        above_(mass_above(upper)),
        inside_(lower > -upper ? mass_above(lower) - above_ : mass_above(-upper) - below_) {}

  /// |z - quantile| / max(1, |quantile|). One Newton step from z finds the quantile, to second
  /// order in an error that is itself near 1e-6.
  [[nodiscard]] double error(std::uint32_t word, double z) const {
    const double u = (word + 0.5) * 0x1p-32;
    const double excess = z < 0 ? mass_above(-z) - (below_ + u * inside_)
                                : above_ + (1 - u) * inside_ - mass_above(z);
    const double step = excess * std::exp(z * z / 2) * std::sqrt(2 * std::numbers::pi);
    return std::isfinite(step) ? std::abs(step) / std::max(1.0, std::abs(z)) : HUGE_VAL;
  }

 private:
  static double mass_above(double z) { return std::erfc(z / std::numbers::sqrt2) / 2; }

  double below_;
  double above_;
  double inside_;
};

}  // namespace shardinit::tools
