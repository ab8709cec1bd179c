"""`shardinit write`, on local folders and a mock of the Hub."""

import fnmatch
import importlib.util
import json
import os

import huggingface_hub
import pytest

import shardinit as si
import shardinit.torch as st
from checkpoint_models import (
    COMPRESSED,
    FP8,
    GPT_OSS,
    LLAMA,
    MXFP4,
    QWEN_MOE,
    read_files,
    read_tensors,
    recorded,
)
from shardinit.torch._checkpoint import _limits
from write_command import make_folder, saved_config
from zoo.checkpoints import tensor_difference

QWEN = LLAMA | {"model_type": "qwen3", "layer_types": ["full_attention"] * 2, "head_dim": 16}
VISION = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
LLAVA = {"model_type": "llava", "text_config": LLAMA, "vision_config": VISION}
GROUPED = LLAMA | {"model_type": "deepseek_v3", "n_routed_experts": 4, "num_experts_per_tok": 2}
GROUPED |= {"n_group": 2, "topk_group": 1, "topk_method": "noaux_tc", "moe_layer_freq": 1}
GROUPED |= {"num_nextn_predict_layers": 0, "num_key_value_heads": 4}
HALF = LLAMA | {"dtype": "float16"}
AUTOENCODER = {"_class_name": "AutoencoderKL", "block_out_channels": [32]}


def test_it_writes_what_save_checkpoint_does_and_a_second_run_keeps_it(write):
    assert "out has Qwen3MoeForCausalLM: " in write(QWEN_MOE, "--seed", "7")
    assert tensor_difference("out", st.save_checkpoint(recorded(QWEN_MOE), 7, "api")) is None
    assert "An earlier run had written 1" in write(QWEN_MOE, "--seed", "7")
    assert "holds other weights" in write(QWEN_MOE, fails=True)
    write(QWEN_MOE, "--overwrite")
    assert tensor_difference("out", "api")


def test_config_files_as_people_save_them_give_the_same_checkpoint(write):
    write(LLAMA, folder="reference")
    old = {name.replace("dtype", "torch_dtype"): value for name, value in LLAMA.items()}
    write(old)
    assert tensor_difference("out", "reference") is None and "dtype" not in saved_config()
    text = json.dumps(dict(reversed(LLAMA.items())), indent="\t").replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        write(text.encode(encoding), folder=encoding)
        assert read_files(encoding) == read_files("reference")


def test_set_reaches_nested_fields_aliases_and_lists_of_layers(write):
    write(LLAVA, "--set", "text_config.num_hidden_layers=1", "--set", "text_config.hidden_act=relu")
    assert saved_config()["text_config"]["hidden_act"] == "relu"
    assert not any("layers.1." in name for name in read_tensors("out"))
    settings = ["--set", "num_hidden_layers=1", "--set", "rope_parameters.rope_theta=5.0"]
    write(QWEN, *settings, "--dtype", "float16", "--overwrite")
    config = saved_config()
    assert (config["layer_types"], config["dtype"]) == (["full_attention"], "float16")
    assert config["rope_parameters"]["rope_theta"] == 5
    gpt2 = {"model_type": "gpt2", "n_embd": 24, "n_layer": 3, "vocab_size": 8}
    write(gpt2, "--set", "num_hidden_layers=1", "--overwrite")
    assert saved_config()["n_layer"] == 1


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (LLAMA, ["--set", "hiden_size=8"], "does not have: the nearest fields are 'hidden_size'"),
        (LLAVA, ["--set", "num_hidden_layers=1"], "'text_config.num_hidden_layers'"),
        (LLAVA | {"vocab_size": 64}, ["--set", "vocab_size=8"], "set text_config.vocab_size too"),
        (LLAVA, ["--set", "text_config.layers=1"], "'text_config.layers', which this config"),
        (AUTOENCODER, ["--set", "latent=1"], "'latent', which this config does not have"),
        (LLAMA, ["--set", "mlp_bias=False"], "write the value as JSON"),
        (LLAMA, ["--set", "vocab_size.x=1"], "vocab_size is 64, which has no fields"),
        (LLAMA, ["--set", "num_attention_heads=5"], "cannot be built from this config"),
        (QWEN, ["--set", "sliding_window=16"], "the library makes it null"),
        (LLAMA, ["--set", "dtype=float16", "--dtype", "float32"], "pass --dtype alone"),
        (LLAVA, ["--dtype", "float16", "--set", "text_config.dtype=float32"], "has no effect"),
        (GROUPED, ["--set", "num_nextn_predict_layers=1"], "the written tensors has 0"),
        (GROUPED, ["--set", "moe_layer_freq=2"], "builds the model as if it were 1"),
        (GROUPED, ["--set", "n_routed_experts=2"], "of n_group, which is 2, and at least twice"),
        (GROUPED, ["--set", "topk_group=3"], "must be at most n_group"),
        (LLAMA, ["--set", "hidden_act=SILU"], "'SILU', which is its hidden_act"),
        (LLAMA, ["--rule", "*inv_freq=Constant(1)"], "matches no saved tensor"),
        (LLAMA, ["--rule=*_proj*=Normal()", "--rule=*o_proj*=Constant(0)"], "put it earlier"),
        (LLAMA, ["--set", "initializer_range=0.0"], "then draws with 0.02"),
        (LLAMA | {"has_gate": True}, ["--set", "has_gate=false"], "without that field"),
        (LLAMA, ["--max-shard-size", "big"], "not 'big'"),
        (LLAMA | {"quantization_config": {"quant_method": "gptq"}}, [], "'gptq'"),
        (LLAMA | {"architectures": ["pipeline"]}, [], 'architectures=["LlamaForCausalLM"]'),
        (LLAMA | {"model_type": "lama"}, [], "no model type 'lama'"),
        (LLAMA | {"dtype": "int8"}, [], "dtype is 'int8'"),
        ({"_class_name": "DDIMScheduler"}, [], "no model with weights called 'DDIMScheduler'"),
        ({"hidden_size": 8}, [], "does not say which model it is"),
        (b'{"a": 1,\n}', [], "model.json is not valid JSON: "),
        ("nowhere/config.json", [], "no file or folder nowhere/config.json"),
        (".", [], ". has no config.json"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(write, model, arguments, words):
    assert words in write(model, *arguments, fails=True)
    assert not os.path.exists("out")


def test_a_dry_run_prints_the_tensors_and_the_size(write):
    fields = GPT_OSS | {"quantization_config": MXFP4, "dtype": None}
    lines = [" ".join(each.split()) for each in write(fields, "--dry-run").splitlines()]
    assert not os.path.exists("out")
    assert "model.layers.[0-1].mlp.experts.down_proj_blocks x2 (3, 64, 3, 16) uint8 18,432" in lines
    assert "lm_head.weight (64, 64) bfloat16 8,192" in lines
    write(fields)
    assert f"total {sum(each.nbytes for each in read_tensors('out').values()):,}" in lines
    assert "_blocks" not in write(fields, "--dry-run", "--no-quantization", folder="plain")


def test_a_hub_name_fetches_the_config_and_tokenizer_and_nothing_else(write, tmp_path, monkeypatch):
    small = {"tokenizer.json": "{}", "additional_chat_templates/tools.jinja": "{{ tools }}"}
    hub = {"config.json": LLAMA, "vae/config.json": AUTOENCODER, "modeling.py": "", **small}
    hub |= dict.fromkeys(["model.safetensors", "pytorch_model.bin", "vae/weights.gguf"], "")

    def download(repository, allow_patterns):
        assert repository == "owner/name"
        wanted = [name for each in allow_patterns for name in fnmatch.filter(hub, each)]
        make_folder(tmp_path / "cache", {name: hub[name] for name in wanted})
        return str(tmp_path / "cache")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    write("owner/name")
    write("owner/name/vae", folder="vae")
    assert read_files("cache").keys() == {"config.json", "vae/config.json", *small}
    assert read_files("out").items() >= {(name, text.encode()) for name, text in small.items()}
    assert read_files("vae").keys() == {"config.json", "diffusion_pytorch_model.safetensors"}


def test_a_pipeline_is_refused_with_its_parts(write, tmp_path):
    index = {"_class_name": "FluxPipeline", "vae": ["diffusers", "AutoencoderKL"]}
    make_folder(tmp_path / "flux", {"model_index.json": index})
    assert "flux/PART, where PART is a model among vae" in write("flux", fails=True)


def test_names_in_a_config_choose_no_path(write, tmp_path):
    names = {"transformers_weights": "../outside.safetensors", "_name_or_path": "../outside"}
    tokenizer = {"tokenizer_file": "../private.json", "fast_tokenizer_files": ["../private.json"]}
    files = {"in/config.json": LLAMA | names, "in/tokenizer_config.json": tokenizer}
    make_folder(tmp_path, files | {"private.json": "{}"})
    write("in")
    assert sorted(os.listdir()) == ["in", "out", "private.json"]
    assert len(read_files("out")) == 4 and "outside" not in str(saved_config())


OWN_CODE = """
import torch, transformers

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(config.width, 2)
        self.post_init()
"""


def test_a_models_own_code_runs_only_with_the_flag(write, tmp_path):
    classes = {"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    config = {"model_type": "own", "width": 3, **classes}
    make_folder(tmp_path / "in", {"config.json": config, "own.py": OWN_CODE})
    make_folder(tmp_path / "known", {"config.json": LLAMA | classes, "own.py": OWN_CODE})
    assert "--trust-remote-code" in write("in", fails=True)
    assert "LlamaForCausalLM" in write("known", folder="native")
    assert not (tmp_path / "m").exists()
    write("in", "--trust-remote-code", "--set", "width=5")
    assert read_tensors("out")["layer.weight"].shape == (2, 5)
    assert read_files("out")["own.py"] == OWN_CODE.encode()


@pytest.mark.parametrize(
    ("package", "cure"),
    [("transformers", "pip install 'shardinit[write]'"), ("diffusers", "pip install diffusers")],
)
def test_a_missing_package_is_named_with_its_install_command(write, monkeypatch, package, cure):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == package else find(n))
    assert cure in write(AUTOENCODER, fails=True)


def test_a_quantized_model_too_large_for_any_memory_has_a_size(write):
    fields = LLAMA | {"quantization_config": FP8, "vocab_size": 2**42}
    assert "needs 1125.90 TB" in write(fields, fails=True)


@pytest.mark.parametrize("arguments", [[], ["--overwrite"], ["--overwrite", "--dry-run"]])
@pytest.mark.parametrize("model", ["in", "in/config.json", "link/config.json"])
def test_the_source_is_never_written_over(write, tmp_path, model, arguments):
    make_folder(tmp_path / "in", {"config.json": LLAMA, "model.safetensors": "trained"})
    (tmp_path / "link").mkdir()
    (tmp_path / "link/config.json").symlink_to(tmp_path / "in/config.json")
    before = read_files("in")
    for folder in ("link/../in", "in/new/.."):
        assert "is read from" in write(model, *arguments, folder=folder, fails=True)
    assert read_files("in") == before


def test_overwrite_removes_all_of_the_old_checkpoint_and_nothing_of_the_users(write, tmp_path):
    small = ["tokenizer.json", "additional_chat_templates/tools.jinja", "chat_template.jinja"]
    make_folder(tmp_path / "in", {"config.json": LLAMA, **dict.fromkeys(small, "{}")})
    write("in", "--max-shard-size", "20KB")
    own = {"chat_template.jinja": "edited", "vocab.txt": "added", "README.md": "notes"}
    make_folder(tmp_path / "out", own | {"hf_quant_config.json": "{}"})
    write(QWEN_MOE, "--overwrite")
    write(QWEN_MOE, folder="new")
    assert read_files("out") == read_files("new") | {n: text.encode() for n, text in own.items()}
    assert not os.path.exists("out/additional_chat_templates")
    # Two tokenizers are never mixed, and this one is the user's own.
    assert "'vocab.txt', which a loader" in write("in", "--overwrite", fails=True)


def test_overwrite_takes_another_makers_tokenizer_with_its_weights_and_says_so(write, tmp_path):
    make_folder(tmp_path / "in", {"config.json": LLAMA, "tokenizer.json": "{}"})
    old = ["pytorch_model.bin", "quant_config.json", "vocab.txt"]
    own = {"vocabulary_notes.txt", "tokenizer.backup.json"}
    make_folder(tmp_path / "out", dict.fromkeys([*old, *own], "{}"))
    for arguments in (["--dry-run"], []):
        printed = write("in", "--overwrite", *arguments)
        assert all(repr(name) in printed for name in old)
    write("in", folder="new")
    assert read_files("out").keys() == read_files("new").keys() | own


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "hf_quant_config.json", "consolidated.safetensors"]
)
def test_a_file_that_would_join_the_checkpoint_is_neither_mixed_in_nor_lost(write, tmp_path, name):
    make_folder(tmp_path / "in", {"config.json": LLAMA, "tokenizer.json": "{}"})
    make_folder(tmp_path / "out", {name: "mine"})
    for arguments in ([], ["--overwrite"]):
        assert name in write("in", *arguments, fails=True)
    assert read_files("out") == {name: b"mine"}


def test_a_quantization_beside_a_config_of_another_name_is_not_passed_over(write, tmp_path):
    make_folder(tmp_path, {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}})
    assert "may or may not be its quantization" in write(LLAMA, fails=True)
    assert "hf_quant_config.json is left out" in write(LLAMA, "--no-quantization")
    make_folder(tmp_path, {"config.json": LLAMA})
    plain = ["--set", "quantization_config=null", "--overwrite"]
    assert "pass --no-quantization" in write(".", *plain, fails=True)


@pytest.mark.parametrize("arguments", [[], ["--dry-run"]])
def test_a_dry_run_fails_where_the_write_does(write, tmp_path, monkeypatch, arguments):
    (tmp_path / "link").symlink_to("nowhere")
    assert "a broken link" in write(LLAMA, *arguments, folder="link/out", fails=True)
    assert "is a file" in write(LLAMA, *arguments, folder="model.json/out", fails=True)
    assert "a shorter one" in write(LLAMA, *arguments, folder="new/" + 300 * "x", fails=True)
    monkeypatch.setattr(os, "access", lambda *details: False)  # Root may write anywhere.
    assert "cannot be written to" in write(LLAMA, *arguments, fails=True)
    assert sorted(os.listdir()) == ["link", "model.json"]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, and must be at"),
        (LLAMA | {"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        (LLAMA | {"vocab_size": 0}, "vocab_size is 0"),
        (LLAMA | {"vocab_size": 10**19}, "must be at most 2^48"),
        (LLAMA | {"num_labels": 10**9}, "num_labels is 1000000000"),
        (LLAMA | {"initializer_range": float("nan")}, "initializer_range is nan"),
        (LLAMA | {"num_key_value_heads": 3}, "a multiple of num_key_value_heads"),
        (LLAMA | {"architectures": {"name": "LlamaModel"}}, "a list of class names"),
        (LLAVA | {"text_config": LLAMA | {"hidden_size": -4}}, "text_config.hidden_size is -4"),
        (QWEN_MOE | {"num_experts_per_tok": 4}, "at most num_experts, which is 3"),
        (
            QWEN_MOE | {"num_experts": 200_000},
            "makes 1,200,000 tensors, and the limit is 1,000,000",
        ),
        (AUTOENCODER | {"layers_per_block": 10**9}, "layers_per_block is 1000000000"),
        (
            {"model_type": "gpt2", "n_layer": 1, "initializer_range": 1e5, "dtype": "float16"},
            "overflows",
        ),
        (HALF | {"initializer_range": 1e-10}, "underflows float16"),
        (
            HALF | {"initializer_range": 1e-5, "quantization_config": COMPRESSED["int4"]},
            "its scales in int4 underflow float16",
        ),
        (GROUPED | {"num_key_value_heads": 2}, "latent attention needs as many"),
        (GROUPED | {"first_k_dense_replace": 0, "n_shared_experts": 0}, "n_shared_experts is 0"),
        pytest.param(b'{"x":' * 100 + b"1" + b"}" * 100, "model.json is nested", id="deep"),
        pytest.param(b'{"x":' * 5000 + b"1" + b"}" * 5000, "model.json is nested", id="deeper"),
    ],
)
def test_an_impossible_config_is_refused_by_name(write, model, words):
    assert words in write(model, "--dry-run", fails=True)
    assert words in write(model, fails=True)
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    "rule", ["Normal(std=1e-8)", "TruncatedNormal(std=1e-8)", "Uniform(0, 1e-8)", "Constant(1e-8)"]
)
def test_a_rule_that_would_give_zeros_in_float16_is_refused(write, rule):
    assert "underflows" in write(HALF, "--rule", f"*o_proj*={rule}", fails=True)


def test_small_weights_that_float16_holds_are_written(write):
    write(HALF, "--rule", "*o_proj*=Normal(std=1e-6)", "--rule", "*up_proj*=Constant(0)")
    saved = read_tensors("out")["model.layers.0.self_attn.o_proj.weight"]
    assert saved.float().std() == pytest.approx(1e-6, rel=0.05)


def test_a_constructor_is_stopped_at_the_limit_on_tensors(write, monkeypatch):
    monkeypatch.setattr(_limits, "MOST_TENSORS", 10)
    assert "over 10 tensors" in write(LLAMA, fails=True)


def test_set_can_correct_an_impossible_field(write):
    write(LLAMA | {"num_hidden_layers": 10**9}, "--set", "num_hidden_layers=2")
    write(LLAMA, folder="reference")
    assert read_files("out") == read_files("reference")


def test_rules_give_the_weights_of_save_checkpoint(write):
    write(QWEN_MOE, "--rule", "*down_proj* = Normal(std=0.5)", "--rule=*norm.weight=Uniform(-1, 2)")
    rules = {"*down_proj*": si.Normal(std=0.5), "*norm.weight": si.Uniform(-1, 2)}
    assert tensor_difference("out", st.save_checkpoint(recorded(QWEN_MOE), 0, "api", rules)) is None


def test_a_rule_for_a_saved_name_is_refused_with_the_models_own(write):
    rule = ["--rule", "*.down_proj.weight=Constant(0)"]
    assert "'model.layers.*.mlp.experts.down_proj'" in write(QWEN_MOE, *rule, fails=True)
    partly_dense = QWEN_MOE | {"mlp_only_layers": [0]}
    assert "part of 'model.layers.1.mlp.experts.down_proj'" in write(
        partly_dense, *rule, fails=True
    )


@pytest.mark.parametrize(
    "rule",
    [
        "Normal(std=1)",
        "*=Normal(0.02)",
        "*=normal(1)",
        "*=Normal(std=-1)",
        "*=Normal(s=1)",
        "*=Normal(exit())",
    ],
)
def test_a_bad_rule_is_a_bad_argument(write, capsys, rule):
    with pytest.raises(SystemExit, match="2"):
        write(LLAMA, "--rule", rule)
    assert f"{rule!r} is not PATTERN=DISTRIBUTION" in capsys.readouterr().err
