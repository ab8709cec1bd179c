"""A config's FP8 or MXFP4 is the plain checkpoint, rounded by the format's rule."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

import shardinit as si
import shardinit.torch as st
from checkpoint_models import (
    FP8,
    FROZEN,
    GPT_OSS,
    LLAMA,
    MXFP4,
    QWEN_MOE,
    SIZES,
    frozen_line,
    read_files,
    read_tensors,
    recorded,
)
from processes import ROOT
from shardinit.torch._checkpoint import _encodings
from torch_oracle import same_bits

pytestmark = pytest.mark.filterwarnings("ignore::shardinit.QuantizationWarning")


def both(fields, folder, edit=lambda model: None):
    """The tensors of the plain checkpoint and of the quantized one."""
    model = recorded(fields)
    edit(model)
    st.save_checkpoint(model, 1, folder / "plain", quantization=False)
    st.save_checkpoint(model, 1, folder / "quantized")
    return read_tensors(folder / "plain"), read_tensors(folder / "quantized")


def least_power_of_two(largest, limit):
    return next(2.0**e for e in range(-126, 128) if largest <= limit * 2.0**e) if largest else 1.0


@pytest.mark.parametrize("case", FROZEN)
def test_the_quantized_bits_are_frozen_whatever_the_pieces(case, monkeypatch):
    lines = (ROOT / "tests/golden_quantized.txt").read_text().splitlines()
    assert frozen_line(case) in lines
    monkeypatch.setattr(_encodings, "PIECE_ELEMENTS", 1500)
    assert frozen_line(case) in lines


@pytest.mark.parametrize("case", ["fp8/float32", "fp8/ue8m0", "fp8/partial"])
def test_fp8_follows_its_definition(case, tmp_path):
    def edit(model):
        model.model.layers[0].mlp.up_proj.weight.data[:40].zero_()
        model.model.layers[0].mlp.up_proj.weight.data[80:].mul_(1e-36)

    options = FROZEN[case]["quantization_config"]
    (rows, columns), name = options["weight_block_size"], "model.layers.0.mlp.up_proj.weight"
    plain, quantized = both(FROZEN[case], tmp_path, edit)
    weight, scales = plain[name].float().numpy(), quantized[f"{name}_scale_inv"].numpy()
    assert scales.shape == (math.ceil(96 / rows), math.ceil(64 / columns))
    for (i, j), scale in np.ndenumerate(scales):
        block = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        largest = np.abs(weight[block]).max()
        if "scale_fmt" in options:
            assert scale == least_power_of_two(float(largest), 448)
        else:
            assert scale == (max(largest / np.float32(448), 2.0**-126) if largest else 1)
        wanted = (weight[block] / scale).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        assert np.array_equal(quantized[name][block].view(torch.uint8), wanted)


def test_mxfp4_follows_its_definition(tmp_path):
    def edit(model):
        weight = model.model.layers[0].mlp.experts.down_proj.data
        weight[0, :, 0] = 0
        weight[0, :32, 1] = torch.linspace(-6, 1.75, 32)  # every tie

    name = "model.layers.0.mlp.experts.down_proj"
    plain, quantized = both(FROZEN["mxfp4"], tmp_path, edit)
    blocks = plain[name].double().numpy().transpose(0, 2, 1).reshape(3, 64, 3, 32)
    scales = np.vectorize(least_power_of_two)(np.abs(blocks).max(-1), 6)
    assert np.array_equal(quantized[f"{name}_scales"], np.log2(scales) + 127)
    codes = (blocks / scales[..., None]).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert np.array_equal(quantized[f"{name}_blocks"], codes[..., ::2] | codes[..., 1::2] << 4)


def load(folder, quantization=None):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model.state_dict()


@pytest.mark.parametrize("case", ["fp8", "fp8/ue8m0"])
def test_transformers_dequantizes_fp8_to_within_half_a_step(case, tmp_path):
    both(FROZEN[case], tmp_path)
    loaded = load(tmp_path / "quantized", transformers.FineGrainedFP8Config(dequantize=True))
    for name, wanted in load(tmp_path / "plain").items():
        if "_proj" not in name:
            assert same_bits(loaded[name], wanted), name
            continue
        # A step is at most an eighth of a normal value, and 2^-9 of the scale below those.
        steps = (wanted.abs() / 8).clamp(min=wanted.abs().max() / 224 * 2**-9)
        assert 0 < ((loaded[name] - wanted).abs() / steps).max() <= 0.5, name


def test_transformers_dequantizes_mxfp4_to_within_half_a_step(tmp_path):
    _, stored = both(FROZEN["mxfp4"], tmp_path)
    loaded = load(tmp_path / "quantized", transformers.Mxfp4Config(dequantize=True))
    for name, wanted in load(tmp_path / "plain").items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            assert same_bits(loaded[name], wanted), name
            continue
        scales = 2.0 ** (stored[f"{name}_scales"].repeat_interleave(32, 2).mT - 127.0)
        steps = scales * 2.0 ** ((wanted.abs() / scales).log2().floor().clamp(min=0) - 1)
        assert 0 < ((loaded[name] - wanted).abs() / steps).max() <= 0.5, name


@pytest.mark.parametrize(
    ("fields", "options", "spared"),
    [(QWEN_MOE, FP8, ["lm_head", "model.layers.1"]), (GPT_OSS, MXFP4, ["model.layers.1.mlp"])],
)
def test_the_modules_that_the_config_spares_are_as_drawn(fields, options, spared, tmp_path):
    options = options | {"modules_to_not_convert": spared}
    plain, quantized = both(fields | {"quantization_config": options}, tmp_path)
    changed = {n for n in plain if n not in quantized or not same_bits(plain[n], quantized[n])}
    assert changed and all(name.startswith("model.layers.0.") for name in changed)
    configs = {p.parent.name: json.loads(p.read_text()) for p in tmp_path.glob("*/config.json")}
    assert configs["quantized"] == configs["plain"] | {"quantization_config": options}
    assert "quantization_config" not in configs["plain"]


@pytest.mark.parametrize(
    ("fields", "options", "words"),
    [
        (LLAMA, {"quant_method": "awq", "bits": 4}, "quant_method is 'awq'"),
        (LLAMA, FP8 | {"activation_scheme": "static"}, "activation_scheme='static'"),
        (LLAMA, FP8 | {"weight_block_size": None}, "weight_block_size such as"),
        (LLAMA, FP8 | {"store_dtype": "mxfp4"}, "store_dtype='mxfp4'"),
        (LLAMA, FP8 | {"modules_to_not_convert": ["*.gate"]}, "must list patterns"),
        (LLAMA | {"expert_dtype": "fp4"}, FP8, "expert_dtype='fp4'"),
        (LLAMA | {"tie_word_embeddings": True}, FP8 | {"ignored_layers": []}, "'lm_head.weight'"),
        (LLAMA, MXFP4, "LlamaForCausalLM has none"),
        (GPT_OSS | {"intermediate_size": 48}, MXFP4, "down_proj' has 48 inputs"),
    ],
)
def test_any_other_quantization_is_refused_by_name(fields, options, words, tmp_path):
    model = recorded(fields | {"quantization_config": options})
    with pytest.raises(ValueError, match=f"{words}.*--no-quantization"):
        st.save_checkpoint(model, 1, tmp_path)
    assert not read_files(tmp_path)


def test_a_weight_that_is_saved_fused_is_refused(tmp_path):
    config = transformers.NomicBertConfig(**SIZES, quantization_config=FP8)
    with pytest.raises(ValueError, match=r"Wqkv\.weight' is saved fused or rearranged"):
        st.save_checkpoint(st.deferred(transformers.NomicBertModel, config), 1, tmp_path)


def test_a_partial_block_warns(tmp_path):
    with pytest.warns(si.QuantizationWarning, match=r"q_proj.weight'.* part of a 40 x 128 block"):
        st.save_checkpoint(recorded(FROZEN["fp8/partial"]), 1, tmp_path)
