#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <vector>

#include "core/kernel_list.h"
#include "cpu/schedule.h"
#include "cuda/grid_plan.h"
#include "tests/cpp/host_grid.h"
#include "tests/cpp/random_request.h"

namespace shardinit::test {
namespace {

using cuda::LaunchShape;

constexpr std::array<LaunchShape, 6> kShapes{{{{1, 1, 1}, {1, 1, 1}},
                                              {{3, 1, 1}, {32, 1, 1}},
                                              {{1, 2, 1}, {5, 3, 1}},
                                              {{2, 1, 3}, {1, 7, 2}},
                                              {{1, 5, 2}, {2, 1, 1}},
                                              {{7, 1, 1}, {256, 1, 1}}}};

TEST(CudaBody, WritesEachElementOnceWithAlignedStoresInAnyLaunchShape) {
  for (std::uint64_t seed = 5000; seed < 6200; ++seed) {
    Trial trial = random_trial(seed);
    const detail::BoundPlan bound{trial.request.plan()};
    if (bound.plan.layout.count == 0) continue;
    std::vector<int> writes(trial.buffer.size());
    bool aligned = true;
    run_grid(bound, kShapes[seed % kShapes.size()],
             [&](const std::byte* address, std::size_t size) {
               aligned &= reinterpret_cast<std::uintptr_t>(address) % size == 0;
               for (std::size_t i = 0; i < size; ++i)
                 ++writes.at(static_cast<std::size_t>(address - trial.buffer.data()) + i);
             });
    SCOPED_TRACE(seed);
    ASSERT_TRUE(aligned);
    ASSERT_EQ(std::ranges::max(writes), 1);
    ASSERT_EQ(std::ranges::count(writes, 1), bound.bytes_in_copy());

    const std::vector<std::byte> from_body = trial.buffer;
    std::ranges::fill(trial.buffer, kGuard);
    const Request& r = trial.request;
    cpu::fill(r.out, r.key, r.distribution, r.shard, {r.algorithm});
    ASSERT_TRUE(from_body == trial.buffer);
  }
}

TEST(CudaBody, UsesVectorStoresForAllButTheEdgesAtAnyAlignment) {
  for (std::int64_t skew = 0; skew < 8; ++skew) {
    for (std::int64_t offset = 0; offset < 4; ++offset) {
      const Shard shard = Shard::flat({INT64_MAX}, (std::int64_t{1} << 34) + offset, 1000);
      const Trial trial = dense_trial(Normal{}, DType::kBfloat16, shard, Algorithm::kPhilox, skew);
      int narrow_stores = 0;
      run_grid({trial.request.plan()}, kShapes[1],
               [&](const std::byte*, std::size_t size) { narrow_stores += size < 16 ? 1 : 0; });
      EXPECT_EQ(narrow_stores, skew == 0 ? 0 : 8);
      EXPECT_TRUE(holds_its_slice(trial));
    }
  }
}

TEST(CudaBody, GoesDownNarrowRowsAtAnyPhaseAndAcrossTheCarry) {
  constexpr LaunchShape kFewRows{{1, 1, 1}, {8, 3, 1}};
  constexpr std::int64_t kRows = 20;
  constexpr std::int64_t kPitch = std::int64_t{1} << 31;
  for (const DType dtype : {DType::kFloat64, DType::kFloat16, DType::kFloat8E5m2}) {
    for (std::int64_t phase = 0; phase < 8; ++phase) {
      const Shard shard = Shard::block({kRows, kPitch}, {0, 16 + phase}, {kRows, 32});
      Trial trial = dense_trial(Normal{}, dtype, shard);
      if (View& out = trial.request.out; phase >= 4) {
        const std::int64_t row_bytes = 32 * size_of(dtype);
        out.data = static_cast<std::byte*>(out.data) + (kRows - 1) * row_bytes;
        out.byte_strides = {-row_bytes, size_of(dtype)};
      }
      const detail::BoundPlan bound{trial.request.plan()};
      ASSERT_TRUE(cuda::plan_grid(bound, kFewRows).has_columns);
      std::int64_t stores = 0;
      run_grid(bound, kFewRows, [&](const std::byte*, std::size_t) { ++stores; });
      EXPECT_EQ(stores * cuda::kVectorBytes, bound.bytes_in_copy());
      EXPECT_TRUE(holds_its_slice(trial));
    }
  }
}

TEST(CudaBody, ReadsKeysAndOriginFromMemory) {
  const Shape global{8, 1 << 20, 1 << 12};
  const Shape local{3, 5, 12};
  const std::array<std::uint32_t, 4> keys{1, 2, 3, 4};
  const std::array<std::uint32_t, 2> origin{24, 5};
  std::vector<float> both(std::size_t{2} * 180);
  const View first{both.data(), DType::kFloat32, local};
  const detail::Plan corner = detail::plan_fill(
      first, {}, Normal{}, Shard::block(global, {0, 0, 0}, local), Algorithm::kPhilox);
  run_grid({corner, keys.data(), origin.data(), 2}, kShapes[3]);

  std::vector<float> expected(both.size());
  const Shard moved = Shard::block(global, {5, 0, 24}, local);
  cpu::fill(view(std::span(expected).first(180)), {{1, 2}}, Normal{}, moved);
  cpu::fill(view(std::span(expected).last(180)), {{3, 4}}, Normal{}, moved);
  EXPECT_EQ(both, expected);
}

TEST(CudaBody, SkipsADrawThatLiesElsewhereAndStridesBetweenCopies) {
  const std::array<std::uint32_t, 4> keys{1, 2, 3, 4};
  std::array<std::uint32_t, 2> origin{UINT32_MAX, UINT32_MAX};
  std::vector<float> pairs(100);
  const auto column = [](void* first) { return View{first, DType::kFloat32, {50}, {8}}; };
  const Shard whole = Shard::whole({50});
  const detail::BoundPlan bound{
      detail::plan_fill(column(pairs.data()), {}, Normal{}, whole, Algorithm::kPhilox), keys.data(),
      origin.data(), 2, sizeof(float)};
  std::vector<float> expected(pairs.size());
  run_grid(bound, kShapes[3]);
  EXPECT_EQ(pairs, expected);

  origin = {};
  run_grid(bound, kShapes[3]);
  cpu::fill(column(expected.data()), {{1, 2}}, Normal{}, whole);
  cpu::fill(column(&expected[1]), {{3, 4}}, Normal{}, whole);
  EXPECT_EQ(pairs, expected);
}

TEST(CudaBody, FinishesAsTheCpuDoesInAnyLayout) {
  using Kind = detail::FinishStep::Kind;
  int compared = 0;
  for (std::uint64_t seed = 7000; seed < 7600; ++seed) {
    Trial trial = random_trial(seed);
    Request& r = trial.request;
    r.finish = detail::FinishSteps{
        detail::kWorkingDTypes[seed % detail::kWorkingDTypes.size()],
        {{Kind::kTimes, -0.3F}, {Kind::kPlus, 0.7F}, {Kind::kCast, 0, 0, r.out.dtype}}};
    detail::BoundPlan bound;
    try {
      bound.plan = r.plan();
    } catch (const std::invalid_argument&) {
      continue;  // The distribution was chosen for another dtype, or the finish is not safe for it.
    }
    if (bound.plan.layout.count == 0) continue;
    run_grid(bound, kShapes[seed % kShapes.size()]);

    const std::vector<std::byte> from_body = trial.buffer;
    std::ranges::fill(trial.buffer, kGuard);
    cpu::run_plans({&bound, 1}, 1);
    ASSERT_TRUE(from_body == trial.buffer) << seed;
    ++compared;
  }
  EXPECT_GT(compared, 200);
}

TEST(CudaLaunchShape, GivesEachThreadALongColumnOfAColumnShard) {
  float never_written = 0;
  for (const DType dtype : {DType::kFloat32, DType::kBfloat16}) {
    for (const std::int64_t width : {8, 128, 1376, 3584}) {
      const std::int64_t rows = (std::int64_t{1} << 27) / width;
      const Shard shard = Shard::block({rows, 8 * width}, {0, width}, {rows, width});
      const detail::BoundPlan bound{detail::plan_fill({&never_written, dtype, shard.shape()}, {},
                                                      Normal{}, shard, Algorithm::kPhilox)};
      const cuda::GridPlan grid = cuda::plan_grid(bound, cuda::choose_launch_shape(bound));
      EXPECT_TRUE(grid.has_columns) << width;
      EXPECT_GE(rows / grid.threads.y, cuda::kMostChunksInThread - 1) << width;
    }
  }
}

TEST(CudaLaunchShape, StaysWithinCudasLimits) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 45;
  float never_written = 0;
  for (const Shape& local : {Shape{1, 1, 1}, Shape{1, 1, kHuge}, Shape{1, kHuge, 2},
                             Shape{kHuge, 2, 2}, Shape{1 << 20, 1 << 20, 3}}) {
    const Shard shard = Shard::block({local[0], local[1] + 1, local[2] + 1}, {0, 0, 0}, local);
    const auto [grid, block] = cuda::choose_launch_shape({detail::plan_fill(
        {&never_written, DType::kFloat32, local}, {}, Normal{}, shard, Algorithm::kPhilox)});
    EXPECT_LE(block.x * block.y * block.z, cuda::kThreadsInBlock);
    EXPECT_LE(block.z, 64U);
    EXPECT_LT(std::int64_t{grid.x} * block.x, std::int64_t{1} << 31);
    EXPECT_LT(std::max(grid.y, grid.z), 1U << 16);
    EXPECT_GT(std::min({grid.x, grid.y, grid.z, block.x, block.y, block.z}), 0U);
  }
}

}  // namespace
}  // namespace shardinit::test
