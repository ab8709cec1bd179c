"""Small configs for the tests of checkpoints, and those whose quantized bits are frozen.

`python tests/python/checkpoint_models.py` prints the lines of tests/golden_quantized.txt.
"""

import hashlib
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import shardinit.torch as st

KEY = 2026
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "dtype": "bfloat16",
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8 |= {"weight_block_size": [16, 32]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

LLAMA = SIZES | {"model_type": "llama"}
QWEN_MOE = SIZES | {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2}
QWEN_MOE |= {"moe_intermediate_size": 32}
GPT_OSS = SIZES | {"model_type": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 2}
GPT_OSS |= {"head_dim": 16}


def compressed(format, weights, inputs=None, **options):
    """A quantization_config of compressed-tensors."""
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    options = {"ignore": ["lm_head"], "quantization_status": "compressed", **options}
    options |= {"format": format, "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", **options}


def modelopt(algorithm, **options):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **options}


FLOAT8 = {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
BY_TOKEN = FLOAT8 | {"strategy": "token", "dynamic": True}
IN_BLOCKS = FLOAT8 | {"strategy": "block", "block_structure": [16, 32]}
COMPRESSED = {
    "tensor": compressed("float-quantized", FLOAT8, FLOAT8, kv_cache_scheme=FLOAT8),
    "channel": compressed("float-quantized", FLOAT8 | {"strategy": "channel"}, BY_TOKEN),
    "block": compressed("float-quantized", IN_BLOCKS),
    "nvfp4": compressed("nvfp4-pack-quantized", FLOAT4, FLOAT4 | {"dynamic": "local"}),
    "int4": compressed("pack-quantized", INT4),
    "int4/channel": compressed("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
}
MODELOPT = {
    "tensor": modelopt("FP8", kv_cache_scheme="FP8"),
    "channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "nvfp4": modelopt("NVFP4"),
    "nvfp4/weights": modelopt("W4A16_NVFP4"),
}
STATIC_FP8 = FP8 | {"activation_scheme": "static", "weight_block_size": None}
FP4_EXPERTS = FP8 | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}

FROZEN = {
    "fp8": QWEN_MOE | {"quantization_config": FP8},
    "fp8/float32": LLAMA | {"quantization_config": FP8, "dtype": "float32"},
    "fp8/ue8m0": LLAMA | {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}},
    "fp8/partial": LLAMA | {"quantization_config": FP8 | {"weight_block_size": [40, 128]}},
    "mxfp4": GPT_OSS | {"quantization_config": MXFP4},
    "mxfp4/float32": GPT_OSS | {"quantization_config": MXFP4, "dtype": "float32"},
    "fp8/static": LLAMA | {"quantization_config": STATIC_FP8},
    "fp8/fp4": QWEN_MOE | {"quantization_config": FP4_EXPERTS},
    **{f"compressed/{k}": QWEN_MOE | {"quantization_config": q} for k, q in COMPRESSED.items()},
    **{f"modelopt/{k}": QWEN_MOE | {"quantization_config": q} for k, q in MODELOPT.items()},
}
FROZEN |= {
    f"compressed/int4/{dtype}": LLAMA | {"quantization_config": COMPRESSED["int4"], "dtype": dtype}
    for dtype in ("float16", "float32")
}


def recorded(fields):
    config = transformers.AutoConfig.for_model(**fields)
    return st.deferred(transformers.AutoModelForCausalLM.from_config, config)


def read_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read_files(folder):
    """Hidden ones too."""
    paths = [each for each in Path(folder).rglob("*") if each.is_file()]
    return {str(each.relative_to(folder)): each.read_bytes() for each in paths}


def plain_and_quantized(fields, folder, edit=lambda model: None):
    """The tensors of both checkpoints, which are in the subfolders of those names."""
    model = recorded(fields)
    edit(model)
    st.save_checkpoint(model, 1, folder / "plain", quantization=False)
    st.save_checkpoint(model, 1, folder / "quantized")
    return read_tensors(folder / "plain"), read_tensors(folder / "quantized")


def frozen_line(case):
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        st.save_checkpoint(recorded(FROZEN[case]), KEY, folder)
        for name, tensor in sorted(read_tensors(folder).items()):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
    return f"{case} {digest.hexdigest()[:32]}"


if __name__ == "__main__":
    print(*map(frozen_line, FROZEN), sep="\n")
