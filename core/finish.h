#pragma once

// Steps with constants that follow a draw, and their planning into the draw's own kernel. The
// result has the bits of the separate steps: each computes in float32, exactly rounded, and then
// rounds to the dtype that the values have at that point.

#include <optional>
#include <string_view>
#include <vector>

#include "core/kernel_spec.h"
#include "core/resolve.h"

namespace shardinit::detail {

struct FinishStep {
  enum class Kind { kTimes, kDividedBy, kPlus, kClamped, kCast };

  Kind kind = Kind::kTimes;
  float constant = 0;             ///< A clamp's lower bound, or the other operand.
  float high = 0;                 ///< A clamp's upper bound.
  DType dtype = DType::kFloat32;  ///< A cast's result.
};

/// A finish as a front end asks for it.
struct FinishSteps {
  DType drawn = DType::kFloat32;
  std::vector<FinishStep> steps;

  /// The dtype after the last step.
  [[nodiscard]] DType dtype() const;
};

/// Reads the text that python/shardinit/_finish.py writes: the drawn dtype, and then each step's
/// name and operands, with a float32 as its bits in hexadecimal. For example,
/// "float32 times 3f000000 clamped bf800000 3f800000 cast bfloat16".
[[nodiscard]] FinishSteps parse_finish(std::string_view text);

/// Whether the kernels have a place for each step.
[[nodiscard]] bool fits(const FinishSteps& finish);

/// The kernel for a draw and its finish. There is none if the steps do not fit, or if some value
/// of this draw could overflow or come near the subnormals. Throws if the draw itself is invalid.
[[nodiscard]] std::optional<KernelSpec> try_plan_kernel(const ResolvedDistribution& resolved,
                                                        const FinishSteps& finish,
                                                        Algorithm algorithm);

/// The same, but it throws where there is no kernel, or where the result is not of dtype `stored`.
[[nodiscard]] KernelSpec plan_kernel(const ResolvedDistribution& resolved,
                                     const FinishSteps& finish, DType stored, Algorithm algorithm);

}  // namespace shardinit::detail
