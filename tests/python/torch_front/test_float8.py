"""What only float8 needs. The tests that go through `dtypes.FLOATS` cover the rest."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from dtypes import FLOAT8
from torch_models import Holder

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
    ("make", "rules"),
    [
        (lambda dtype: st.deferred(nn.Linear, 18, 24, dtype=dtype), None),
        (lambda dtype: nn.Linear(18, 24, device="meta").to(dtype), None),
        (lambda dtype: st.deferred(nn.Linear, 18, 24).to(dtype), {"*": DEFAULT}),
    ],
    ids=["recorded", "reset_parameters", "rules"],
)
def test_a_model_is_drawn_in_float8(make, rules, name):
    layer = st.materialize(make(getattr(torch, name)), 0, rules)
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
def test_a_cast_that_overflows_is_still_pytorchs_and_is_reported(mean):
    def build():
        return Holder(weight=torch.empty(50, 9).normal_(mean, 2e4))

    with pytest.warns(UserWarning, match="cast of 'weight' to float8_e5m2 has given NaN or inf"):
        model = st.materialize(st.deferred(build).to(torch.float8_e5m2), 0)
    wide = st.materialize(st.deferred(build), 0)
    assert_same_bits(model.weight, wide.to(torch.float8_e5m2).weight)
