"""A quantized checkpoint is the plain checkpoint, rounded by the format's rule."""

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
    COMPRESSED,
    FLOAT4,
    FLOAT8,
    FP4_EXPERTS,
    FP8,
    FROZEN,
    GPT_OSS,
    INT4,
    LLAMA,
    MODELOPT,
    MXFP4,
    QWEN_MOE,
    SIZES,
    STATIC_FP8,
    compressed,
    frozen_line,
    modelopt,
    plain_and_quantized,
    read_files,
    read_tensors,
    recorded,
)
from processes import ROOT
from shardinit._command import main
from shardinit.torch._checkpoint import _values
from torch_oracle import same_bits

pytestmark = pytest.mark.filterwarnings("ignore::shardinit.QuantizationWarning")


def least_power_of_two(largest, limit):
    return next(2.0**e for e in range(-126, 128) if largest <= limit * 2.0**e) if largest else 1.0


@pytest.mark.parametrize("case", FROZEN)
def test_the_quantized_bits_are_frozen_whatever_the_pieces(case, monkeypatch):
    lines = (ROOT / "tests/golden_quantized.txt").read_text().splitlines()
    assert frozen_line(case) in lines
    monkeypatch.setattr(_values, "PIECE_BYTES", 3000)
    monkeypatch.setattr(_values, "_MOST_KEPT_BYTES", 9000)
    assert frozen_line(case) in lines


@pytest.mark.parametrize("case", ["fp8/float32", "fp8/ue8m0", "fp8/partial"])
def test_fp8_follows_its_definition(case, tmp_path):
    def edit(model):
        model.model.layers[0].mlp.up_proj.weight.data[:40].zero_()
        model.model.layers[0].mlp.up_proj.weight.data[80:].mul_(1e-36)

    options = FROZEN[case]["quantization_config"]
    (rows, columns), name = options["weight_block_size"], "model.layers.0.mlp.up_proj.weight"
    plain, quantized = plain_and_quantized(FROZEN[case], tmp_path, edit)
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
    plain, quantized = plain_and_quantized(FROZEN["mxfp4"], tmp_path, edit)
    blocks = plain[name].double().numpy().transpose(0, 2, 1).reshape(3, 64, 3, 32)
    scales = np.vectorize(least_power_of_two)(np.abs(blocks).max(-1), 6)
    assert np.array_equal(quantized[f"{name}_scales"], np.log2(scales) + 127)
    codes = (blocks / scales[..., None]).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert np.array_equal(quantized[f"{name}_blocks"], codes[..., ::2] | codes[..., 1::2] << 4)


def rounded_up(needed, dtype):
    """The least normal value of a dtype of one or two bytes that is not below each of these."""
    codes = np.arange(2 ** (8 * np.dtype(dtype).itemsize - 1), dtype=f"u{np.dtype(dtype).itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(np.float32)
    values = values[np.isfinite(values) & (values >= float(ml_dtypes.finfo(dtype).tiny))]
    return values[np.searchsorted(values, needed)]


def nibbles(packed):
    pairs = packed.view(torch.uint8).numpy()
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)


def described(tensors, layer):
    """The dtype and shape of each of a layer's tensors."""
    return {
        name.removeprefix(f"{layer}."): (str(tensor.dtype)[6:], *tensor.shape)
        for name, tensor in tensors.items()
        if name.startswith(f"{layer}.")
    }


ATTENTION = "model.layers.0.self_attn"
E4M3 = ("float8_e4m3fn", 32, 64)
NVFP4 = {"weight": ("uint8", 32, 32), "weight_scale": ("float8_e4m3fn", 32, 4)}
NVFP4 |= {"weight_scale_2": ("float32",)}
INT4_CODES = {"weight_packed": ("int32", 32, 8), "weight_shape": ("int64", 2)}
LAYOUTS = {
    "fp8/static": {
        "weight": E4M3,
        "weight_scale_inv": ("float32",),
        "activation_scale": ("float32",),
    },
    "fp8/fp4": {"weight": E4M3, "scale": ("float8_e8m0fnu", 2, 2)},
    "compressed/tensor": {
        "weight": E4M3,
        "weight_scale": ("bfloat16", 1),
        "input_scale": ("bfloat16", 1),
    },
    "compressed/channel": {"weight": E4M3, "weight_scale": ("bfloat16", 32, 1)},
    "compressed/block": {"weight": E4M3, "weight_scale": ("bfloat16", 2, 2)},
    "compressed/nvfp4": {
        "weight_packed": NVFP4["weight"],
        "weight_scale": NVFP4["weight_scale"],
        "weight_global_scale": ("float32", 1),
        "input_global_scale": ("float32", 1),
    },
    "compressed/int4": INT4_CODES | {"weight_scale": ("bfloat16", 32, 2)},
    "compressed/int4/channel": INT4_CODES | {"weight_scale": ("bfloat16", 32, 1)},
    "modelopt/tensor": {"weight": E4M3}
    | dict.fromkeys(("weight_scale", "input_scale", "k_scale"), ("float32",)),
    "modelopt/channel": {"weight": E4M3, "weight_scale": ("float32", 32)},
    "modelopt/nvfp4": NVFP4 | {"input_scale": ("float32",)},
    "modelopt/nvfp4/weights": NVFP4,
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_layer_has_the_tensors_of_its_makers_layout(case, tmp_path):
    st.save_checkpoint(recorded(FROZEN[case]), 1, tmp_path)
    tensors = read_tensors(tmp_path)
    assert described(tensors, f"{ATTENTION}.k_proj") == LAYOUTS[case]
    assert described(tensors, "lm_head") == {"weight": ("bfloat16", 64, 64)}
    assert (f"{ATTENTION}.v_scale" in tensors) == (case == "compressed/tensor")


@pytest.mark.parametrize("maker", ["compressed", "modelopt"])
@pytest.mark.parametrize(("block", "axis"), [("tensor", None), ("channel", 1)])
def test_fp8_of_a_tensor_or_a_channel_follows_its_definition(maker, block, axis, tmp_path):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    plain, quantized = plain_and_quantized(FROZEN[f"{maker}/{block}"], tmp_path)
    weight = plain[name].float().numpy()
    scales = np.abs(weight).max(axis, keepdims=True) / np.float32(448)
    scales = rounded_up(scales, ml_dtypes.bfloat16) if maker == "compressed" else scales
    assert np.array_equal(quantized[f"{name}_scale"].float().reshape(-1, 1), scales)
    wanted = (weight / scales).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    assert np.array_equal(quantized[name].view(torch.uint8), wanted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_int4_follows_its_definition(dtype, tmp_path):
    name = f"{ATTENTION}.k_proj.weight"
    plain, quantized = plain_and_quantized(FROZEN["compressed/int4"] | {"dtype": dtype}, tmp_path)
    groups = plain[name].float().numpy().reshape(32, 2, 32)
    scales = rounded_up(np.abs(groups).max(2) / np.float32(7), np.dtype(dtype))
    assert np.array_equal(quantized[f"{name}_scale"].float(), scales)
    wanted = np.rint(groups / scales[..., None]).reshape(32, 64) + 8
    assert np.array_equal(nibbles(quantized[f"{name}_packed"]), wanted)
    assert quantized[f"{name}_shape"].tolist() == [32, 64]


def test_nvfp4_follows_its_definition_with_one_scale_for_layers_that_engines_fuse(tmp_path):
    def edit(model):
        model.model.layers[0].self_attn.v_proj.weight.data.mul_(20)

    plain, quantized = plain_and_quantized(FROZEN["modelopt/nvfp4"], tmp_path / "modelopt", edit)
    _, other = plain_and_quantized(FROZEN["compressed/nvfp4"], tmp_path / "compressed", edit)
    whole = least_power_of_two(float(plain[f"{ATTENTION}.v_proj.weight"].abs().max()), 6 * 448)
    for name in (f"{ATTENTION}.{part}_proj.weight" for part in "qkv"):
        assert quantized[f"{name}_scale_2"] == whole == 1 / other[f"{name}_global_scale"]
        groups = plain[name].float().numpy().reshape(-1, 4, 16)
        scales = rounded_up(np.abs(groups).max(2) / np.float32(6 * whole), ml_dtypes.float8_e4m3fn)
        assert np.array_equal(quantized[f"{name}_scale"].float(), scales)
        wanted = (groups / (scales * whole)[..., None]).astype(ml_dtypes.float4_e2m1fn)
        assert np.array_equal(nibbles(quantized[name]), wanted.view(np.uint8).reshape(-1, 64))
        assert torch.equal(other[f"{name}_packed"], quantized[name])


def test_four_bit_experts_beside_fp8_are_mxfp4(tmp_path):
    layer = "model.layers.0.mlp.experts.1.gate_proj"
    plain, quantized = plain_and_quantized(FROZEN["fp8/fp4"], tmp_path)
    layout = {"weight": ("int8", 32, 32), "scale": ("float8_e8m0fnu", 32, 2)}
    assert described(quantized, layer) == layout
    groups = plain[f"{layer}.weight"].double().numpy().reshape(32, 2, 32)
    scales = np.vectorize(least_power_of_two)(np.abs(groups).max(2), 6)
    assert np.array_equal(quantized[f"{layer}.scale"].float(), scales)
    wanted = (groups / scales[..., None]).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert np.array_equal(nibbles(quantized[f"{layer}.weight"]), wanted.reshape(32, 64))


@pytest.mark.parametrize("case", ["fp8/float32", "modelopt/tensor", "modelopt/nvfp4"])
def test_a_weight_that_is_not_finite_leaves_no_checkpoint(case, tmp_path):
    model = recorded(FROZEN[case])
    model.model.layers[0].self_attn.v_proj.weight.data[3].log_()
    with pytest.raises(ValueError, match=r"v_proj.weight' has NaN"):
        st.save_checkpoint(model, 1, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def load(folder, quantization=None):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model.state_dict()


@pytest.mark.parametrize("case", ["fp8", "fp8/ue8m0", "fp8/static"])
def test_transformers_dequantizes_fp8_to_within_half_a_step(case, tmp_path):
    plain_and_quantized(FROZEN[case], tmp_path)
    loaded = load(tmp_path / "quantized", transformers.FineGrainedFP8Config(dequantize=True))
    for name, wanted in load(tmp_path / "plain").items():
        if "_proj" not in name:
            assert same_bits(loaded[name], wanted), name
            continue
        # A step is at most an eighth of a normal value, and 2^-9 of the scale below those.
        steps = (wanted.abs() / 8).clamp(min=wanted.abs().max() / 224 * 2**-9)
        assert 0 < ((loaded[name] - wanted).abs() / steps).max() <= 0.5, name


def test_transformers_dequantizes_mxfp4_to_within_half_a_step(tmp_path):
    _, stored = plain_and_quantized(FROZEN["mxfp4"], tmp_path)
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
    plain, quantized = plain_and_quantized(fields | {"quantization_config": options}, tmp_path)
    changed = {n for n in plain if n not in quantized or not same_bits(plain[n], quantized[n])}
    assert changed and all(name.startswith("model.layers.0.") for name in changed)
    assert "quantization_config" not in config_in(tmp_path / "plain")


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


ROUTERS = ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
OUTPUTS = ["model.layers.0.self_attn.o_proj", "model.layers.1.self_attn.o_proj"]
SHARED_GATES = [f"model.layers.{number}.mlp.shared_expert_gate" for number in (0, 1)]
QWEN_SHARED = QWEN_MOE | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 32}
DYNAMIC_INPUTS = {"weights": FLOAT8, "input_activations": FLOAT8 | {"dynamic": True}}
FP8_LIST = "modules_to_not_convert"


@pytest.mark.parametrize(
    ("fields", "options", "field", "added"),
    [
        (LLAMA, FP8, FP8_LIST, []),
        (LLAMA, FP8 | {FP8_LIST: ["o_proj"]}, FP8_LIST, [*OUTPUTS, "lm_head"]),
        (
            LLAMA | {"tie_word_embeddings": True},
            FP8 | {"ignored_layers": []},
            "ignored_layers",
            ["lm_head"],
        ),
        (QWEN_SHARED, FP8, FP8_LIST, [*ROUTERS, *SHARED_GATES, "lm_head"]),
        (
            QWEN_MOE,
            FP8 | {FP8_LIST: [*ROUTERS, "lm_head", r".*\.1\.mlp"]},
            FP8_LIST,
            ["model.layers.1.mlp.experts"],
        ),
        (
            QWEN_MOE,
            COMPRESSED["int4"] | {"ignore": ["re:.*o_proj"]},
            "ignore",
            [*ROUTERS, "lm_head"],
        ),
        (QWEN_MOE, modelopt("NVFP4", ignore=["*.gate", "o_proj"]), "ignore", [*OUTPUTS, "lm_head"]),
        (GPT_OSS, MXFP4, FP8_LIST, []),
    ],
)
def test_the_config_names_each_plain_layer_as_engines_read_it(
    fields, options, field, added, tmp_path
):
    st.save_checkpoint(recorded(fields | {"quantization_config": options}), 1, tmp_path)
    written, listed = config_in(tmp_path)["quantization_config"], options.get(field, [])
    assert written | {field: listed} == options | {field: listed}
    assert sorted(written.get(field, [])) == sorted([*listed, *added])
    tensors = read_tensors(tmp_path)
    assert not any("scale" in part for layer in added for part in described(tensors, layer))


def test_sparing_part_of_what_engines_fuse_gives_a_warning(tmp_path):
    model = recorded(LLAMA | {"quantization_config": FP8 | {FP8_LIST: ["k_proj"]}})
    with pytest.warns(si.QuantizationWarning, match="q_proj' and '.*k_proj' differently"):
        st.save_checkpoint(model, 1, tmp_path)


def test_groups_of_compressed_tensors_may_have_different_formats(tmp_path):
    groups = {
        "rest": {"targets": ["Linear"], "weights": FLOAT8, "format": "float-quantized"},
        "mlp": {"targets": ["re:.*mlp"], "weights": INT4, "format": "pack-quantized"},
    }
    options = compressed("mixed-precision", None) | {"config_groups": groups}
    st.save_checkpoint(recorded(LLAMA | {"quantization_config": options}), 1, tmp_path)
    tensors = read_tensors(tmp_path)
    assert tensors[f"{ATTENTION}.q_proj.weight"].dtype == torch.float8_e4m3fn
    assert tensors["model.layers.0.mlp.up_proj.weight_packed"].dtype == torch.int32


def write(folder, fields, beside, *flags):
    """Runs the command on a config and the files beside it, and gives its status."""
    for name, content in {"config.json": fields, **beside}.items():
        (folder / name).write_text(json.dumps(content))
    return main(["write", str(folder), str(folder / "out"), *flags])


def modelopts_file(**options):
    options = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"], **options}
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": options}}


def test_modelopts_file_alone_quantizes_and_is_written(tmp_path, capsys):
    assert write(tmp_path, QWEN_MOE, modelopts_file()) == 0
    assert "Changed in hf_quant_config.json" in capsys.readouterr().out
    assert (
        described(read_tensors(tmp_path / "out"), f"{ATTENTION}.k_proj")
        == LAYOUTS["modelopt/nvfp4"]
    )
    required = {"group_size": 16, "kv_cache_quant_algo": None}  # by vLLM
    ((name, wanted),) = modelopts_file(exclude_modules=["lm_head", *ROUTERS], **required).items()
    assert config_in(tmp_path / "out", name) == wanted
    assert "quantization_config" not in config_in(tmp_path / "out")


def test_modelopts_file_is_made_from_the_config(tmp_path):
    st.save_checkpoint(recorded(LLAMA | {"quantization_config": MODELOPT["tensor"]}), 1, tmp_path)
    ((name, wanted),) = modelopts_file(quant_algo="FP8", kv_cache_quant_algo="FP8").items()
    assert config_in(tmp_path, name) == wanted


@pytest.mark.parametrize(
    ("fields", "beside", "words"),
    [
        ({}, modelopts_file(quant_algo="W4A16_AWQ"), "quant_algo='W4A16_AWQ'"),
        ({}, modelopts_file(kv_cache_quant_algo="NVFP4"), "kv_cache_quant_algo='NVFP4'"),
        ({"quantization_config": modelopt("FP8")}, modelopts_file(), "differ in quant_algo"),
        ({"quantization_config": FP8}, modelopts_file(), "'fp8', and hf_quant_config.json"),
        ({}, {"quantize_config.json": {"bits": 3}}, "quantize_config.json declares"),
        ({}, {"quant_config.json": {"w_bit": 4}}, "quant_config.json declares"),
        ({"compression_config": COMPRESSED["int4"]}, {}, "compression_config declares"),
        ({"quantization": {"bits": 4, "group_size": 64}}, {}, "quantization declares"),
    ],
)
def test_a_quantization_is_never_lost_wherever_it_is_declared(
    fields, beside, words, tmp_path, capsys
):
    assert write(tmp_path, LLAMA | fields, beside) == 1
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert write(tmp_path, LLAMA | fields, beside, "--no-quantization") == 0
    assert not fields.keys() & config_in(tmp_path / "out").keys()
    assert not any((tmp_path / "out" / name).exists() for name in beside)


@pytest.mark.parametrize(
    ("fields", "options", "words"),
    [
        (LLAMA, {"quant_method": "awq", "bits": 4}, "quant_method is 'awq'"),
        (LLAMA, FP8 | {"activation_scheme": "static"}, "activation_scheme='static'"),
        (LLAMA, {"quant_method": "fp8"}, "needs a weight_block_size"),
        (LLAMA, FP8 | {"weight_block_size": [0, 8]}, "weight_block_size must be"),
        (LLAMA, STATIC_FP8 | {"scale_fmt": "ue8m0"}, "needs a weight_block_size"),
        (LLAMA | {"expert_dtype": "fp8"}, FP4_EXPERTS, "give both the same"),
        (LLAMA, FP8 | {FP8_LIST: [], "ignored_layers": ["o_proj"]}, "give only one list"),
        (LLAMA, compressed("int-quantized", {"num_bits": 8}), "int8 weights by tensor"),
        (LLAMA, compressed("pack-quantized", INT4 | {"symmetric": False}), "symmetric=False"),
        (LLAMA, compressed("pack-quantized", INT4 | {"actorder": "group"}), "actorder='group'"),
        (LLAMA, compressed("pack-quantized", INT4 | {"group_size": 128}), "multiple of 128"),
        (LLAMA, compressed("pack-quantized", INT4, FLOAT8), "float8 input_activations"),
        (LLAMA, compressed("dense", FLOAT8), "format must be 'float-quantized'"),
        (LLAMA, compressed("nvfp4-pack-quantized", FLOAT4 | {"group_size": 32}), "NVFP4's is 16"),
        (LLAMA, COMPRESSED["int4"] | {"sparsity_config": {"format": "x"}}, "sparsity_config"),
        (QWEN_MOE, COMPRESSED["int4"] | {"ignore": ["re:.*experts.1"]}, "all of them alike"),
        (LLAMA, modelopt("MIXED_PRECISION"), "quant_algo='MIXED_PRECISION'"),
        (GPT_OSS, modelopt("NVFP4"), "only for matrices"),
        (LLAMA, FP8 | {"store_dtype": "mxfp4"}, "store_dtype='mxfp4'"),
        (LLAMA, FP8 | {"modules_to_not_convert": ["*.gate"]}, "must list patterns"),
        (LLAMA | {"expert_dtype": "fp4"}, FP8, "expert_dtype='fp4'"),
        (LLAMA | {"model_type": "gpt2"}, FP8, "would change no layer"),
        (LLAMA, modelopt("FP8", config_groups={"all": DYNAMIC_INPUTS}), "dynamic=True"),
        (GPT_OSS, MXFP4 | {FP8_LIST: ["experts.down_proj"]}, "spare only whole modules"),
        (QWEN_MOE, FP8 | {FP8_LIST: ["model.layers.0.mlp.experts.1.up_proj"]}, "all of them alike"),
        (LLAMA, MXFP4, "LlamaForCausalLM has none"),
        (GPT_OSS | {"intermediate_size": 48}, MXFP4, "down_proj' has 48 inputs"),
    ],
)
def test_any_other_quantization_is_refused_by_name(fields, options, words, tmp_path):
    model = recorded(fields | {"quantization_config": options})
    with pytest.raises(ValueError, match=f"{words}.*--no-quantization"):
        st.save_checkpoint(model, 1, tmp_path)
    assert not read_files(tmp_path)


def test_fp8_without_a_list_spares_a_classifiers_head(tmp_path):
    config = transformers.LlamaConfig(**SIZES, quantization_config=FP8)
    model = st.deferred(transformers.LlamaForSequenceClassification, config)
    assert described(read_tensors(st.save_checkpoint(model, 1, tmp_path)), "score").keys() == {
        "weight"
    }


def test_fused_attention_has_the_scales_of_its_cache(tmp_path):
    fields = LLAMA | {"model_type": "phi3", "pad_token_id": 0}
    st.save_checkpoint(recorded(fields | {"quantization_config": MODELOPT["tensor"]}), 1, tmp_path)
    assert described(read_tensors(tmp_path), f"{ATTENTION}.qkv_proj").keys() > {
        "k_scale",
        "v_scale",
    }


def test_a_weight_that_is_saved_fused_is_refused(tmp_path):
    config = transformers.NomicBertConfig(**SIZES, quantization_config=FP8)
    with pytest.raises(ValueError, match=r"Wqkv\.weight' is saved fused or rearranged"):
        st.save_checkpoint(st.deferred(transformers.NomicBertModel, config), 1, tmp_path)


def test_a_partial_block_warns(tmp_path):
    with pytest.warns(si.QuantizationWarning, match=r"q_proj.weight'.* part of a 40 x 128 block"):
        st.save_checkpoint(recorded(FROZEN["fp8/partial"]), 1, tmp_path)
