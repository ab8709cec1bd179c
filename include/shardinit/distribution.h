#pragma once

#include <variant>

#include "shardinit/export.h"
#include "shardinit/shape.h"

namespace shardinit {

/// The generator's raw words, as uint32.
struct Bits {
  friend bool operator==(const Bits&, const Bits&) = default;
};

struct Constant {
  double value = 0;

  friend bool operator==(const Constant&, const Constant&) = default;
};

/// Uniform on [low, high). Equal bounds give that value.
struct Uniform {
  double low = 0;
  double high = 1;

  friend bool operator==(const Uniform&, const Uniform&) = default;
};

struct Normal {
  double mean = 0;
  double std = 1;

  friend bool operator==(const Normal&, const Normal&) = default;
};

/// A normal cut to [mean + lower * std, mean + upper * std]. The bounds are in sigmas and may be
/// infinite; `std` is that of the normal before the cut.
struct TruncatedNormal {
  double mean = 0;
  double std = 1;
  double lower = -2;
  double upper = 2;

  friend bool operator==(const TruncatedNormal&, const TruncatedNormal&) = default;
};

/// Variance `scale / fan`, as `jax.nn.initializers.variance_scaling`. Fans come from the global
/// shape, in which negative axes count from the end.
struct VarianceScaling {
  enum class Mode { kFanIn, kFanOut, kFanAvg, kFanGeoAvg };
  enum class Base { kTruncatedNormal, kNormal, kUniform };

  double scale = 1;
  Mode mode = Mode::kFanIn;
  Base distribution = Base::kTruncatedNormal;
  Shape in_axis = Shape(1, -2);
  Shape out_axis = Shape(1, -1);
  Shape batch_axis = Shape();

  friend bool operator==(const VarianceScaling&, const VarianceScaling&) = default;
};

using Distribution =
    std::variant<Bits, Constant, Uniform, Normal, TruncatedNormal, VarianceScaling>;

/// Throws for parameters that are wrong whatever the shape and dtype. Every fill does this too.
SHARDINIT_EXPORT void validate(const Distribution& distribution);

}  // namespace shardinit
