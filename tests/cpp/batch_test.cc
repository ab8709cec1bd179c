#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <vector>

#include "shardinit/shardinit.h"
#include "tests/cpp/refusal.h"

/// Another library's 16-bit float.
struct Brain {
  std::uint16_t bits;
};

template <>
inline constexpr auto shardinit::kDTypeOf<Brain> = shardinit::DType::kBfloat16;

namespace shardinit::test {
namespace {

TEST(Batch, EqualsItsFillsOneByOneOnAnyNumberOfThreads) {
  const std::vector<Distribution> distributions{Uniform{}, Normal{}, Constant{2},
                                                VarianceScaling{}};
  std::vector<std::vector<std::uint16_t>> expected(600);
  std::vector<Fill> batch;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const auto n = static_cast<std::int64_t>(i);
    const std::array shards{Shard::whole({n % 9, n == 300 ? 90001 : 31}),
                            Shard::flat({1000, 77}, n, n),
                            Shard::strided({50, 1000}, n, {7, 20}, {2, 1000})};
    const Shard& shard = shards[i % shards.size()];
    expected[i].resize(static_cast<std::size_t>(shard.size()));
    const DType dtype = i % 5 == 0 ? DType::kFloat16 : DType::kBfloat16;
    const Fill& fill = batch.emplace_back(
        Fill{view(expected[i], dtype), key(i), distributions[i % distributions.size()], shard});
    cpu::fill(fill.out, fill.key, fill.distribution, fill.shard, {Algorithm::kThreefry});
  }
  for (const int threads : {1, 2}) {
    std::vector<std::vector<std::uint16_t>> found(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i) {
      found[i].resize(expected[i].size());
      batch[i].out.data = found[i].data();
    }
    cpu::fill(batch, {Algorithm::kThreefry, threads});
    EXPECT_TRUE(found == expected) << threads << " threads";
  }
  cpu::fill(std::vector<Fill>());
}

TEST(Batch, SmallOutputsAmongStreamedOnesHaveTheirValues) {
  constexpr std::int64_t kCount = std::int64_t{9} << 20;
  std::vector<float> whole(kCount);
  std::vector<float> in_parts(kCount);
  cpu::fill(view(whole), key(1), Uniform{}, Shard::whole({kCount}));
  std::vector<Fill> batch;
  for (std::int64_t start = 0, size = 0; start < kCount; start += size) {
    size = std::min(kCount - start, 1 + (start * 7919 + 5) % 30011);
    batch.push_back({view(in_parts.data() + start, size), key(1), Uniform{},
                     Shard::flat({kCount}, start, size)});
  }
  cpu::fill(batch);
  EXPECT_TRUE(in_parts == whole);
}

TEST(Batch, ABadFillIsNamedBeforeAnyIsWritten) {
  std::vector<float> memory(8, 7);
  const auto at = [&](std::int64_t start, const Distribution& distribution) {
    return Fill{view(memory.data() + start, 4), key(1), distribution, Shard::whole({4})};
  };
  const auto fill = [](const std::vector<Fill>& batch) { cpu::fill(batch); };
  EXPECT_TRUE(refuses("fill 1 of the batch: std", [&] {
    fill({at(0, Normal{}), at(4, Normal{0, -1})});
  }));
  EXPECT_TRUE(refuses("fills 0 and 1 of the batch write the same memory", [&] {
    fill({at(3, Normal{}), at(0, Normal{})});
  }));
  EXPECT_TRUE(refuses("fills 0 and 1", [&] { fill({at(0, Normal{}), at(0, Normal{0, 2})}); }));
  EXPECT_TRUE(refuses("fills 0 and 1", [&] { fill({at(0, Constant{0}), at(0, Constant{-0.0})}); }));
  EXPECT_TRUE(refuses("(1, 4) cannot hold a shard of shape (4, 1)", [&] {
    fill({{view(memory.data(), {1, 4}), key(1), Normal{}, Shard::whole({4, 1})}});
  }));
  EXPECT_EQ(memory, std::vector<float>(8, 7));

  fill({at(0, Normal{}), at(4, Normal{}), at(0, Normal{})});
  EXPECT_TRUE(std::equal(memory.begin(), memory.begin() + 4, memory.begin() + 4));
  EXPECT_NE(memory[0], 7);
}

/// A random sliced, flipped and transposed view, and the bytes that it has.
std::pair<View, std::set<std::byte*>> random_view(std::mt19937& random, std::byte* middle) {
  const auto below = [&](std::int64_t limit) {
    return static_cast<std::int64_t>(random()) % limit;
  };
  View out{middle + below(40), below(2) == 0 ? DType::kFloat32 : DType::kFloat16};
  std::set<std::byte*> bytes;
  std::int64_t reach = size_of(out.dtype);
  for (std::int64_t i = 0; i < reach; ++i) bytes.insert(static_cast<std::byte*>(out.data) + i);
  for (std::int64_t d = below(4); d > 0; --d) {
    const std::int64_t extent = out.shape.emplace_back(1 + below(4));
    const std::int64_t stride = reach + below(9);
    out.byte_strides.push_back(below(4) == 0 ? -stride : stride);
    reach += stride * (extent - 1);
    for (std::byte* byte : std::set(bytes)) {
      for (std::int64_t i = 1; i < extent; ++i) bytes.insert(byte + i * out.byte_strides.back());
    }
  }
  return {out, bytes};
}

TEST(Batch, OverlapIsFoundExactly) {
  std::vector<std::byte> memory(4096);
  std::mt19937 random(1);
  int overlapping = 0;
  constexpr int kTrials = 3000;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto [first, first_bytes] = random_view(random, memory.data() + 2048);
    const auto [second, second_bytes] = random_view(random, memory.data() + 2048);
    std::vector<std::byte*> common;
    std::ranges::set_intersection(first_bytes, second_bytes, std::back_inserter(common));
    overlapping += common.empty() ? 0 : 1;
    const std::vector<Fill> batch{{first, key(1), Normal{}, Shard::whole(first.shape)},
                                  {second, key(2), Normal{}, Shard::whole(second.shape)}};
    ASSERT_EQ(static_cast<bool>(refuses("same memory", [&] { cpu::fill(batch); })), !common.empty())
        << trial;
  }
  EXPECT_GT(overlapping, kTrials / 10);
  EXPECT_LT(overlapping, kTrials * 9 / 10);
}

TEST(View, KnowsTheDTypeOfEachNarrowType) {
  static_assert(kDTypeOf<__half> == DType::kFloat16 &&
                kDTypeOf<__nv_fp8_e5m2> == DType::kFloat8E5m2);
  static_assert(!Element<std::uint16_t> && !Element<const float>);
  std::vector<Brain> brains(6);
  EXPECT_EQ(view(brains).dtype, DType::kBfloat16);
  EXPECT_EQ(view(brains.data(), {2, 3}).shape, (Shape{2, 3}));
  std::vector<std::uint8_t> codes(6);
  EXPECT_EQ(view(codes, DType::kFloat8E4m3fn).shape, Shape{6});
  EXPECT_TRUE(refuses("size of the dtype", [&] { std::ignore = view(codes, DType::kFloat16); }));
#ifdef __FLT16_MAX__
  std::array<_Float16, 1> halves{};
  cpu::fill(view(halves), key(0), Constant{1.5}, Shard::whole({}));
  EXPECT_EQ(static_cast<float>(halves[0]), 1.5F);
#endif
}

}  // namespace
}  // namespace shardinit::test
