"""The libraries of each format's makers read our checkpoints back, to within half a step."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

from checkpoint_models import COMPRESSED, LLAMA, MODELOPT, QWEN_MOE, plain_and_quantized


def assert_within_half_a_step(found, wanted, case):
    """By the widest step that the format's definition allows in each block."""
    sizes = wanted.float().abs()
    if "int4" in case or "nvfp4" in case:
        width = 16 if "nvfp4" in case else sizes.shape[-1] if "channel" in case else 32
        greatest = sizes.unflatten(-1, (-1, width)).amax(-1).repeat_interleave(width, -1)
        # A scale is rounded up, by at most an eighth in e4m3 and 2^-7 in bfloat16.
        scales = greatest / 6 * (1 + 2**-3) if "nvfp4" in case else greatest / 7 * (1 + 2**-7)
        steps = torch.maximum(sizes, scales) / 2 if "nvfp4" in case else scales
    else:
        steps = (sizes / 8).clamp(min=sizes.max() / 224 * 2**-9)
    rounding = found.float().abs() * torch.finfo(found.dtype).eps / 2  # of the reader's product
    errors = (found.float() - wanted.float()).abs()
    assert errors.any() and (errors <= steps / 2 + rounding).all()


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors_builds_the_layers_that_the_files_fill_and_runs_them(case, tmp_path):
    plain, _ = plain_and_quantized(LLAMA | {"quantization_config": COMPRESSED[case]}, tmp_path)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "quantized", output_loading_info=True
    )
    assert not any(report.values())
    assert model(torch.arange(8)[None]).logits.isfinite().all()  # which decompresses the weights
    for name in filter(lambda name: "_proj" in name, plain):
        assert_within_half_a_step(model.get_parameter(name), plain[name], case)


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors_dequantizes_experts(case, tmp_path):
    """transformers has its own code for experts, which knows neither blocks nor NVFP4."""
    fields = QWEN_MOE | {"quantization_config": COMPRESSED[case]}
    plain, stored = plain_and_quantized(fields, tmp_path)
    config = json.loads((tmp_path / "quantized/config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    for name in filter(lambda name: "_proj" in name, plain):
        layer = name.removesuffix("weight")
        parts = {key.removeprefix(layer): stored[key] for key in stored if key.startswith(layer)}
        assert_within_half_a_step(compressor.decompress(parts, scheme)["weight"], plain[name], case)


@pytest.mark.parametrize("case", MODELOPT)
def test_modelopt_dequantizes_each_layer(case, tmp_path):
    plain, stored = plain_and_quantized(
        QWEN_MOE | {"quantization_config": MODELOPT[case]}, tmp_path
    )
    for name in filter(lambda name: "_proj" in name, plain):
        layout, scale = (plain[name].shape, torch.float32, stored[name]), stored[f"{name}_scale"]
        if "nvfp4" in case:
            whole = stored[f"{name}_scale_2"]
            found = NVFP4QTensor(*layout).dequantize(
                scale=scale, double_scale=whole, block_sizes={-1: 16}
            )
        else:
            found = FP8QTensor(*layout).dequantize(scale=scale.reshape(-1, 1))
        assert_within_half_a_step(found, plain[name], case)

    file = json.loads((tmp_path / "quantized/hf_quant_config.json").read_text())
    ours = json.loads((tmp_path / "quantized/config.json").read_text())["quantization_config"]
    theirs = convert_hf_quant_config_format(file)
    assert (theirs["quant_algo"], theirs["ignore"]) == (ours["quant_algo"], ours["ignore"])
    assert ("kv_cache_scheme" in theirs) == ("kv_cache_scheme" in ours)
