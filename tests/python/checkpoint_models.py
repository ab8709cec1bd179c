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

FROZEN = {
    "fp8": QWEN_MOE | {"quantization_config": FP8},
    "fp8/float32": LLAMA | {"quantization_config": FP8, "dtype": "float32"},
    "fp8/ue8m0": LLAMA | {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}},
    "fp8/partial": LLAMA | {"quantization_config": FP8 | {"weight_block_size": [40, 128]}},
    "mxfp4": GPT_OSS | {"quantization_config": MXFP4},
    "mxfp4/float32": GPT_OSS | {"quantization_config": MXFP4, "dtype": "float32"},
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


def frozen_line(case):
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        st.save_checkpoint(recorded(FROZEN[case]), KEY, folder)
        for name, tensor in sorted(read_tensors(folder).items()):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.view(torch.uint8).numpy())
    return f"{case} {digest.hexdigest()[:32]}"


if __name__ == "__main__":
    print(*map(frozen_line, FROZEN), sep="\n")
