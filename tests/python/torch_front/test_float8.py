"""What only float8 needs. The tests that go through `dtypes.FLOATS` cover the rest."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from dtypes import FLOAT8
from torch_models import Holder, refused

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_float8 = pytest.mark.parametrize("name", FLOAT8)
KEY = si.key(0).fold_in("weight")
DEFAULT = si.Uniform(-(18**-0.5), 18**-0.5)  # of a Linear with 18 inputs


@each_float8
def test_init_functions_write_numpys_values(name):
    weight = st.kaiming_uniform_(torch.empty(40, 24, dtype=getattr(torch, name)).T, key=KEY)
    dist = si.VarianceScaling(2, "fan_in", "uniform", in_axis=1, out_axis=0)
    assert_same_bits(weight.contiguous(), si.generate(KEY, dist, (24, 40), name))
    with pytest.raises(ValueError, match="use algorithm 'philox'"):
        st.normal_(weight, key=KEY, algorithm="threefry")


@each_float8
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda dtype: st.deferred(nn.Linear, 18, 24, dtype=dtype), {}),
        (lambda dtype: nn.Linear(18, 24, device="meta").to(dtype), {"reset_parameters": True}),
        (lambda dtype: st.deferred(nn.Linear, 18, 24).to(dtype), {"rules": {"*": DEFAULT}}),
    ],
    ids=["recorded", "reset_parameters", "rules"],
)
def test_a_model_is_drawn_in_float8(make, options, name):
    layer = st.materialize(make(getattr(torch, name)), 0, **options)
    expected = si.generate(KEY, DEFAULT, (24, 18), name)
    assert_same_bits(layer.weight, expected)


@pytest.mark.parametrize("recorded", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*FLOAT8, "float8_e4m3fnuz"])
def test_a_cast_afterwards_is_pytorchs_and_needs_no_wide_copy(name, recorded):
    def build():
        return Holder(weight=torch.empty(2048, 2048, dtype=recorded).normal_(0, 0.02))

    model = st.deferred(build).to(getattr(torch, name))
    with profile(profile_memory=True, acc_events=True) as trace:
        st.materialize(model, 0)
    assert max(event.cpu_memory_usage for event in trace.events()) == model.weight.nbytes
    wide = st.materialize(st.deferred(build), 0)
    assert_same_bits(model.weight, wide.to(getattr(torch, name)).weight)


@pytest.mark.parametrize("mean", [1e5, -1e5])
def test_a_cast_that_overflows_is_refused_and_a_rule_saturates(mean):
    def build():
        return Holder(small=torch.randn(4), weight=torch.empty(50, 9).normal_(mean, 2e4))

    model = st.deferred(build).to(torch.float8_e5m2)
    with refused(model, "cast of 'weight' to float8_e5m2 gives NaN or inf.*wider dtype.* a rule"):
        st.materialize(model, 0)
    st.materialize(model, 0, {"weight": si.Normal(mean=mean, std=2e4)})
    assert model.weight.float().abs().max() == torch.finfo(torch.float8_e5m2).max


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((4, 4), -1e9),
        lambda: torch.full((4, 4), -1e9).triu(1),
        lambda: torch.linspace(0, 1e9, 4),
    ],
    ids=["constant", "causal", "computed whole"],
)
def test_a_mask_that_overflows_must_stay_in_a_wider_dtype(make, tmp_path):
    def build():
        return Holder(layer=nn.Linear(4, 4), mask=nn.Buffer(make()))

    model = st.deferred(build).to(torch.float8_e5m2)
    for use in (
        lambda: st.materialize(model, 0),
        lambda: st.initial_weights(model, 0).get_tensor("mask"),
        lambda: st.save_checkpoint(model, 0, tmp_path),
    ):
        with refused(model, "cast of 'mask' to float8_e5m2.*keep it in a wider dtype"):
            use()
    assert not list(tmp_path.glob("*.safetensors"))
    model = st.deferred(build)
    model.layer.to(torch.float8_e5m2)
    assert_same_bits(st.materialize(model, 0).mask, make())
