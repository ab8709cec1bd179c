#include "cpu/summary.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cpu/dispatch.h"
#include "shardinit/shardinit.h"
#include "tests/cpp/refusal.h"

namespace shardinit {
namespace {

void expect_same_counts(const ShardSummary& found, const ShardSummary& expected) {
  EXPECT_EQ(found.checksum, expected.checksum);
  EXPECT_EQ(found.count, expected.count);
  EXPECT_EQ(found.zeros, expected.zeros);
  EXPECT_EQ(found.nonfinite, expected.nonfinite);
  EXPECT_EQ(found.histogram.exponent, expected.histogram.exponent);
  EXPECT_EQ(found.histogram.counts, expected.histogram.counts);
  if (expected.count == expected.nonfinite) return;
  EXPECT_EQ(found.min, expected.min);
  EXPECT_EQ(found.max, expected.max);
}

/// Random bits, so every class of float occurs.
struct Matrix {
  std::string dtype;
  Shape shape;
  std::int64_t size = cpu::size_of_summarized(dtype);
  std::vector<std::byte> bytes =
      std::vector<std::byte>(static_cast<std::size_t>(element_count(shape) * size));

  /// Copies a block to new memory with its columns first, or backward, and summarizes that.
  ShardSummary of_block(const Shard& shard, std::mt19937_64& random) const {
    const auto rows = shard.shape()[0];
    const auto columns = shard.shape()[1];
    Shape strides = random() % 2 == 0 ? Shape{columns * size, size} : Shape{size, rows * size};
    std::vector<std::byte> copy(static_cast<std::size_t>(shard.size() * size) + 1);
    std::byte* first = copy.data() + 1;  // misaligned
    if (random() % 2 == 0 && shard.size() > 0) {
      first += (rows - 1) * strides[0];
      strides[0] = -strides[0];
    }
    for (std::int64_t i = 0; i < shard.size(); ++i) {
      const std::int64_t row = shard.offset()[0] + i / columns;
      const std::int64_t column = shard.offset()[1] + i % columns;
      std::memcpy(first + i / columns * strides[0] + i % columns * strides[1],
                  bytes.data() + (row * shape[1] + column) * size, static_cast<std::size_t>(size));
    }
    const auto sets = cpu::supported_instruction_sets();
    return cpu::summarize({first, dtype, shard.shape(), strides}, shard,
                          static_cast<int>(random() % 4), sets[random() % sets.size()]);
  }
};

TEST(Summary, ShardsAddUpToTheWholeWithAnyStridesThreadsAndInstructions) {
  std::mt19937_64 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const auto up_to = [&](std::uint64_t most) {
    return 1 + static_cast<std::int64_t>(random() % most);
  };
  for (const char* dtype :
       {"float32", "float64", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8",
        "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"}) {
    for (int trial = 0; trial < 12; ++trial) {
      Matrix matrix{dtype, trial == 0 ? Shape{401, 397} : Shape{up_to(90), up_to(90)}};
      SCOPED_TRACE(testing::Message() << dtype << " in trial " << trial);
      for (std::byte& byte : matrix.bytes) byte = static_cast<std::byte>(random());
      const ShardSummary whole =
          cpu::summarize({matrix.bytes.data(), dtype, matrix.shape}, Shard::whole(matrix.shape), 1,
                         cpu::InstructionSet::kScalar);
      const Mesh mesh{{"x", up_to(3)}, {"y", up_to(trial == 0 ? 1 : 4)}};
      ShardSummary total;
      for (std::int64_t rank = 0; rank < mesh[0].size * mesh[1].size; ++rank)
        total += matrix.of_block(Shard::of(matrix.shape, mesh, {{"x"}, {"y"}}, rank), random);
      expect_same_counts(total, whole);
      const auto& counts = whole.histogram.counts;
      EXPECT_EQ(std::reduce(counts.begin(), counts.end()), whole.count - whole.nonfinite);
    }
  }
}

TEST(Summary, MomentsKeepTheirDigitsWhereTheMeanIsFarAboveTheSpread) {
  std::vector<float> values(300'001);
  const Shard all = Shard::whole({std::ssize(values)});
  cpu::fill(view(values), key(1), Normal{.mean = 50'000, .std = 1}, all);
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const float value : values) squares += (value - mean) * (value - mean);
  for (const cpu::InstructionSet set : cpu::supported_instruction_sets()) {
    const ShardSummary summary = cpu::summarize(values, all, 0, set);
    EXPECT_NEAR(summary.mean, mean, 1e-9);
    EXPECT_NEAR(summary.variance, squares / count, 1e-10);
    EXPECT_EQ(summary.variance, cpu::summarize(values, all, 1).variance);
  }
}

// tests/python/test_summary.py has the same model, and computes this from the manual's definition.
TEST(Summary, AModelHasItsFrozenDigestInAnyOrder) {
  std::vector<float> weight(6);
  std::iota(weight.begin(), weight.end(), -2.0F);
  const std::vector<std::int64_t> steps{-1, 7};
  std::vector<TensorSummary> model{
      {"wörter.weight", "float32", {2, 3}, cpu::summarize(view(weight), Shard::whole({2, 3}))},
      {"steps", "int64", {2}, cpu::summarize(steps, Shard::whole({2}))}};
  EXPECT_EQ(digest(model), 0xdf720a9d84c3219fU);
  std::ranges::reverse(model);
  EXPECT_EQ(digest(model), 0xdf720a9d84c3219fU);
}

TEST(Summary, ADigestNeedsEveryElementAndEveryNameOnce) {
  const std::vector<float> half(3);
  const TensorSummary part{"w", "float32", {6}, cpu::summarize(half, Shard::flat({6}, 3, 3))};
  EXPECT_TRUE(test::refuses("counts 3 elements", [&] { return digest(part); }));
  const std::vector<TensorSummary> twice(2, {"w", "float32", {3}, part.summary});
  EXPECT_TRUE(test::refuses("two tensors named 'w'", [&] { return digest(twice); }));
  EXPECT_TRUE(test::refuses("'int4'", [&] {
    return cpu::summarize({half.data(), "int4", {3}}, Shard::whole({3}));
  }));
  EXPECT_TRUE(
      test::refuses("cannot hold", [&] { return cpu::summarize(half, Shard::whole({4})); }));
}

}  // namespace
}  // namespace shardinit
