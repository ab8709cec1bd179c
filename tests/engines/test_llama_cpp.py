"""llama.cpp converts, loads and runs our checkpoints, and computes what transformers does.

`./dev engines` puts its programs on the path, and names its converter in LLAMA_CPP_CONVERTER.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from shardinit._command import main

CONVERTER = Path(os.environ["LLAMA_CPP_CONVERTER"])
# The converter takes only the tokenizers that it knows.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs into the woods"

SIZES = {
    "dtype": "bfloat16",
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "initializer_range": 0.05,  # With this, the layers and not the embedding decide the logits.
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "dense": SIZES | {"model_type": "llama"},
    "experts": SIZES | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "mxfp4": SIZES
    | {
        "model_type": "gpt_oss",
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "rope_scaling": YARN,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]


def write(fields, folder, seed):
    config = folder.with_suffix(".json")
    config.write_text(json.dumps(fields))
    options = ["--seed", str(seed), "--tokenizer", TOKENIZER, "--max-shard-size", "10MB"]
    assert main(["write", str(config), str(folder), *options]) == 0
    return folder


def logits_of_llama_cpp(folder):
    """The prompt's tokens, and the logits after the last."""
    gguf, results = folder.with_suffix(".gguf"), folder.with_suffix(".results")
    run(sys.executable, CONVERTER, folder, "--outfile", gguf, "--outtype", "f32")
    options = ["--save-logits", "--logits-output-dir", results, "--threads", "1"]
    run("llama-debug", "--model", gguf, "--prompt", PROMPT, *options)
    tokens = np.fromfile(results / f"llamacpp-{folder.name}-tokens.bin", np.int32)
    return tokens, np.fromfile(results / f"llamacpp-{folder.name}.bin", np.float32)


@torch.no_grad()
def logits_of_transformers(model, tokens):
    return model(torch.tensor(tokens)[None].long()).logits[0, -1].numpy()


def distance(logits, reference):
    return np.linalg.norm(logits - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_logits_of_transformers(name, tmp_path):
    folder = write(MODELS[name], tmp_path / name, seed=1)
    tokens, logits = logits_of_llama_cpp(folder)
    assert len(tokens) > 8

    options = {"dtype": torch.bfloat16}
    if name == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()
    error = distance(logits, logits_of_transformers(model, tokens))
    print(f"{name}: the logits differ by {error:.2%} of their norm")
    assert error < 0.02

    # The comparison would notice a fault in one matrix.
    for path, weight in model.model.layers[0].mlp.named_parameters():
        if "down_proj" in path:
            weight.data.neg_()
    assert distance(logits, logits_of_transformers(model, tokens)) > 0.2
