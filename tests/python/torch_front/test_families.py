"""The names, shapes and dtypes that each family's makers publish, and that engines read."""

import json

import pytest
import torch
import transformers

import shardinit.torch as st
from checkpoint_models import FP8, QWEN_MOE, SIZES, modelopt, read_tensors
from write_command import saved_config, settings

BF16, F32 = torch.bfloat16, torch.float32
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = SIZES | EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = ROUTED | {"q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 1}
LATENT |= {"num_key_value_heads": 4}
INDEXED = {"index_n_heads": 2, "index_head_dim": 64}
QWEN_TEXT = SIZES | EXPERTS | {"num_experts": 4, "head_dim": 16}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 64, "deepstack_visual_indexes": []}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2}
SIGLIP = VISION | {"vision_use_head": False}
ADAPTER = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 16)
GEMMA4_TEXT = {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
LOCAL = SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2}
KIMI = {
    "model_type": "kimi_k25",
    "architectures": ["KimiK25ForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": LATENT | {"model_type": "kimi_k2"},
    "vision_config": {f"vt_{name}": value for name, value in VISION.items()},
}
MIMO = ROUTED | {"model_type": "mimo_v2_flash", "head_dim": 24, "v_head_dim": 16}
MIMO |= {"swa_num_key_value_heads": 4, "hybrid_layer_pattern": [0, 1]}
V4 = ROUTED | INDEXED | {"model_type": "deepseek_v4", "num_key_value_heads": 1, "head_dim": 64}
V4 |= {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2}
V4 |= {"num_hash_layers": 1, "compress_ratios": [0, 4]}
del V4["intermediate_size"]
QWEN_VL = {"model_type": "qwen3_vl_moe", "text_config": QWEN_TEXT, "vision_config": QWEN_VISION}
GEMMA = {"model_type": "gemma3", "text_config": SIZES, "vision_config": SIGLIP}
GLM = LATENT | INDEXED | {"model_type": "glm_moe_dsa"}
MINIMAX = LOCAL | {"model_type": "minimax_m2"}
NEMOTRON = ROUTED | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME", "n_groups": 1}
NEMOTRON |= {"mamba_num_heads": 2, "moe_shared_expert_intermediate_size": 32}
ROUTER = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}

DEEPSEEK_TENSORS = {
    "model.layers.1.mlp.gate.weight": ((4, 64), F32),  # as released; engines cast it
    "model.layers.1.mlp.gate.e_score_correction_bias": ((4,), F32),
    "model.layers.1.mlp.experts.3.down_proj.weight": ((64, 16), BF16),
}
PUBLISHED = {
    "deepseek_v3": (LATENT, DEEPSEEK_TENSORS),
    "deepseek_v32": (LATENT | INDEXED, DEEPSEEK_TENSORS),
    "glm_moe_dsa": (LATENT | INDEXED, DEEPSEEK_TENSORS),
    "kimi_k2": (LATENT, DEEPSEEK_TENSORS),
    "kimi_k25": (
        KIMI,
        {f"language_model.{name}": tensor for name, tensor in DEEPSEEK_TENSORS.items()}
        | {
            "language_model.lm_head.weight": ((64, 64), BF16),
            "vision_tower.encoder.blocks.0.wqkv.weight": ((48, 16), BF16),
            "vision_tower.encoder.blocks.0.mlp.fc0.weight": ((16, 16), BF16),
            "vision_tower.encoder.final_layernorm.weight": ((16,), BF16),
            "vision_tower.patch_embed.proj.weight": ((16, 3, 14, 14), BF16),
            "vision_tower.patch_embed.pos_emb.weight": ((64, 64, 16), BF16),
            "mm_projector.pre_norm.weight": ((16,), BF16),
            "mm_projector.proj.2.weight": ((64, 64), BF16),
        },
    ),
    "deepseek_v4": (
        V4,
        {
            "embed.weight": ((64, 64), BF16),
            "head.weight": ((64, 64), BF16),
            "norm.weight": ((64,), BF16),
            "hc_head_fn": ((4, 256), F32),
            "layers.0.attn.kv_norm.weight": ((64,), BF16),
            "layers.0.ffn.gate.tid2eid": ((64, 2), torch.int64),
            "layers.1.attn.compressor.norm.weight": ((64,), BF16),
            "layers.1.ffn.experts.3.w2.weight": ((64, 16), BF16),
        },
    ),
    "gemma3": (GEMMA, {"vision_tower.vision_model.post_layernorm.weight": ((16,), BF16)}),
    "gemma4": (
        {
            "text_config": QWEN_TEXT | GEMMA4_TEXT,
            "vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 8},
        },
        {
            "model.language_model.layers.0.experts.gate_up_proj": ((4, 32, 64), BF16),
            "model.language_model.layers.0.router.per_expert_scale": ((4,), BF16),
            "model.embed_vision.embedding_projection.weight": ((64, 16), BF16),
        },
    ),
    "gpt_oss": (
        LOCAL,
        {
            "model.layers.0.mlp.experts.gate_up_proj": ((4, 64, 192), BF16),
            "model.layers.0.self_attn.sinks": ((4,), BF16),
        },
    ),
    "llama4": (
        {"text_config": LOCAL | {"intermediate_size_mlp": 32}, "vision_config": VISION | ADAPTER},
        {
            "language_model.model.layers.0.feed_forward.experts.down_proj": ((4, 96, 64), BF16),
            "vision_model.model.layers.0.self_attn.o_proj.weight": ((16, 16), BF16),
        },
    ),
    "mixtral": (LOCAL, {"model.layers.0.block_sparse_moe.experts.3.w2.weight": ((64, 96), BF16)}),
    "mimo_v2_flash": (
        MIMO,
        {
            "model.layers.1.self_attn.k_proj.weight": ((96, 64), BF16),
            "model.layers.1.self_attn.attention_sink_bias": ((4,), BF16),
        },
    ),
    "minimax_m2": (
        MINIMAX,
        {
            "model.layers.0.block_sparse_moe.gate.weight": ((4, 64), F32),
            "model.layers.0.block_sparse_moe.experts.3.w2.weight": ((64, 96), BF16),
        },
    ),
    "nemotron_h": (
        NEMOTRON,
        {
            "backbone.embeddings.weight": ((64, 64), BF16),
            "backbone.layers.0.mixer.A_log": ((2,), BF16),
            "backbone.layers.1.mixer.experts.3.up_proj.weight": ((16, 64), BF16),
            "backbone.layers.1.mixer.shared_experts.up_proj.weight": ((32, 64), BF16),
        },
    ),
    "qwen3_5_moe": (
        {"text_config": QWEN_TEXT, "vision_config": QWEN_VISION},
        {
            "model.language_model.layers.0.mlp.experts.gate_up_proj": ((4, 32, 64), BF16),
            "model.language_model.layers.0.linear_attn.A_log": ((32,), F32),
        },
    ),
    "qwen3_moe": (QWEN_TEXT, {"model.layers.0.mlp.experts.3.down_proj.weight": ((64, 16), BF16)}),
    "qwen3_vl_moe": (
        QWEN_VL,
        {
            "model.language_model.layers.0.mlp.experts.gate_up_proj": ((4, 64, 32), BF16),
            "model.language_model.layers.0.mlp.experts.down_proj": ((4, 16, 64), BF16),
        },
    ),
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_files_are_the_makers_and_load_as_the_models_weights(write, family):
    fields, wanted = PUBLISHED[family]
    write(fields | {"model_type": family})
    saved = {name: (tensor.shape, tensor.dtype) for name, tensor in read_tensors("out").items()}
    assert {name: saved.get(name) for name in wanted} == wanted

    is_text = "text_config" not in fields
    auto = (
        transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    )
    loaded, report = auto.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    initial = st.initial_weights(st.deferred(auto.from_config, loaded.config), 0)
    for name, weight in loaded.named_parameters():
        assert torch.equal(weight.float(), initial.get_tensor(name).float()), name


@pytest.mark.parametrize("fields", [GEMMA, QWEN_VL], ids=["renamed", "transposed"])
def test_save_checkpoint_has_the_same_layout_for_a_loaded_model(write, fields):
    write(fields)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained("out")
    again = read_tensors(st.save_checkpoint(loaded, 1, "again", only_missing=True))
    first = read_tensors("out")
    assert again.keys() == first.keys()
    assert all(torch.equal(again[name], first[name]) for name in first)


def test_experts_that_readers_would_transpose_differently_are_refused(write):
    square = settings({"text_config.moe_intermediate_size": 32})
    assert "(4, 64, 64), and if it is square" in write(QWEN_VL, *square, fails=True)


def test_a_hash_router_gives_each_token_distinct_experts_and_each_expert_its_share(write):
    write(V4)
    table = read_tensors("out")["layers.0.ffn.gate.tid2eid"]
    assert (table[:, 0] != table[:, 1]).all() and table.flatten().bincount().tolist() == [32] * 4


def test_the_fields_that_only_engines_read_stay_true(write):
    write(MIMO, "--set", "num_key_value_heads=1")
    assert saved_config()["swa_num_key_value_heads"] == 2
    assert {"swa_head_dim", "sliding_window_size", "layernorm_epsilon"} <= saved_config().keys()
    error = write(MIMO, "--set", "swa_num_key_value_heads=1", fails=True)
    assert (
        "swa_num_key_value_heads as 1, but transformers builds the model as if it were 4" in error
    )
    write(MIMO | {"layernorm_epsilon": 1e-5}, "--set", "rms_norm_eps=1", "--overwrite")
    assert json.dumps(saved_config()["layernorm_epsilon"]) == "1.0"
    write(KIMI, "--set", "vision_config.num_hidden_layers=2", "--overwrite")
    assert saved_config()["vision_config"]["vt_num_hidden_layers"] == 2


@pytest.mark.parametrize(
    ("fields", "added"),
    [
        (LATENT | {"model_type": "deepseek_v3"}, ROUTER),
        (LATENT | {"model_type": "kimi_k2"}, ROUTER),
        (GLM, ROUTER),
        (V4, {"topk_method": "noaux_tc"}),
        (V4 | {"quantization_config": FP8}, {"topk_method": "noaux_tc", "expert_dtype": "fp8"}),
        (MINIMAX, {"use_qk_norm": True, "use_routing_bias": True, "scoring_func": "sigmoid"}),
        (QWEN_MOE, {}),
    ],
)
def test_the_config_gains_the_fields_without_which_engines_build_another_model(
    write, fields, added
):
    write(fields)
    new = saved_config().keys() - fields.keys() - {"architectures"}
    assert {name: saved_config()[name] for name in new} == added


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (NEMOTRON | {"n_shared_experts": 0}, "n_shared_experts as 0"),
        (V4 | {"n_shared_experts": 2}, "n_shared_experts as 2"),
        (QWEN_MOE | {"shared_expert_intermediate_size": 32}, "intermediate_size as 32"),
        (GLM | {"mlp_layer_types": ["sparse", "sparse"]}, "first_k_dense_replace as 1"),
        (GLM | {"mlp_layer_types": ["sparse", "dense"]}, "a dense layer after a sparse one"),
    ],
)
def test_a_config_from_which_engines_would_build_other_layers_is_refused(write, fields, words):
    assert words in write(fields, "--dry-run", fails=True)


def test_a_head_that_the_model_cannot_tie_is_not_declared_tied(write):
    assert "its own head" in write(NEMOTRON, "--set", "tie_word_embeddings=true", fails=True)


def test_the_last_count_of_layers_wins(write):
    write(NEMOTRON, "--set", "num_hidden_layers=1", "--set", "num_hidden_layers=2")
    assert saved_config()["hybrid_override_pattern"] == "ME"


def test_the_count_of_dense_layers_follows_their_list(write):
    write(GLM, "--set", 'mlp_layer_types=["sparse", "sparse"]')
    assert saved_config()["first_k_dense_replace"] == 0


@pytest.mark.parametrize(
    ("fields", "layer"),
    [
        (GLM, "model.layers.0.self_attn.indexer.weights_proj"),
        (V4, "layers.1.attn.compressor.wkv"),
        (V4, "layers.1.attn.indexer.weights_proj"),
        (GEMMA, "vision_tower.vision_model.encoder.layers.0.mlp.fc1"),
    ],
)
def test_layers_that_engines_build_plain_are_not_quantized(write, fields, layer):
    write(fields | {"quantization_config": modelopt("FP8")})
    assert read_tensors("out")[f"{layer}.weight"].dtype == BF16
    assert layer in saved_config()["quantization_config"]["ignore"]


def test_deepseek_v4_has_its_makers_name_for_scales_with_fp8_experts_too(write):
    write(V4 | {"quantization_config": FP8 | {"weight_block_size": [16, 16]}})
    saved = read_tensors("out")
    assert saved["layers.0.attn.wo_a.scale"].dtype == F32
    assert not any(name.endswith("scale_inv") for name in saved)
    auto = transformers.AutoModelForCausalLM
    _, report = auto.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())


def test_save_checkpoint_declares_no_prediction_layer(tmp_path):
    config = transformers.AutoConfig.for_model("deepseek_v3", **LATENT, num_nextn_predict_layers=1)
    model = st.deferred(transformers.AutoModelForCausalLM.from_config, config)
    saved = transformers.AutoConfig.from_pretrained(st.save_checkpoint(model, 0, tmp_path))
    assert (saved.num_nextn_predict_layers, model.config.num_nextn_predict_layers) == (0, 1)
