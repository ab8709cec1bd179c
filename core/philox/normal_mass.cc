#include "core/philox/normal_mass.h"

#include <cmath>

namespace shardinit::detail {
namespace {

/// exp(-z^2 / 2) / sqrt(2 pi), for |z| <= 15: a short Taylor series, squared ten times.
constexpr double density(double z) {
  const double y = z * z * 0x1p-11;
  double power = 1;
  for (int n = 10; n >= 1; --n) power = 1 - power * (y / n);
  for (int i = 0; i < 10; ++i) power *= power;
  return power * 0x1.9884533d43651p-2;
}

/// The mass above z > 3, by Laplace's continued fraction for the Mills ratio.
double tail_mass(double z) {
  if (z >= 15) return 0;
  double denominator = z;
  for (int n = 40; n >= 1; --n) denominator = z + n / denominator;
  return density(z) / denominator;
}

constexpr double central_series(double z) {
  // z + z^3 / 3 + z^5 / (3 * 5) + ..., whose terms all have one sign.
  double sum = 1;
  for (int n = 65; n >= 3; n -= 2) sum = 1 + sum * (z * z / n);
  return density(z) * (z * sum);
}

}  // namespace

double mass_from_centre(double z) {
  // Most truncated normals are cut here, and the series takes longer than the rest of their plan.
  constexpr double kTwoSigma = central_series(2);
  return std::abs(z) == 2 ? std::copysign(kTwoSigma, z) : central_series(z);
}

double mass_above(double z) {
  if (z < -3) return 1 - tail_mass(-z);
  return z <= 3 ? 0.5 - mass_from_centre(z) : tail_mass(z);
}

}  // namespace shardinit::detail
