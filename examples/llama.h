#pragma once

// A Llama as a trainer holds it: split over pipeline stages and tensor-parallel ranks, with fused
// weights and a padded vocabulary. The names and the distributions are those of transformers, so
// each buffer is a slice of the LlamaForCausalLM that shardinit.torch makes from the same key.

#include <shardinit/shardinit.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace llama {

namespace si = shardinit;

/// By default, Llama 3 70B.
struct Config {
  std::int64_t layers = 80;
  std::int64_t width = 8192;
  std::int64_t mlp_width = 28672;
  std::int64_t heads = 64;
  std::int64_t kv_heads = 8;
  std::int64_t vocabulary = 128256;
  bool ties_head = false;
};

/// Small enough to compare whole. Like the smallest real Llamas, it ties its head.
inline constexpr Config kSmall{4, 64, 96, 8, 4, 301, true};

struct Parallelism {
  std::int64_t data = 8;
  std::int64_t pipeline = 8;
  std::int64_t tensor = 8;

  [[nodiscard]] si::Mesh mesh() const {
    return {{"data", data}, {"pipeline", pipeline}, {"tensor", tensor}};
  }
};

/// The whole model, which is the same on every rank.
inline std::vector<si::Weight> describe(const Config& config, const Parallelism& ranks) {
  if (ranks.pipeline < 1 || ranks.tensor < 1) throw std::invalid_argument("a size is not positive");
  const si::Normal normal{.std = 0.02};
  const si::Partition by_outputs{{"tensor"}};
  const si::Partition by_inputs{{}, {"tensor"}};
  const std::int64_t width = config.width;
  const std::int64_t kv_width = width / config.heads * config.kv_heads;
  const std::int64_t multiple = 128 * ranks.tensor;

  const si::Parameter embedding{
      .name = "model.embed_tokens.weight",
      .global_shape = {config.vocabulary, width},
      .distribution = normal,
      .partition = by_outputs,
      .only_on = {{"pipeline", 0}},
      .padded_shape = {(config.vocabulary + multiple - 1) / multiple * multiple, width}};
  std::vector<si::Weight> model{embedding};

  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = "model.layers." + std::to_string(layer) + ".";
    const std::vector<si::MeshPosition> stage{{"pipeline", layer * ranks.pipeline / config.layers}};
    const auto linear = [&](const char* name, const si::Shape& shape, const si::Partition& split) {
      return si::Parameter{prefix + name + ".weight", shape, normal, split, stage};
    };
    const auto norm = [&](const char* name) {
      return si::Parameter{prefix + name + ".weight", {width}, si::Constant{1}, {}, stage};
    };
    model.emplace_back(norm("input_layernorm"));
    model.emplace_back(
        si::Fused{.parts = {linear("self_attn.q_proj", {width, width}, by_outputs),
                            linear("self_attn.k_proj", {kv_width, width}, by_outputs),
                            linear("self_attn.v_proj", {kv_width, width}, by_outputs)},
                  .groups = config.kv_heads});
    model.emplace_back(linear("self_attn.o_proj", {width, width}, by_inputs));
    model.emplace_back(norm("post_attention_layernorm"));
    model.emplace_back(si::Fused{{linear("mlp.gate_proj", {config.mlp_width, width}, by_outputs),
                                  linear("mlp.up_proj", {config.mlp_width, width}, by_outputs)}});
    model.emplace_back(linear("mlp.down_proj", {width, config.mlp_width}, by_inputs));
  }

  const std::vector<si::MeshPosition> last_stage{{"pipeline", ranks.pipeline - 1}};
  model.emplace_back(si::Parameter{"model.norm.weight", {width}, si::Constant{1}, {}, last_stage});
  si::Parameter head = embedding;
  head.name = "lm_head.weight";
  head.only_on = last_stage;
  if (config.ties_head) head.tied_to = embedding.name;
  // A single stage uses the embedding's own buffer as its tied head.
  if (!config.ties_head || ranks.pipeline > 1) model.emplace_back(head);
  return model;
}

/// ZeRO's float32 master weights: all that a rank holds, flattened and split over "data".
inline si::Weight master_weights(const std::vector<si::Weight>& model) {
  si::Flat flat{.parts = {}, .partition = {{"data"}}, .part_alignment = 64, .total_alignment = 128};
  for (const si::Weight& weight : model) {
    if (const auto* fused = std::get_if<si::Fused>(&weight))
      flat.parts.emplace_back(*fused);
    else
      flat.parts.emplace_back(std::get<si::Parameter>(weight));
  }
  return flat;
}

}  // namespace llama
