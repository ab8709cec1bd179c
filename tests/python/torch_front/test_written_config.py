"""`shardinit write` saves the user's own config, and `--set` reaches all that follows from it."""

import json
from pathlib import Path

import pytest
import transformers

from checkpoint_models import GPT_OSS, LLAMA, QWEN_MOE, SIZES, read_tensors
from write_command import make_folder, saved_config, settings

DEEPSEEK = SIZES | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
DEEPSEEK |= {"n_routed_experts": 8, "moe_intermediate_size": 16, "q_lora_rank": 16}
DEEPSEEK |= {"num_key_value_heads": 4, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
HYBRID = SIZES | {"model_type": "nemotron_h", "mamba_num_heads": 8, "moe_intermediate_size": 16}
HYBRID |= {"moe_shared_expert_intermediate_size": 16}
del HYBRID["num_hidden_layers"]


def test_the_config_is_the_users_own(write):
    fields = QWEN_MOE | {"architectures": ["Qwen3MoeForCausalLM"], "rope_theta": 1e6}
    fields |= {"rope_scaling": None, "transformers_version": "4.51.0", "my_note": {"a": [1]}}
    assert "Changed" not in write(fields)
    assert saved_config() == fields


def test_the_changes_that_make_it_true_are_printed(write):
    printed = write(DEEPSEEK | {"num_nextn_predict_layers": 1, "auto_map": {"AutoConfig": "a.B"}})
    assert saved_config() == DEEPSEEK | {"num_nextn_predict_layers": 0, "scoring_func": "sigmoid"}
    assert printed.splitlines()[:-1] == [
        "Changed in config.json:",
        '  auto_map: {"AutoConfig": "a.B"} -> (none)',
        "  num_nextn_predict_layers: 1 -> 0",
        '  scoring_func: (none) -> "sigmoid"',
    ]


def test_a_dtype_reaches_each_part_in_the_files_spelling(write):
    text = {name.replace("dtype", "torch_dtype"): value for name, value in LLAMA.items()}
    vision = {"model_type": "clip_vision_model", "hidden_size": 12, "num_hidden_layers": 1}
    fields = {"model_type": "llava", "torch_dtype": "bfloat16", "text_config": text}
    write(fields | {"vision_config": vision}, "--dtype", "float16")
    config = saved_config()
    assert config["torch_dtype"] == config["text_config"]["torch_dtype"] == "float16"
    assert "dtype" not in config


def test_set_reaches_the_fields_that_the_library_derived(write):
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1}
    write(transformers.T5Config(**sizes).to_dict(), "--set", "feed_forward_proj=gated-gelu")
    assert any(".wi_0." in name for name in read_tensors("out"))
    assert (saved_config()["is_gated_act"], saved_config()["dense_act_fn"]) == (True, "gelu_new")


def test_a_derived_list_follows_more_layers_and_a_stated_size_stays(write):
    fields = LLAMA | {"model_type": "qwen3", "layer_types": ["full_attention"] * 2, "head_dim": 16}
    printed = write(fields, *settings({"num_hidden_layers": 3, "hidden_size": 32}))
    assert 'layer_types: gains 1, ["full_attention"]' in printed
    assert (saved_config()["layer_types"], saved_config()["head_dim"]) == (
        ["full_attention"] * 3,
        16,
    )


@pytest.mark.parametrize(
    ("layers", "field", "kept"),
    [
        (
            {"num_hidden_layers": 4, "hybrid_override_pattern": "M*ME"},
            "hybrid_override_pattern",
            "M*",
        ),
        ({"layers_block_type": ["mamba", "moe", "moe"]}, "layers_block_type", ["mamba", "moe"]),
    ],
)
def test_a_hybrid_is_cut_to_its_first_layers(write, layers, field, kept):
    write(HYBRID | layers, "--set", "num_hidden_layers=2")
    assert saved_config()[field] == kept
    assert {name.split(".")[2] for name in read_tensors("out") if ".layers." in name} == {"0", "1"}


def test_more_layers_than_a_pattern_has_are_refused(write):
    fields = HYBRID | {"num_hidden_layers": 2, "hybrid_override_pattern": "M*"}
    assert "'hybrid_override_pattern'" in write(fields, "--set", "num_hidden_layers=3", fails=True)


def test_set_reaches_each_spelling_that_the_file_has(write):
    fields = QWEN_MOE | {"num_local_experts": 3, "rope_theta": 1e6}
    write(fields, *settings({"num_experts": 2, "rope_parameters.rope_theta": 5.0}))
    config = saved_config()
    assert config["num_experts"] == config["num_local_experts"] == 2
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 5
    write(GPT_OSS | {"experts_per_token": 2}, "--set", "experts_per_token=1", "--overwrite")
    assert saved_config()["num_experts_per_tok"] == saved_config()["experts_per_token"] == 1


@pytest.mark.parametrize("token", [63.0, "63", [5, "63"]])
def test_a_token_id_that_is_no_integer_is_not_left_beyond_the_vocabulary(write, tmp_path, token):
    files = {"config.json": LLAMA, "generation_config.json": {"eos_token_id": token}}
    make_folder(tmp_path / "in", files)
    assert "token ids as integers" in write("in", "--set", "vocab_size=32", fails=True)


def test_token_ids_follow_the_settings_into_the_generation_config(write, tmp_path):
    ids = {"bos_token_id": 62, "eos_token_id": [60, 31], "pad_token_id": 5}
    generation = ids | {"eos_token_id": [60, 63], "temperature": 0.5, "do_sample": True}
    make_folder(tmp_path / "in", {"config.json": LLAMA | ids, "generation_config.json": generation})
    assert "Changed in generation_config.json" in write(
        "in", *settings({"vocab_size": 32, "pad_token_id": 6})
    )
    moved = {"bos_token_id": 30, "eos_token_id": [29, 31], "pad_token_id": 6}
    assert saved_config().items() >= moved.items()
    assert json.loads(Path("out/generation_config.json").read_text()) == generation | moved
    assert "beyond the vocabulary of 64" in write("in", "--set", "eos_token_id=64", fails=True)
