"""Every buffer of examples/llama_rank.cc is its slice of the Llama that transformers builds."""

import functools
import itertools
import math
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import shardinit.torch as st
from processes import BUILD

LAYERS, WIDTH, KV_HEADS, VOCABULARY = 4, 64, 4, 301


@functools.cache
def whole_model(dtype):
    config = LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=96,
        num_attention_heads=8,
        num_key_value_heads=KV_HEADS,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
    )
    model = st.deferred(AutoModelForCausalLM.from_config, config, dtype=dtype)
    return st.materialize(model, key=42).state_dict()


def buffers_of(weights, stage, stages, column, columns):
    """In the example's order. Another stage's are empty."""

    def own(tensor, dim=0):
        return tensor.chunk(columns, dim)[column]

    def padded(name):
        rows = -VOCABULARY % (128 * columns)
        return own(torch.cat([weights[name], weights[name].new_zeros(rows, WIDTH)]))

    staged = [(0, padded("model.embed_tokens.weight"))]
    for number in range(LAYERS):

        def part(name, number=number):
            return weights[f"model.layers.{number}.{name}.weight"]

        by_head = [part(f"self_attn.{kind}_proj").view(KV_HEADS, -1, WIDTH) for kind in "qkv"]
        layer = [
            part("input_layernorm"),
            own(torch.cat(by_head, 1)),
            own(part("self_attn.o_proj"), 1),
            part("post_attention_layernorm"),
            torch.cat([own(part("mlp.gate_proj")), own(part("mlp.up_proj"))]),
            own(part("mlp.down_proj"), 1),
        ]
        staged += [(number * stages // LAYERS, tensor) for tensor in layer]
    staged.append((stages - 1, weights["model.norm.weight"]))
    if stages > 1:
        staged.append((stages - 1, padded("lm_head.weight")))
    return [tensor.flatten()[: None if holder == stage else 0] for holder, tensor in staged]


def zero_partition(buffers, replica, replicas):
    flat = torch.empty(0)
    for tensor in filter(torch.numel, buffers):
        flat = torch.cat([flat, torch.zeros(-len(flat) % 64), tensor])
    padding = -len(flat) % math.lcm(128, replicas)
    return torch.cat([flat, torch.zeros(padding)]).chunk(replicas)[replica]


def bytes_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


@pytest.mark.parametrize("mesh", [(1, 1, 1), (3, 2, 2), (2, 3, 4)], ids=str)
def test_every_rank_holds_its_slices(mesh, tmp_path):
    replicas, stages, columns = mesh
    for rank, (replica, stage, column) in enumerate(itertools.product(*map(range, mesh))):
        command = [BUILD / "examples/llama_rank", *map(str, (*mesh, rank)), tmp_path]
        subprocess.run(command, check=True)
        halves, singles = (
            buffers_of(whole_model(dtype), stage, stages, column, columns)
            for dtype in (torch.bfloat16, torch.float32)
        )
        expected = {str(number): tensor for number, tensor in enumerate(halves)}
        expected["master"] = zero_partition(singles, replica, replicas)
        assert {file.name for file in tmp_path.iterdir()} == set(expected)
        for name, tensor in expected.items():
            assert (tmp_path / name).read_bytes() == bytes_of(tensor), (rank, name)
