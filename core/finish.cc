#include "core/finish.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>

#include "core/conversions.h"
#include "core/float_mode.h"
#include "core/kernel_list.h"
#include "core/names.h"
#include "core/plan.h"
#include "core/refuse.h"
#include "core/rounding.h"
#include "core/scalar.h"
#include "core/value_range.h"

namespace shardinit::detail {
namespace {

using Kind = FinishStep::Kind;

/// A finish computes only with zeros and with sizes between these. Then no step gives an infinity
/// or a NaN, a division's excess is exact, and no result depends on whether a framework flushes
/// subnormals.
constexpr float kLeastSize = 0x1p-100F;
constexpr float kGreatestSize = 0x1p100F;

bool is_ordinary(float x) { return std::abs(x) >= kLeastSize && std::abs(x) <= kGreatestSize; }

/// Whether multiplying by `factor` rounds as dividing by `divisor` does, for each value of a 16-bit
/// dtype. One binade of bfloat16 stands for all, since a finish stays clear of its subnormals.
template <DType kDType>
bool divides_by(float factor, float divisor) {
  constexpr bool kIsScaleFree = kDType == DType::kBfloat16;
  const std::uint16_t first = to_stored<kDType>(kIsScaleFree ? 1.0F : 0.0F);
  const std::uint16_t end = to_stored<kDType>(kIsScaleFree ? 2.0F : HUGE_VALF);
  for (std::uint16_t code = first; code < end; ++code) {
    const float x = from_stored<kDType>(code);
    if (to_stored<kDType>(x * factor) != to_stored<kDType>(x / divisor)) return false;
  }
  return true;
}

/// A factor that stands for a division in a 16-bit dtype. Nearly every divisor has one.
std::optional<float> factor_for(float divisor, DType dtype) {
  const auto works =
      dtype == DType::kBfloat16 ? divides_by<DType::kBfloat16> : divides_by<DType::kFloat16>;
  for (const int ulps : {0, 1, -1}) {
    const float factor = as_float(as_bits(1 / divisor) + static_cast<std::uint32_t>(ulps));
    if (works(factor, divisor)) return factor;
  }
  return std::nullopt;
}

/// Puts steps into a Finish, each in the first free place that can hold it.
class Arranger {
 public:
  explicit Arranger(DType drawn) : dtype_(drawn) {
    // A draw of float64 holds float32 values.
    finish_.working = drawn == DType::kFloat64 ? DType::kFloat32 : drawn;
  }

  /// False if the step does not fit.
  bool add(const FinishStep& step) {
    if (!is_working(finish_.working)) return false;
    if (step.kind == Kind::kCast) return cast(step.dtype);
    if (dtype_ != finish_.working && !work_in(dtype_)) return false;
    if (step.kind == Kind::kClamped) return clamp(step.constant, step.high);
    if (step.kind == Kind::kPlus) return plus(step.constant);
    if (!is_ordinary(step.constant)) return false;
    return step.kind == Kind::kTimes ? times(step.constant) : divide(step.constant);
  }

  [[nodiscard]] const Finish& finish() const { return finish_; }

 private:
  bool times(float factor) {
    // Adding -0 changes nothing, where adding +0 would lose the sign of a zero.
    return factor == 1 ||
           (place({factor, -0.0F}) && move_bounds([&](float x) { return x * factor; }));
  }

  bool plus(float addend) {
    if (addend != 0 && !is_ordinary(addend)) return false;
    return place({1, addend}) && move_bounds([&](float x) { return x + addend; });
  }

  bool divide(float divisor) {
    if (is_narrow(finish_.working)) {
      const std::optional<float> factor = factor_for(divisor, finish_.working);
      return factor && times(*factor);
    }
    if (power_of_two_below(std::abs(divisor)) == std::abs(divisor)) return times(1 / divisor);
    return divide_by_positive(std::abs(divisor)) && (divisor > 0 || times(-1));
  }

  bool divide_by_positive(float divisor) {
    if (finish_.has_middle) return false;
    finish_.has_middle = true;
    finish_.middle = {1 / divisor, -0.0F};
    finish_.divisor = divisor;
    finish_.reciprocal = 1 / divisor;
    return move_bounds([&](float x) { return x / divisor; });
  }

  bool place(Line line) {
    if (finish_.has_last) return false;
    if (!finish_.has_first && !finish_.has_middle) {
      finish_.has_first = true;
      finish_.first = line;
    } else if (!finish_.has_middle && !is_narrow(finish_.working)) {
      finish_.has_middle = true;
      finish_.middle = line;
      finish_.divisor = std::copysign(1.0F, line.slope);
    } else {
      finish_.has_last = true;
      finish_.last = line;
    }
    return true;
  }

  bool clamp(float low, float high) {
    if (!(low <= high)) return false;
    finish_.clamps = true;
    return move_bounds([&](float x) { return std::clamp(x, low, high); });
  }

  /// The kernels clamp last. Every step is monotonic, so an earlier clamp equals a later one
  /// between the bounds that the step makes of its own. Frameworks and processors differ on which
  /// of two zeros is the smaller, so no bound may be zero.
  bool move_bounds(auto step) {
    if (!finish_.clamps) return true;
    const float from_min = nearest(step(finish_.min), finish_.working);
    const float from_max = nearest(step(finish_.max), finish_.working);
    finish_.min = std::min(from_min, from_max);
    finish_.max = std::max(from_min, from_max);
    const auto is_bound = [](float x) { return std::abs(x) >= kLeastSize; };
    return is_bound(finish_.min) && is_bound(finish_.max);
  }

  bool cast(DType dtype) {
    if (dtype == dtype_) return true;
    // The kernels round once, so an earlier cast must be to the working dtype, or be exact.
    if (is_narrow(dtype_) && dtype_ != finish_.working && !work_in(dtype_)) return false;
    dtype_ = dtype;
    return is_float(dtype) && (!finish_.computes() || allows_steps(finish_.working, dtype));
  }

  /// Steps may follow a cast to a narrower dtype if none came before it.
  bool work_in(DType dtype) {
    if (finish_.computes() || is_narrow(finish_.working) || !is_working(dtype)) return false;
    finish_.working = dtype;
    return true;
  }

  Finish finish_;
  DType dtype_;
};

std::optional<Finish> arrange(const FinishSteps& finish) {
  Arranger arranger(finish.drawn);
  for (const FinishStep& step : finish.steps) {
    if (!arranger.add(step)) return std::nullopt;
  }
  return arranger.finish();
}

/// Whether the finish is exact for every value in the range, and gives one that `stored` holds.
bool is_safe(const Finish& finish, ValueRange range, DType stored) {
  const auto can_work_on = [&](const ValueRange& values) {
    if (!values.lies_in(finish.working)) return false;
    return !finish.computes() || (values.least >= kLeastSize && values.reach() <= kGreatestSize);
  };
  range = range.rounded_to(finish.working);
  if (!can_work_on(range)) return false;
  for (const Line line : {finish.first, finish.middle, finish.last}) {
    range = range.after(line, finish.working);
    if (!can_work_on(range)) return false;
  }
  return range.clamped(finish.min, finish.max).lies_in(stored);
}

/// A constant is finished here, once.
KernelSpec finished_constant(float value, const Finish& finish, DType stored) {
  const float result = visit_among<kWorkingDTypes>(finish.working, [&](auto working) {
    return scalar::finished<decltype(working)::value, DType::kFloat32, true>(value, finish);
  });
  return constant_spec(result, stored);
}

/// Takes the next word off the text.
std::string_view next_word(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(text.size(), word.size() + 1));
  return word;
}

float next_constant(std::string_view& text) {
  const std::string_view word = next_word(text);
  const char* const end = word.data() + word.size();
  std::uint32_t bits = 0;
  const auto [rest, error] = std::from_chars(word.data(), end, bits, 16);
  if (error != std::errc{} || rest != end)
    refuse("a finish needs the bits of a float32 in hexadecimal, not '", word, "'");
  return as_float(bits);
}

FinishStep next_step(std::string_view& text) {
  const std::string_view name = next_word(text);
  if (name == "times") return {Kind::kTimes, next_constant(text)};
  if (name == "divided_by") return {Kind::kDividedBy, next_constant(text)};
  if (name == "plus") return {Kind::kPlus, next_constant(text)};
  if (name == "clamped") return {Kind::kClamped, next_constant(text), next_constant(text)};
  if (name == "cast") return {.kind = Kind::kCast, .dtype = dtype_named(next_word(text))};
  refuse("a finish has no step '", name, "'");
}

}  // namespace

DType FinishSteps::dtype() const {
  DType last = drawn;
  for (const FinishStep& step : steps) {
    if (step.kind == Kind::kCast) last = step.dtype;
  }
  return last;
}

FinishSteps parse_finish(std::string_view text) {
  FinishSteps finish{dtype_named(next_word(text)), {}};
  while (!text.empty()) finish.steps.push_back(next_step(text));
  return finish;
}

bool fits(const FinishSteps& finish) {
  const StandardFloatMode mode;
  return arrange(finish).has_value();
}

std::optional<KernelSpec> try_plan_kernel(const ResolvedDistribution& resolved,
                                          const FinishSteps& finish, Algorithm algorithm) {
  KernelSpec spec = plan_kernel(resolved, finish.drawn, algorithm);
  const StandardFloatMode mode;
  const std::optional<Finish> arranged = arrange(finish);
  if (!arranged) return std::nullopt;
  const DType stored = finish.dtype();
  const bool is_rounded_twice = is_narrow(arranged->working) && arranged->working != stored;
  const bool only_casts = !arranged->computes() && !is_rounded_twice;
  if (only_casts && stored == finish.drawn) return spec;
  if (!is_safe(*arranged, range_of(spec), stored)) return std::nullopt;

  if (spec.formula == Formula::kConstant)
    return finished_constant(spec.coefficients.outer.intercept, *arranged, stored);
  // The formulas of `philox` compute in float32 for every dtype, which only their bounds tell
  // apart. Those of `threefry` compute in the drawn dtype, and a kernel has one to compute in.
  const bool is_philox = algorithm == Algorithm::kPhilox;
  if (!is_philox && arranged->working != finish.drawn) return std::nullopt;
  spec.dtype = stored;
  if (!is_philox || !only_casts) spec.finish = arranged;
  return spec;
}

KernelSpec plan_kernel(const ResolvedDistribution& resolved, const FinishSteps& finish,
                       DType stored, Algorithm algorithm) {
  if (finish.dtype() != stored)
    refuse("the finish ends in ", name_of(finish.dtype()), ", but the output is ", name_of(stored));
  const std::optional<KernelSpec> spec = try_plan_kernel(resolved, finish, algorithm);
  if (!spec) refuse("no kernel gives this draw's finish exactly: do its steps separately");
  return *spec;
}

}  // namespace shardinit::detail
