// Fused, padded, tied and flat weights, against a reference that moves one element at a time.

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <string>
#include <vector>

#include "shardinit/shardinit.h"
#include "tests/cpp/refusal.h"

namespace shardinit::test {
namespace {

using Values = std::vector<float>;
using Matrix = std::vector<Values>;

const Mesh kMesh{{"data", 3}, {"stage", 2}, {"tensor", 2}};
constexpr std::int64_t kRanks = 12;

std::size_t at(std::int64_t index) { return static_cast<std::size_t>(index); }

bool holds(const Parameter& part, std::int64_t rank) {
  return part.only_on.empty() || part.only_on[0].index == rank / 2 % 2;
}

/// The rank's block of the whole matrix, padded with zeros.
Matrix block_of(const Parameter& part, std::int64_t rank) {
  const Shape& real = part.global_shape;
  Values whole(at(element_count(real)));
  cpu::fill(view(whole), key(1).fold_in(part.name), part.distribution, Shard::whole(real));
  const Shard shard =
      Shard::of(part.padded_shape.empty() ? real : part.padded_shape, kMesh, part.partition, rank);
  Matrix block(at(shard.shape()[0]), Values(at(shard.shape()[1])));
  for (std::int64_t i = 0; i < shard.shape()[0]; ++i) {
    for (std::int64_t j = 0; j < shard.shape()[1]; ++j) {
      const std::int64_t row = shard.offset()[0] + i;
      const std::int64_t column = shard.offset()[1] + j;
      if (row < real[0] && column < real[1])
        block[at(i)][at(j)] = whole[at(row * real[1] + column)];
    }
  }
  return block;
}

void append_group(const Values& from, std::size_t group, std::size_t groups, Values& to) {
  const std::size_t length = from.size() / groups;
  for (std::size_t i = 0; i < length; ++i) to.push_back(from[group * length + i]);
}

Values flatten(const Matrix& matrix) {
  Values values;
  for (const Values& row : matrix) append_group(row, 0, 1, values);
  return values;
}

Values expected_of(const Parameter& parameter, std::int64_t rank) {
  return holds(parameter, rank) ? flatten(block_of(parameter, rank)) : Values();
}

/// The parts of a weight with groups are split in two along its axis.
Values expected_of(const Fused& fused, std::int64_t rank) {
  std::vector<Matrix> blocks;
  for (const Parameter& part : fused.parts) {
    if (!holds(part, rank)) continue;
    const Matrix block = block_of(part, rank);
    blocks.push_back(fused.axis == 0 ? Matrix{flatten(block)} : block);
  }
  const std::size_t groups = fused.groups == 0 ? 1 : at(fused.groups / 2);
  Values values;
  for (std::size_t row = 0; !blocks.empty() && row < blocks[0].size(); ++row) {
    for (std::size_t group = 0; group < groups; ++group) {
      for (const Matrix& block : blocks) append_group(block[row], group, groups, values);
    }
  }
  return values;
}

Values expected_of(const Flat& flat, std::int64_t rank) {
  Values whole;
  for (const auto& part : flat.parts) {
    const Values values = std::visit([&](const auto& p) { return expected_of(p, rank); }, part);
    while (!values.empty() && whole.size() % at(flat.part_alignment) != 0) whole.push_back(0);
    append_group(values, 0, 1, whole);
  }
  while (whole.size() % at(flat.total_alignment) != 0 || whole.size() % 3 != 0) whole.push_back(0);
  Values own;
  append_group(whole, at(rank / 4), 3, own);
  return own;
}

class RandomModel {
 public:
  explicit RandomModel(unsigned seed) : random_(seed) {}

  Parameter parameter() {
    Parameter made = named({below(7), 1 + below(7)});
    if (below(2) == 0) made.padded_shape = {made.global_shape[0] + below(9), 7 + below(3)};
    if (const std::int64_t split = below(3); split < 2) made.partition = split_along(split);
    return made;
  }

  Fused fused() {
    Fused made{.parts = {}, .axis = below(2), .groups = 2 * below(4)};
    const std::int64_t across = 1 + below(5);
    const std::int64_t padding = below(3);
    const Partition partition = split_along(made.groups == 0 ? below(2) : made.axis);
    for (std::int64_t count = 1 + below(3); count > 0; --count) {
      Shape shape(2, across);
      shape[at(made.axis)] = (1 + below(3)) * std::max<std::int64_t>(made.groups, 1);
      Parameter& part = made.parts.emplace_back(named(shape));
      part.partition = partition;
      part.only_on = made.parts.front().only_on;
      if (made.groups == 0 && !part.only_on.empty()) part.only_on[0].index = below(2);
      part.padded_shape = shape;
      part.padded_shape[at(1 - made.axis)] += padding;
    }
    return made;
  }

  Flat flat() {
    Flat made{{}, {{"data"}}, 1 + below(5), 1 + below(5)};
    for (std::int64_t count = 1 + below(3); count > 0; --count) {
      if (below(2) == 0)
        made.parts.emplace_back(parameter());
      else
        made.parts.emplace_back(fused());
    }
    return made;
  }

 private:
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_()) % limit; }

  static Partition split_along(std::int64_t axis) {
    return axis == 0 ? Partition{{"tensor"}} : Partition{{}, {"tensor"}};
  }

  Parameter named(const Shape& shape) {
    Parameter made{std::to_string(count_++), shape, VarianceScaling{}};
    if (below(3) == 0) made.only_on = {{"stage", below(2)}};
    return made;
  }

  std::mt19937 random_;
  int count_ = 0;
};

std::vector<Values> filled(const std::vector<Weight>& model, std::int64_t rank) {
  std::vector<Values> weights(model.size());
  std::vector<View> buffers(model.size());
  for (std::size_t i = 0; i < model.size(); ++i) {
    weights[i].assign(at(local_size(model[i], kMesh, rank)), 7);
    buffers[i] = view(weights[i]);
  }
  cpu::fill(buffers, key(1), model, kMesh, rank);
  return weights;
}

TEST(Weight, EveryKindEqualsThePartsOfItsWholeParameters) {
  for (unsigned seed = 0; seed < 150; ++seed) {
    RandomModel random(seed);
    const std::vector<Weight> model{random.parameter(), random.fused(), random.flat()};
    for (std::int64_t rank = 0; rank < kRanks; ++rank) {
      const std::vector<Values> found = filled(model, rank);
      for (std::size_t i = 0; i < model.size(); ++i) {
        const auto expected = [&](const auto& kind) { return expected_of(kind, rank); };
        ASSERT_EQ(found[i], std::visit(expected, model[i])) << seed << " " << rank << " " << i;
      }
    }
  }
}

TEST(Weight, AColumnMajorBufferHasTheSameElements) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    const std::vector<Weight> model{RandomModel(seed).fused()};
    const Shape shape = local_shape(model[0], kMesh, 1);
    if (shape.size() != 2) continue;  // It is all on the other stage.
    const Values row_major = filled(model, 1)[0];
    Values memory(row_major.size(), 7);
    const std::vector<View> buffers{{memory.data(), DType::kFloat32, shape, {4, 4 * shape[0]}}};
    cpu::fill(buffers, key(1), model, kMesh, 1);
    for (std::int64_t i = 0; i < std::ssize(memory); ++i)
      ASSERT_EQ(memory[at(i % shape[1] * shape[0] + i / shape[1])], row_major[at(i)]) << seed;
  }
}

TEST(Weight, AFusedWeightsOwnPartitionSplitsWhatWasJoined) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    Fused fused = RandomModel(seed).fused();
    const std::int64_t rank = seed % kRanks;
    const Shape shape = local_shape(fused, kMesh, rank);
    if (shape.size() != 2) continue;
    const Values joined = expected_of(fused, rank);
    fused.partition = seed / kRanks % 2 == 0 ? Partition{{"data"}} : Partition{{}, {"data"}};
    const Shard own = Shard::of(shape, kMesh, fused.partition, rank);
    Values expected;
    for (std::int64_t i = 0; i < own.size(); ++i) {
      const std::int64_t row = own.offset()[0] + i / own.shape()[1];
      expected.push_back(joined[at(row * shape[1] + own.offset()[1] + i % own.shape()[1])]);
    }
    ASSERT_EQ(filled({fused}, rank)[0], expected) << seed;
  }
}

const Parameter kEmbedding{"embedding", {5, 4}, Normal{}, {{"tensor"}}, {{"stage", 0}}};
const Parameter kHead{.name = "head",
                      .global_shape = {5, 4},
                      .partition = {{"tensor"}},
                      .only_on = {{"stage", 1}},
                      .tied_to = "embedding"};

TEST(Weight, ATiedHeadHasTheEmbeddingsValuesOnAnotherStageOrInItsBuffer) {
  const std::vector<Weight> model{kHead, kEmbedding};
  EXPECT_EQ(filled(model, 3), (std::vector<Values>{expected_of(kEmbedding, 1), {}}));

  std::vector<Parameter> one_stage{kHead, kEmbedding};
  one_stage[0].only_on = kEmbedding.only_on;
  Values shared(8);
  const std::vector<View> buffers{view(shared), view(shared)};
  cpu::fill(buffers, key(1), one_stage, kMesh, 1);
  EXPECT_EQ(shared, expected_of(kEmbedding, 1));

  one_stage[0] = kEmbedding;
  one_stage[0].name = "head";
  EXPECT_TRUE(refuses("'head' and parameter 'embedding' have other values for the same memory",
                      [&] { cpu::fill(buffers, key(1), one_stage, kMesh, 1); }));
}

TEST(Weight, RawWordsArePaddedWithZeros) {
  const std::vector<Parameter> model{{.name = "words", .global_shape = {1}, .padded_shape = {2}}};
  std::vector<std::uint32_t> words(2, 7);
  cpu::fill(std::vector{view(words)}, key(1), model, {}, 0);
  EXPECT_NE(words[0], 7);
  EXPECT_EQ(words[1], 0);
  EXPECT_EQ(model[0].shard({}, 0).shape(), Shape{1});
}

template <class Field>
Parameter with(Parameter parameter, Field Parameter::*field, std::type_identity_t<Field> value) {
  parameter.*field = std::move(value);
  return parameter;
}

TEST(Weight, ABadDescriptionIsRefusedOnEveryRank) {
  const Parameter q{"q", {8, 4}, Normal{}, {{"tensor"}}};
  const Parameter k{"k", {4, 4}, Normal{}, {{"tensor"}}};
  const std::map<std::string, std::vector<Weight>> cases{
      {"tied to 'embedding', which is not in the model", {kHead}},
      {"itself tied", {with(kEmbedding, &Parameter::tied_to, "head"), kHead}},
      {"but is tied to", {kEmbedding, with(kHead, &Parameter::global_shape, {6, 4})}},
      {"another distribution", {kEmbedding, with(kHead, &Parameter::distribution, Uniform{})}},
      {"'embedding': std", {with(kEmbedding, &Parameter::distribution, Normal{0, -1})}},
      {"does not contain", {with(q, &Parameter::padded_shape, {7, 4})}},
      {"padded shape (16,)", {with(q, &Parameter::padded_shape, {16})}},
      {"only_on names 'pp'", {with(q, &Parameter::only_on, {{"pp", 0}})}},
      {"only_on has index 2", {with(q, &Parameter::only_on, {{"stage", 2}})}},
      {"'stage' twice", {with(q, &Parameter::only_on, {{"stage", 0}, {"stage", 1}})}},
      {"both name 'tensor'", {with(q, &Parameter::only_on, {{"tensor", 0}})}},
      {"two parameters are named 'q'", {Fused{{q, k}}, q}},
      {"has no parts", {Fused{}}},
      {"axis 2 is out of range", {Fused{{q, k}, 2}}},
      {"'k': its shape (4, 4) cannot be joined", {Fused{{q, k}, -1}}},
      {"is not 3 equal groups", {Fused{{q, k}, 0, 3}}},
      {"not whole groups", {Fused{{q, k}, 0, 1}}},
      {"the same partition", {Fused{{q, with(k, &Parameter::partition, {})}, 0, 2}}},
      {"in no group", {Fused{{with(q, &Parameter::padded_shape, {16, 4}), k}, 0, 2}}},
      {"is not 2 equal groups", {Fused{{kEmbedding}, 0, 2}}},
      {"only_on is not alike", {Fused{{q, kEmbedding}}}},
      {"and so does its weight's own partition", {Fused{{q, k}, 0, 0, {{"tensor"}}}}},
      {"needs a distribution", {with(kHead, &Parameter::tied_to, "")}},
      {"the partition names 'dp'", {Flat{{q}, {{"dp"}}}}},
      {"'q' names mesh axis 'tensor'", {Flat{{q}, {{"tensor"}}}}},
      {"'embedding' names mesh axis 'stage'", {Flat{{kEmbedding}, {{"stage"}}}}},
      {"leave the tie out", {Flat{{kEmbedding, with(kHead, &Parameter::only_on, {{"stage", 0}})}}}},
      {"alignments", {Flat{{q}, {{"data"}}, 0}}}};
  for (const auto& refusal : cases) {
    for (std::int64_t rank = 0; rank < kRanks; ++rank)
      EXPECT_TRUE(refuses(refusal.first, [&] { filled(refusal.second, rank); })) << refusal.first;
  }
}

}  // namespace
}  // namespace shardinit::test
