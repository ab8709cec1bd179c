#include <gtest/gtest.h>

#include "shardinit/shardinit.h"
#include "tests/cpp/refusal.h"

namespace shardinit::test {
namespace {

const Mesh kMesh{{"data", 2}, {"model", 4}};

TEST(Shard, RanksCountThroughTheMeshInRowMajorOrder) {
  const Shard shard = Shard::of({16, 24}, kMesh, {{"data"}, {"model"}}, 6);
  EXPECT_EQ(shard.offset(), (Shape{8, 12}));
  EXPECT_EQ(shard.shape(), (Shape{8, 6}));
  EXPECT_EQ(Shard::of({16, 24}, kMesh, {{"model", "data"}}, 6).offset(), (Shape{10, 0}));
  EXPECT_EQ(Shard::of({16, 24}, kMesh, {}, 6).shape(), (Shape{16, 24}));
}

TEST(Shard, FiveRowsOverFourRanksLeaveTheLastEmpty) {
  Shape rows;
  for (int rank = 0; rank < 4; ++rank)
    rows.push_back(Shard::of({5, 3}, kMesh, {{"model"}}, rank).shape()[0]);
  EXPECT_EQ(rows, (Shape{2, 2, 1, 0}));
}

TEST(Shard, OneOutsideItsArrayIsRefused) {
  EXPECT_TRUE(refuses(
      "offset (0, 3072) plus shard (4096, 2048) exceeds global shape (4096, 4096) in dimension 1",
      [] {
        return Shard::block({4096, 4096}, {0, 3072}, {4096, 2048});
      }));
  EXPECT_TRUE(refuses("exceeds", [] { return Shard::block({4}, {INT64_MAX}, {INT64_MAX}); }));
  EXPECT_TRUE(refuses("with its step exceeds", [] { return Shard::block({9}, {1}, {5}, {2}); }));
  EXPECT_TRUE(refuses("offset (-1,) is negative", [] { return Shard::block({4}, {-1}, {1}); }));
  EXPECT_TRUE(refuses("offset (0,) has rank 1", [] { return Shard::block({4, 4}, {0}, {1, 1}); }));
  EXPECT_TRUE(refuses("exceeds the 16 elements", [] { return Shard::flat({4, 4}, 10, 7); }));
}

TEST(Shard, AStridedShardOutsideItsArrayIsRefused) {
  EXPECT_EQ(Shard::strided({4, 4}, 2, {2, 4}, {1, 4}).size(), 8);
  EXPECT_TRUE(refuses("exceeds the 16", [] { return Shard::strided({4, 4}, 3, {2, 4}, {1, 4}); }));
  EXPECT_TRUE(refuses("exceeds", [] { return Shard::strided({4}, 0, {3}, {INT64_MAX}); }));
  EXPECT_TRUE(refuses("a negative one", [] { return Shard::strided({4}, 3, {2}, {-1}); }));
  EXPECT_TRUE(refuses("first index -1", [] { return Shard::strided({4}, -1, {2}, {1}); }));
  EXPECT_TRUE(refuses("the rank of", [] { return Shard::strided({4}, 0, {2}, {1, 1}); }));
}

TEST(Shard, ShapesPastTheLimitsAreRefused) {
  EXPECT_EQ(Shard::whole({INT64_MAX}).size(), INT64_MAX);
  EXPECT_EQ(Shard::whole({INT64_MAX, INT64_MAX, 0}).size(), 0);
  EXPECT_TRUE(refuses("overflows the limit", [] { return Shard::whole({1LL << 32, 1LL << 31}); }));
  EXPECT_TRUE(refuses("the limit is 16", [] { return Shard::whole(Shape(17, 1)); }));
  EXPECT_TRUE(refuses("negative size", [] { return Shard::whole({-1}); }));
}

TEST(Shard, APartitionThatDoesNotFitItsMeshIsRefused) {
  EXPECT_TRUE(refuses("rank 8 is outside", [] { return Shard::of({8}, kMesh, {}, 8); }));
  EXPECT_TRUE(refuses("'tensor', which is not an axis",
                      [] { return Shard::of({8}, kMesh, {{"tensor"}}, 0); }));
  EXPECT_TRUE(refuses("'data' twice", [] {
    return Shard::of({8, 8}, kMesh, {{"data"}, {"data"}}, 0);
  }));
  EXPECT_TRUE(refuses("has 2 entries", [] {
    return Shard::of({8}, kMesh, {{"data"}, {"model"}}, 0);
  }));
  EXPECT_TRUE(refuses("has size 0", [] { return Shard::of({8}, {{"data", 0}}, {}, 0); }));
}

}  // namespace
}  // namespace shardinit::test
