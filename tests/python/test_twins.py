"""With `aliases=`, a JAX model gets the weights of its PyTorch twin."""

import re
import runpy

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch.distributed.fsdp import fully_shard

import shardinit as si
import shardinit.jax as sj
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from meshes import mesh_of
from processes import ROOT


def hugging_face_name(name):
    """For the model of examples/llama_nnx.py."""
    module, _, kind = name.rpartition(".")
    for ours, theirs in [
        (r"^blocks", "model.layers"),
        (r"^embed", "model.embed_tokens"),
        (r"^norm", "model.norm"),
        (r"^head", "lm_head"),
        (r"\.w([qkvo])$", r".self_attn.\1_proj"),
        (r"\.(gate|up|down)$", r".mlp.\1_proj"),
        (r"attention_norm", "input_layernorm"),
        (r"mlp_norm", "post_attention_layernorm"),
    ]:
        module = re.sub(ours, theirs, module)
    return (f"{module}.weight", (1, 0)) if kind == "kernel" else f"{module}.weight"


def test_a_flax_llama_equals_the_hugging_face_one_on_another_mesh():
    """The PyTorch model has no rules: it is initialized by its own code."""
    example = runpy.run_path(str(ROOT / "examples/llama_nnx.py"))
    config, tokens = example["Config"](), np.arange(16).reshape(2, 8)
    twin_config = transformers.LlamaConfig(
        vocab_size=config.vocabulary,
        hidden_size=config.width,
        intermediate_size=config.hidden,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
    )
    rules = {"*norm.weight": si.Constant(1), "*": si.Normal(std=twin_config.initializer_range)}
    with jax.set_mesh(example["eight_devices"]()):
        abstract = nnx.eval_shape(lambda: example["Llama"](config, nnx.Rngs(0)))
        model = sj.materialize(abstract, 42, rules, aliases=hugging_face_name)
        logits = nnx.jit(type(model).__call__)(model, tokens)
    assert model.blocks[0].wq.kernel[...].addressable_shards[0].data.shape == (64, 32)

    shards = []
    for rank in range(3):
        with fake_mesh(rank, 3) as mesh:
            twin = fully_shard(st.deferred(transformers.LlamaForCausalLM, twin_config), mesh=mesh)
            weights = st.materialize(twin, 42).named_parameters()
            shards.append({name: weight.to_local() for name, weight in weights})
    expected = {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        alias = hugging_face_name(".".join(map(str, path)))
        weight = expected.pop(alias) if isinstance(alias, str) else expected.pop(alias[0]).T
        assert_same_bits(variable[...], weight)
    assert not expected

    twin = st.materialize(st.deferred(transformers.LlamaForCausalLM, twin_config), 42)
    np.testing.assert_allclose(logits, twin(torch.tensor(tokens)).logits.detach(), atol=1e-5)


def test_the_manuals_aliases_give_each_weight_of_the_hugging_face_llama():
    source = re.search(r"def hugging_face_name.*?\n\n", (ROOT / "docs/jax.md").read_text(), re.S)
    exec(source[0], manual := {})
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    twin = st.materialize(st.deferred(transformers.LlamaForCausalLM, config), 42)
    expected = {}
    for name, module in twin.named_modules():
        own = name.removeprefix("model.")
        if isinstance(module, torch.nn.Linear):
            expected[f"{own}.kernel"] = module.weight.T
        elif hasattr(module, "weight"):
            expected[f"{own}.{'scale' if 'norm' in own else 'embedding'}"] = module.weight
    tree = {
        name: jax.ShapeDtypeStruct(weight.shape, "float32") for name, weight in expected.items()
    }
    rules = {"*norm.weight": si.Constant(1), "*": si.Normal(std=0.02)}
    made = sj.materialize(tree, 42, rules, aliases=manual["hugging_face_name"])
    assert "lm_head.kernel" in made
    for name, weight in expected.items():
        assert_same_bits(made[name], weight)


@pytest.mark.parametrize("algorithm", ["philox", "threefry"])
def test_a_convolution_has_its_twins_rule_fans_and_values(algorithm):
    rules = {"weight": si.VarianceScaling(2, "fan_out", "normal", in_axis=1, out_axis=0)}
    twin = st.deferred(torch.nn.Conv2d, 4, 6, (3, 5), bias=False)
    sharding = NamedSharding(mesh_of(), P(None, None, "x", "y"))
    tree = {"kernel": jax.ShapeDtypeStruct((3, 5, 4, 6), "float32", sharding=sharding)}
    aliases = {"kernel": ["weight", [2, -1, 1, 0]]}  # as it comes from a JSON file
    assert sj.plan(tree, rules, aliases=aliases)[0].std == pytest.approx((2 / (6 * 15)) ** 0.5)
    made = sj.materialize(tree, 0, rules, aliases=aliases, algorithm=algorithm)
    weight = st.materialize(twin, 0, rules, algorithm=algorithm).weight
    assert_same_bits(made["kernel"], weight.permute(2, 3, 1, 0))
