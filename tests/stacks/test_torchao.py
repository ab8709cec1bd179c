"""torchao's conversions give what they give for the materialized model, or an error."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao import float8, quantization
from torchao.quantization import qat

import shardinit.torch as st
from bitwise import assert_same_bits
from block_steps import memory_of_a_rank_of_64
from fake_ranks import fake_mesh
from shardinit.torch._sharding._wrappers import leaves

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def to_float8(model):
    config = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return float8.convert_to_float8_training(model, config=config)


def quantizing(config):
    def convert(model):
        quantization.quantize_(model, config)
        return model

    return convert


INT4 = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
TRAINED = {
    "float8 all-gather": to_float8,
    "quantization-aware": quantizing(qat.QATConfig(weight_config=INT4, step="prepare")),
}
CONVERSIONS = TRAINED | {
    "int8 weights": quantizing(quantization.Int8WeightOnlyConfig()),
    "float8 weights": quantizing(quantization.Float8WeightOnlyConfig()),
    "4-bit weights": quantizing(quantization.IntxWeightOnlyConfig(torch.int4)),
}
ROUTES = {
    "in build": lambda convert: st.deferred(lambda: convert(layers())),
    "in plain code": lambda convert: convert(st.deferred(layers)),
    "in a second deferred": lambda convert: st.deferred(convert, st.deferred(layers)),
}
REFUSED = ("quantization-aware", "in plain code")


def layers():
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 64, bias=False))
    nn.init.normal_(model[0].weight, std=0.002)
    return model


def cases(conversions):
    return [(name, route) for name in conversions for route in ROUTES if (name, route) != REFUSED]


def tensors_of(model):
    return [leaf.detach() for each in model.parameters() for leaf in leaves(each)]


@pytest.mark.parametrize(("name", "route"), cases(CONVERSIONS))
def test_a_converted_model_is_the_materialized_one_converted(name, route):
    model = st.materialize(ROUTES[route](CONVERSIONS[name]), 0)
    expected = CONVERSIONS[name](st.materialize(st.deferred(layers), 0))
    assert type(model[0].weight) is type(expected[0].weight)
    for ours, theirs in zip(tensors_of(model), tensors_of(expected), strict=True):
        assert_same_bits(ours, theirs)
    assert_same_bits(model(torch.ones(16, 64)).detach(), expected(torch.ones(16, 64)).detach())


@pytest.mark.parametrize(("name", "route"), cases(TRAINED))
def test_a_shard_of_a_converted_model_is_its_slice(name, route):
    expected = tensors_of(st.materialize(st.deferred(layers), 0))
    with fake_mesh(1, 2) as mesh:
        model = st.materialize(fully_shard(ROUTES[route](TRAINED[name]), mesh=mesh), 0)
        for ours, whole in zip(tensors_of(model), expected, strict=True):
            assert_same_bits(ours, whole.chunk(2)[1])


@pytest.mark.parametrize("name", [name for name in CONVERSIONS if name not in TRAINED])
def test_a_rank_of_64_quantizes_only_its_rows(name):
    """A quantized weight cannot be sharded by FSDP, so its inner tensors are."""

    def build(shape):
        layer = CONVERSIONS[name](nn.Linear(*shape[::-1], bias=False))
        return nn.ParameterList(nn.Parameter(leaf, False) for leaf in tensors_of(layer))

    peak, shards = memory_of_a_rank_of_64(build)
    assert peak <= 2 * shards + 2**26


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_conversion_that_drops_meta_weights_is_refused_in_plain_code(is_sharded):
    """The two routes inside `deferred`, above, are the cure."""
    name, route = REFUSED
    model = ROUTES[route](CONVERSIONS[name])
    with fake_mesh(1, 2) as mesh:
        if is_sharded:
            fully_shard(model, mesh=mesh)
        with pytest.raises(ValueError, match=r"'0\.weight'.* inside shardinit\.torch\.deferred"):
            st.materialize(model, 0)
    assert all(weight.is_meta for weight in model.parameters())
