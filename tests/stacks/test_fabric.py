"""`deferred` under Fabric's `init_module`, which builds on meta or skips initializers."""

import pytest
import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def layers():
    return nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 4), nn.LayerNorm(4))


def drawn_over_zeros():
    """If its initializer is skipped, this weight still has values."""
    model = nn.ParameterDict({"token": nn.Parameter(torch.zeros(4, 8))})
    nn.init.normal_(model["token"], std=0.02)
    return model


def assert_is_the_plain_model(model, build):
    expected = st.materialize(st.deferred(build), 0)
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert_same_bits(ours.detach(), theirs.detach())


@pytest.mark.parametrize("build", [layers, drawn_over_zeros])
def test_a_context_that_builds_on_meta_changes_no_weight(build):
    strategy = ModelParallelStrategy(lambda model, mesh: model)
    with strategy.module_init_context(empty_init=True):
        model = st.deferred(build)
    assert_is_the_plain_model(st.materialize(model, 0), build)


@pytest.mark.parametrize("build", [layers, drawn_over_zeros])
def test_a_context_that_skips_initializers_is_named_by_the_error(build):
    with (
        Fabric(accelerator="cpu", devices=1).init_module(empty_init=True),
        pytest.raises(RuntimeError, match=r"init_module\(empty_init=True\).*deferred outside"),
    ):
        st.deferred(build)
    assert next(st.materialize(st.deferred(build), 0).parameters()).all()


def test_a_context_that_only_sets_the_precision_is_followed():
    with Fabric(accelerator="cpu", devices=1, precision="64-true").init_module(empty_init=False):
        model = st.deferred(drawn_over_zeros)
    key = si.key(0).fold_in("token")
    expected = st.normal_(torch.empty(4, 8, dtype=torch.float64), std=0.02, key=key)
    assert_same_bits(st.materialize(model, 0)["token"].detach(), expected)
