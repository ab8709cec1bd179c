// Every kernel of the list, on every back end.

#include "core/kernel_list.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "core/finish.h"
#include "core/rounding.h"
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

/// The drawn elements after the finish, each step rounded by the planner's `nearest`.
template <DType kDrawn, DType kStored>
std::vector<std::byte> finished_by_hand(const Request& request, detail::Line line) {
  std::vector<detail::Stored<kDrawn>> drawn(static_cast<std::size_t>(request.shard.size()));
  cpu::fill({drawn.data(), kDrawn, request.shard.shape()}, request.key, request.distribution,
            request.shard, {request.algorithm});
  std::vector<detail::Stored<kStored>> stored;
  for (const auto element : drawn) {
    const float product =
        detail::nearest(detail::from_stored<kDrawn>(element) * line.slope, kDrawn);
    stored.push_back(detail::to_stored<kStored>(detail::nearest(product + line.intercept, kDrawn)));
  }
  const auto bytes = std::as_bytes(std::span(stored));
  return {bytes.begin(), bytes.end()};
}

TEST_P(EveryKernel, FinishesIntoEveryCastableDType) {
  constexpr detail::Line kLine{-0.375F, 0.75F};
  for (const detail::KernelSpec& kernel : detail::all_kernels()) {
    if (!detail::can_be_finished(kernel.dtype)) continue;
    for (const DType stored : detail::kCastableDTypes) {
      Trial trial = dense_trial(distribution_for(kernel.formula), stored, shards().back(),
                                algorithm_of(kernel.formula));
      trial.request.drawn = kernel.dtype;
      trial.request.finish = {true, stored, kLine};
      GetParam().fill(trial.request, trial.buffer);

      const std::vector<std::byte> expected =
          detail::visit_among<detail::kFinishableDTypes>(kernel.dtype, [&](auto before) {
            return detail::visit_among<detail::kCastableDTypes>(stored, [&](auto after) {
              return finished_by_hand<decltype(before)::value, decltype(after)::value>(
                  trial.request, kLine);
            });
          });
      EXPECT_EQ(std::memcmp(trial.request.out.data, expected.data(), expected.size()), 0)
          << formula_name(kernel.formula) << ", " << name_of(kernel.dtype) << " to "
          << name_of(stored);
    }
  }
}

}  // namespace
}  // namespace shardinit::test
