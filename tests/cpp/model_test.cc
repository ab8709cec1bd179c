#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "shardinit/shardinit.h"
#include "tests/cpp/refusal.h"

namespace shardinit::test {
namespace {

TEST(Model, EachBufferEqualsASingleFillWithTheNamedKey) {
  const Mesh mesh{{"data", 2}, {"model", 3}};
  std::vector<Parameter> model;
  model.reserve(200);
  for (int i = 0; i < 200; ++i) {
    model.push_back({"layer." + std::to_string(i),
                     {i % 7 == 0 ? 1 : 40 + i, 50},
                     VarianceScaling{},
                     {{"data"}, {"model"}}});
  }
  std::vector<std::vector<float>> weights;
  std::vector<View> buffers;
  buffers.reserve(model.size());
  for (const Parameter& parameter : model)
    buffers.push_back(view(weights.emplace_back(parameter.shard(mesh, 5).size())));
  cpu::fill(buffers, key(3), model, mesh, 5);

  for (std::size_t i = 0; i < model.size(); ++i) {
    std::vector<float> expected(weights[i].size());
    cpu::fill(view(expected), key(3).fold_in(model[i].name), model[i].distribution,
              model[i].shard(mesh, 5), {.threads = 1});
    ASSERT_EQ(weights[i], expected) << model[i].name;
  }
}

TEST(Model, TakesABracedListOfParameters) {
  float weight = 0;
  const Parameter one{"one", {1}, Constant{1}};
  cpu::fill(std::vector{view(&weight, 1)}, key(0), {{one}}, {}, 0);
  cpu::fill({}, key(0), {}, {}, 0);
  EXPECT_EQ(weight, 1);
}

TEST(Model, ABadParameterIsNamedBeforeAnyIsWritten) {
  std::vector<float> a(4, 7);
  std::vector<float> b(4, 7);
  const std::vector<View> buffers{view(a), view(b)};
  const auto fill = [&](const std::vector<Parameter>& model) {
    cpu::fill(buffers, key(0), model, {}, 0);
  };
  EXPECT_TRUE(refuses("parameter 'b': an output of shape (4,)", [&] {
    fill({{"a", {4}, Normal{}}, {"b", {5}, Normal{}}});
  }));
  EXPECT_TRUE(refuses("two parameters are named 'a'", [&] {
    fill({{"a", {4}, Normal{}}, {"a", {4}, Normal{}}});
  }));
  EXPECT_TRUE(refuses("2 buffers for 1 parameters", [&] { fill({{"a", {4}, Normal{}}}); }));
  EXPECT_EQ(a, std::vector<float>(4, 7));
}

}  // namespace
}  // namespace shardinit::test
