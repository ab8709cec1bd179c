// Every kernel of the list, on every back end.

#include "core/kernel_list.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "core/finish.h"
#include "core/rounding.h"
#include "core/scalar.h"
#include "core/value_range.h"
#include "tests/cpp/random_request.h"

namespace shardinit::test {
namespace {

using detail::Formula;

/// One that planning gives to this formula in every dtype.
Distribution distribution_for(Formula formula) {
  switch (formula) {
    case Formula::kPhiloxBits:
    case Formula::kThreefryBits:
      return Bits{};
    case Formula::kConstant:
      return Constant{-0.3};
    case Formula::kUniform:
    case Formula::kJaxUniform:
      return Uniform{-1, 3};
    case Formula::kRescaledUniform:
      return Uniform{95.1, 97.3};
    case Formula::kNormal:
    case Formula::kJaxNormal:
      return Normal{0.5, 2};
    case Formula::kCentralNormal:
      return TruncatedNormal{0, 0.5};
    case Formula::kGeneralNormal:
      return TruncatedNormal{0, 1, -1, HUGE_VAL};
  }
  return {};
}

/// A long run, narrow rows of whole vectors, and ragged rows.
std::vector<Shard> shards() {
  return {Shard::flat({INT64_MAX}, (std::int64_t{1} << 34) - 1024, 4099),
          Shard::block({70, 64}, {0, 16}, {70, 16}), Shard::block({9, 101}, {1, 3}, {8, 53})};
}

SHARDINIT_ON_EACH_BACKEND(EveryKernel);

TEST_P(EveryKernel, EqualsTheScalarTransform) {
  for (const detail::KernelSpec& kernel : detail::all_kernels()) {
    SCOPED_TRACE(formula_name(kernel.formula));
    for (const Shard& shard : shards()) {
      Trial trial = dense_trial(distribution_for(kernel.formula), kernel.dtype, shard,
                                algorithm_of(kernel.formula));
      ASSERT_EQ(trial.request.plan().spec.formula, kernel.formula) << name_of(kernel.dtype);
      GetParam().fill(trial.request, trial.buffer);
      EXPECT_TRUE(holds_its_slice(trial));
    }
  }
}

// AVX-512 applies these bounds to the rounded bytes.
TEST_P(EveryKernel, BoundsAFloat8UniformOnEitherSideOfZeroAndPastTheLargestValue) {
  for (const DType dtype : {DType::kFloat8E4m3fn, DType::kFloat8E5m2}) {
    for (const Uniform range : {Uniform{-0.3, 0.7},
                                {0, 1},
                                {-1, 0},
                                {0.3, 7},
                                {-7, -0.3},
                                {0, 1e-6},
                                {-1e-6, 1e-6},
                                {-600, 600},
                                {-7e4, 7e4},
                                {-3e38, 3e38},
                                {1, 1e9}}) {
      Trial trial = dense_trial(range, dtype, Shard::whole({4096}));
      ASSERT_EQ(trial.request.plan().spec.formula, Formula::kUniform);
      GetParam().fill(trial.request, trial.buffer);
      EXPECT_TRUE(holds_its_slice(trial)) << range.low << " to " << range.high;
    }
  }
}

// AVX-512's loop for long runs clamps a normal only if some value can reach a bound.
TEST_P(EveryKernel, SaturatesALongRunOfNormals) {
  for (const auto& [dtype, sigma] : {std::pair{DType::kFloat8E4m3fn, 200.0},
                                     {DType::kFloat8E4m3fn, 100.0},
                                     {DType::kFloat16, 3e4}}) {
    Trial trial = dense_trial(Normal{0, sigma}, dtype, Shard::whole({1 << 16}));
    GetParam().fill(trial.request, trial.buffer);
    EXPECT_TRUE(holds_its_slice(trial)) << name_of(dtype) << " with std " << sigma;
  }
}

TEST(KernelSpec, SkipsAClampOrATailOnlyWhereItCannotAct) {
  int skipping = 0;
  const auto check = [&](const Distribution& distribution, DType dtype, Algorithm algorithm) {
    const detail::KernelSpec spec =
        dense_trial(distribution, dtype, Shard::whole({1}), algorithm).request.plan().spec;
    detail::Coefficients thorough = spec.coefficients;
    skipping += thorough.clamps_body && thorough.reaches_tail ? 0 : 1;
    thorough.clamps_body = thorough.reaches_tail = true;
    const auto transform =
        detail::visit_kernel(spec, []<class Tag>(Tag) { return &detail::scalar::transform<Tag>; });
    // Both ends, and both sides of where the tail of `philox` starts.
    for (std::uint32_t step = 0; step < 80; ++step) {
      for (const std::uint32_t word : {step << 16, ~(step << 16)}) {
        ASSERT_EQ(detail::as_bits(transform(word, spec.coefficients)),
                  detail::as_bits(transform(word, thorough)));
      }
    }
  };
  for (int i = 0; i < 150; ++i) {
    const double bound = 2 + i / 100.0;
    for (const DType dtype : {DType::kFloat32, DType::kBfloat16, DType::kFloat16}) {
      check(TruncatedNormal{0, 1, -bound, 1}, dtype, Algorithm::kThreefry);
      check(TruncatedNormal{0, 1, -1, bound}, dtype, Algorithm::kThreefry);
    }
    check(Normal{0, 448 / bound}, DType::kFloat8E4m3fn, Algorithm::kPhilox);
  }
  EXPECT_GT(skipping, 200);
}

using Kind = detail::FinishStep::Kind;

float after(const detail::FinishStep& step, float x) {
  switch (step.kind) {
    case Kind::kTimes:
      return x * step.constant;
    case Kind::kDividedBy:
      return x / step.constant;
    case Kind::kPlus:
      return x + step.constant;
    case Kind::kClamped:
      return std::clamp(x, step.constant, step.high);
    case Kind::kCast:
      break;
  }
  return x;
}

/// The elements of a plain draw on the CPU.
std::vector<float> drawn_values(const Request& request, DType dtype) {
  return detail::visit_among<detail::kWorkingDTypes>(dtype, [&](auto known) {
    constexpr DType kDrawn = decltype(known)::value;
    std::vector<detail::Stored<kDrawn>> drawn(static_cast<std::size_t>(request.shard.size()));
    cpu::fill({drawn.data(), kDrawn, request.shard.shape()}, request.key, request.distribution,
              request.shard, {request.algorithm});
    std::vector<float> values(drawn.size());
    std::ranges::transform(drawn, values.begin(), detail::from_stored<kDrawn>);
    return values;
  });
}

/// Whether a dense output holds a plain draw after separate steps, each rounded by `nearest`.
testing::AssertionResult holds_separate_steps(const Request& request,
                                              const detail::FinishSteps& finish) {
  const auto* element = static_cast<const std::byte*>(request.out.data);
  for (const float drawn : drawn_values(request, finish.drawn)) {
    float value = drawn;
    DType dtype = finish.drawn;
    for (const detail::FinishStep& step : finish.steps) {
      if (step.kind == Kind::kCast) dtype = step.dtype;
      value = detail::nearest(after(step, value), dtype);
    }
    const bool is_equal = detail::visit_among<detail::kFloatDTypes>(dtype, [&](auto known) {
      const auto expected = detail::to_stored<decltype(known)::value>(value);
      return std::memcmp(element, &expected, static_cast<std::size_t>(size_of(dtype))) == 0;
    });
    if (!is_equal) return testing::AssertionFailure() << drawn << " should become " << value;
    element += size_of(dtype);
  }
  return testing::AssertionSuccess();
}

/// A draw of `drawn` with these steps and a cast, on a back end.
testing::AssertionResult finishes(const Backend& backend, const Distribution& distribution,
                                  Algorithm algorithm, const Shard& shard,
                                  detail::FinishSteps finish, DType stored) {
  finish.steps.push_back({.kind = Kind::kCast, .dtype = stored});
  Trial trial = dense_trial(distribution, stored, shard, algorithm);
  trial.request.finish = finish;
  backend.fill(trial.request, trial.buffer);
  return holds_separate_steps(trial.request, finish)
         << " from " << name_of(finish.drawn) << " to " << name_of(stored);
}

/// As many steps as the kernels have places for. The clamp cuts every formula's values on both
/// sides, since its bounds are what the steps make of two of them.
detail::FinishSteps longest_finish(const detail::KernelSpec& kernel) {
  detail::FinishSteps finish{kernel.dtype, {{Kind::kTimes, -0.37F}, {Kind::kDividedBy, 1.7F}}};
  if (!detail::is_narrow(kernel.dtype)) finish.steps.push_back({Kind::kPlus, 0.11F});
  const bool is_far = kernel.formula == Formula::kRescaledUniform;
  float low = is_far ? 96.9F : 0.9F;
  float high = is_far ? 95.4F : -0.2F;
  for (const detail::FinishStep& step : finish.steps) {
    low = after(step, low);
    high = after(step, high);
  }
  finish.steps.push_back({Kind::kClamped, low, high});
  return finish;
}

TEST_P(EveryKernel, FinishesIntoEveryFloatDTypeWithTheBitsOfSeparateSteps) {
  // The second run's counters and addresses disagree on alignment.
  const std::vector<Shard> runs{Shard::flat({INT64_MAX}, (std::int64_t{1} << 34) - 128, 1283),
                                Shard::flat({999}, 3, 150),
                                Shard::block({8, 64}, {0, 16}, {8, 16})};
  for (const detail::KernelSpec& kernel : detail::all_kernels()) {
    if (!detail::is_working(kernel.dtype)) continue;
    SCOPED_TRACE(formula_name(kernel.formula));
    const Distribution distribution = distribution_for(kernel.formula);
    const Algorithm algorithm = algorithm_of(kernel.formula);
    for (const DType stored : detail::kFloatDTypes) {
      for (const Shard& shard : runs) {
        EXPECT_TRUE(
            finishes(GetParam(), distribution, algorithm, shard, {kernel.dtype, {}}, stored));
        if (!detail::allows_steps(kernel.dtype, stored)) continue;
        EXPECT_TRUE(
            finishes(GetParam(), distribution, algorithm, shard, longest_finish(kernel), stored));
      }
    }
  }
}

// JAX's bfloat16 uniform is zero once in 128 draws, and a clamp's bound may round to a zero.
TEST_P(EveryKernel, FinishesZerosWithTheSignsOfSeparateSteps) {
  const Shard shard = Shard::whole({2048});
  const std::vector<detail::FinishStep> choices{{Kind::kTimes, 3},     {Kind::kTimes, -3},
                                                {Kind::kDividedBy, 3}, {Kind::kDividedBy, -3},
                                                {Kind::kPlus, 0.0F},   {Kind::kPlus, -0.0F}};
  for (const float sign : {1.0F, -1.0F}) {
    for (const detail::FinishStep& step : choices) {
      const std::vector<detail::FinishStep> steps{{Kind::kTimes, 5 * sign}, step};
      EXPECT_TRUE(finishes(GetParam(), Uniform{}, Algorithm::kThreefry, shard,
                           {DType::kBfloat16, steps}, DType::kBfloat16));
      EXPECT_TRUE(finishes(GetParam(), Uniform{0, 0}, Algorithm::kThreefry, shard,
                           {DType::kFloat32, steps}, DType::kFloat32));
    }
    for (const detail::FinishStep clamp : {detail::FinishStep{Kind::kClamped, sign * 1e-9F, 1},
                                           {Kind::kClamped, -1, sign * 1e-9F}}) {
      EXPECT_TRUE(finishes(GetParam(), Normal{0, 1e-8}, Algorithm::kPhilox, shard,
                           {DType::kFloat32, {clamp}}, DType::kFloat16));
    }
  }
}

TEST(ValueRange, HoldsEveryFormulasValuesAtTheEndsAndAroundZero) {
  std::vector<std::uint32_t> words;
  for (const std::uint32_t centre : {0U, 0x40000000U, 0x80000000U, 0xc0000000U}) {
    for (const int shift : {0, 6, 9}) {
      for (std::uint32_t i = 0; i < 64; ++i) words.push_back(centre + ((i - 32) << shift));
    }
  }
  int checked = 0;
  for (std::uint64_t seed = 0; seed < 3000; ++seed) {
    const detail::KernelSpec spec = random_trial(seed).request.plan().spec;
    if (!detail::is_working(spec.dtype)) continue;
    const detail::ValueRange range = detail::range_of(spec);
    if (!range.lies_in(spec.dtype)) continue;
    const auto transform =
        detail::visit_kernel(spec, []<class Tag>(Tag) { return &detail::scalar::transform<Tag>; });
    for (const std::uint32_t word : words) {
      const double value = detail::nearest(transform(word, spec.coefficients), spec.dtype);
      ASSERT_TRUE(range.low <= value && value <= range.high) << seed << ": " << value;
      ASSERT_TRUE(value == 0 || std::abs(value) >= range.least) << seed << ": " << value;
    }
    ++checked;
  }
  EXPECT_GT(checked, 1000);
}

}  // namespace
}  // namespace shardinit::test
