#pragma once

// Bounds on the values that a kernel can give, which decide whether a finish is exact for them.
// They may be wider than the truth, and never narrower.

#include "core/kernel_spec.h"

namespace shardinit::detail {

struct ValueRange {
  double low = 0;
  double high = 0;
  double least = 0;  ///< No value but zero is smaller in size.

  /// No value is greater in size.
  [[nodiscard]] double reach() const;

  /// Whether every value is within the dtype's largest finite one.
  [[nodiscard]] bool lies_in(DType dtype) const;

  /// After a multiply-add in float32, fused or not, and a rounding to `dtype`.
  [[nodiscard]] ValueRange after(Line line, DType dtype) const;

  [[nodiscard]] ValueRange rounded_to(DType dtype) const;

  [[nodiscard]] ValueRange clamped(double min, double max) const;
};

/// The values of a float kernel without a finish.
[[nodiscard]] ValueRange range_of(const KernelSpec& spec);

}  // namespace shardinit::detail
