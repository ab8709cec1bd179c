// Shows that the GPU's short division is exact wherever a transform uses its result. Each numerator
// and denominator are polynomials in one float, so this tries every float in that one's range: 1.2
// billion in all.
//
// It also shows that a finish's division by a constant is exact, for every pair of mantissas. It
// could err only very near the midpoint of two floats, so this tries those 70 million pairs.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "core/conversions.h"
#include "core/scalar.h"
#include "cuda/division.h"

namespace {

using shardinit::detail::as_bits;
using shardinit::detail::as_float;
using shardinit::detail::scalar::monic;
using shardinit::detail::scalar::polynomial;

/// The PTX manual bounds rcp.approx by 1 ulp. Its older editions say 2^-23, which can be 2 ulp.
constexpr int kMostUlps = 2;

struct Operands {
  float top;
  float bottom;
};

/// Counts the wrong quotients from `nearest` to `farthest`, which lie on one side of zero.
template <class OperandsAt, class Divide>
std::int64_t count_wrong(float nearest, float farthest, OperandsAt operands_at, Divide divide) {
  const std::int64_t first = as_bits(nearest);
  const std::int64_t last = as_bits(farthest);
  std::int64_t wrong = 0;
#pragma omp parallel for simd reduction(+ : wrong)
  for (std::int64_t bits = first; bits <= last; ++bits) {
    const auto [top, bottom] = operands_at(as_float(static_cast<std::uint32_t>(bits)));
    SHARDINIT_UNROLL
    for (int ulps = -kMostUlps; ulps <= kMostUlps; ++ulps) {
      const float estimate = as_float(as_bits(1 / bottom) + static_cast<std::uint32_t>(ulps));
      wrong += as_bits(divide(top, bottom, estimate)) != as_bits(top / bottom) ? 1 : 0;
    }
  }
  return wrong;
}

template <class OperandsAt>
bool prove(const char* name, float nearest, float farthest, OperandsAt operands_at) {
  const std::int64_t wrong =
      count_wrong(nearest, farthest, operands_at, [](float top, float bottom, float estimate) {
        return shardinit::cuda::divide_by_estimate(top, bottom, estimate);
      });
  std::printf("%-8s %10u operands from %g to %g: %lld wrong\n", name,
              as_bits(farthest) - as_bits(nearest) + 1, double{nearest}, double{farthest},
              static_cast<long long>(wrong));
  return wrong == 0;
}

/// The same division without its first step, which this method must find fault with.
float divide_without_refining(float top, float bottom, float estimate) {
  const float quotient = top * estimate;
  return std::fma(estimate, std::fma(-bottom, quotient, top), quotient);
}

// A finish takes r = 1 / b and q = a * r, each rounded, so q is within 2^-23 of a / b, relatively.
// Its correction is q - a / b with two more roundings, those of the excess and of r. So the number
// that it rounds last is within 2^-23 * 2^-23 of a / b, and a little more for the products of these
// errors. That rounding is right unless the midpoint between two floats lies as near.
//
// No operand comes near the subnormals, so exponents do not matter: let a and b be integers of 24
// bits, and s be 24 or 25, such that a * 2^s / b has 25 bits. The midpoints are then the odd
// integers m, and the near ones have |a * 2^s - m * b| <= 2^-46 * 2^25 * 2^24 = 8, and a little
// more.

constexpr std::int64_t kMostDistance = 12;
constexpr std::int64_t kLeastMantissa = 1 << 23;
constexpr std::int64_t kMantissasEnd = 1 << 24;

/// Modulo 2^32, by Newton's method, which doubles the right bits in each turn.
std::uint32_t inverse_of(std::uint32_t odd) {
  std::uint32_t inverse = odd;
  for (int turn = 0; turn < 4; ++turn) inverse *= 2 - odd * inverse;
  return inverse;
}

/// Calls `visit` with each a whose quotient by b is near a midpoint. It solves m * b + distance = 0
/// modulo 2^s. An odd m has no solution for a distance of 0.
template <class Visit>
void for_each_hard_dividend(std::int64_t b, Visit visit) {
  const int zeros = std::countr_zero(static_cast<std::uint32_t>(b));
  const std::int64_t inverse = inverse_of(static_cast<std::uint32_t>(b >> zeros));
  for (const int s : {24, 25}) {
    const std::int64_t period = std::int64_t{1} << (s - zeros);
    for (std::int64_t distance = -kMostDistance; distance <= kMostDistance; ++distance) {
      if (distance == 0 || distance % (std::int64_t{1} << zeros) != 0) continue;
      const std::int64_t least = (-(distance >> zeros) * inverse) & (period - 1);
      for (std::int64_t m = least; m < 2 * kMantissasEnd; m += period) {
        const std::int64_t a = (m * b + distance) >> s;
        if (m >= kMantissasEnd && m % 2 == 1 && a >= kLeastMantissa && a < kMantissasEnd) visit(a);
      }
    }
  }
}

/// Whether a finish gets a / b wrong, with a reciprocal that is off by `ulps`.
bool is_wrong(std::int64_t a, std::int64_t b, std::uint32_t ulps = 0) {
  const auto top = static_cast<float>(a);
  const auto bottom = static_cast<float>(b);
  const float reciprocal = as_float(as_bits(1 / bottom) + ulps);
  const float quotient =
      shardinit::detail::scalar::corrected(top * reciprocal, top, bottom, reciprocal);
  return as_bits(quotient) != as_bits(top / bottom);
}

/// Tries every dividend, as a check on the argument above and on the search.
bool agrees_with_every_dividend(std::int64_t b) {
  std::int64_t missed = 0;
  std::int64_t wrong = 0;
  for (std::int64_t a = kLeastMantissa; a < kMantissasEnd; ++a) {
    const std::int64_t scaled = a << (a >= b ? 24 : 25);
    const std::int64_t midpoint = (scaled / b) | 1;
    missed += std::abs(scaled - midpoint * b) <= kMostDistance ? 1 : 0;
    wrong += is_wrong(a, b) ? 1 : 0;
  }
  for_each_hard_dividend(b, [&](std::int64_t) { --missed; });
  return missed == 0 && wrong == 0;
}

bool prove_division_by_a_constant() {
  std::int64_t tried = 0;
  std::int64_t wrong = 0;
  std::int64_t caught = 0;
#pragma omp parallel for reduction(+ : tried, wrong, caught)
  for (std::int64_t b = kLeastMantissa; b < kMantissasEnd; ++b) {
    for_each_hard_dividend(b, [&](std::int64_t a) {
      ++tried;
      wrong += is_wrong(a, b) ? 1 : 0;
      caught += is_wrong(a, b, 1) ? 1 : 0;
    });
  }
  bool agrees = true;
  for (std::int64_t b = kMantissasEnd - 1; b >= kLeastMantissa; b -= 524287)
    agrees &= agrees_with_every_dividend(b);
  std::printf("constant %10lld quotients near a midpoint: %lld wrong, and the search %s\n",
              static_cast<long long>(tried), static_cast<long long>(wrong),
              agrees ? "misses none" : "IS AT FAULT");
  std::printf("A reciprocal that is 1 ulp off gets %lld wrong.\n", static_cast<long long>(caught));
  return wrong == 0 && caught > 0 && agrees;
}

}  // namespace

int main() {
  const auto central = [](float t) {
    return Operands{polynomial(t, SHARDINIT_CENTRAL_TOP), monic(t, SHARDINIT_CENTRAL_BOTTOM)};
  };
  const auto body = [](float t) {
    return Operands{polynomial(t, SHARDINIT_BODY_TOP), monic(t, SHARDINIT_BODY_BOTTOM)};
  };
  const auto tail = [](float root) {
    return Operands{polynomial(root, SHARDINIT_TAIL_TOP), monic(root, SHARDINIT_TAIL_BOTTOM)};
  };
  const auto log1p = [](float x) {
    return Operands{polynomial(x, SHARDINIT_XLA_LOG1P_TOP), monic(x, SHARDINIT_XLA_LOG1P_BOTTOM)};
  };

  bool holds = true;
  // Within 2 sigma, t is at least 0.088.
  holds &= prove("central", 0x1p-4F, 1, central);
  // Below 2^-8 the tail replaces the result. With general bounds, rounding can take t just past 1.
  holds &= prove("body", 0x1p-8F, 2, body);
  // The root of -log2 of a mass, which is at most 2^-8 and no less than a float can be.
  holds &= prove("tail", 2, 16, tail);
  // Past the limit the logarithm replaces the result.
  holds &= prove("log1p", -0.0F, -SHARDINIT_XLA_LOG1P_LIMIT, log1p);

  const std::int64_t caught = count_wrong(0x1p-8F, 2, body, divide_without_refining);
  std::printf("A division that is one step shorter gets %lld wrong.\n",
              static_cast<long long>(caught));
  holds &= prove_division_by_a_constant();
  return holds && caught > 0 ? 0 : 1;
}
