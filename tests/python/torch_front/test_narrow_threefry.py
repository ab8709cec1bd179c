"""In 16 bits, threefry gives the distribution that was asked for, or an error."""

import math

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
from torch_models import refused

NARROW = [torch.bfloat16, torch.float16]
CURE = "threefry gives a wrong distribution.*philox.*float32 and then cast"


def usual(weight):
    nn.init.trunc_normal_(weight, std=0.02)


def by_hand(weight):
    weight.data.uniform_(-1, 1).erfinv_().mul_(0.02 * math.sqrt(2)).add_(0).clamp_(min=-2, max=2)


def layer(dtype, init=usual):
    made = nn.Linear(256, 256, dtype=dtype)
    init(made.weight)
    return made


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("call", [st.materialize, st.initial_weights])
@pytest.mark.parametrize("init", [usual, by_hand])
def test_the_usual_truncated_normal_is_refused(dtype, call, init):
    model = st.deferred(layer, dtype, init)
    with refused(model, f"weight.*{CURE}"):
        call(model, 0, algorithm="threefry")


def test_a_rule_a_checkpoint_and_a_recorded_fill_are_refused(tmp_path):
    model = st.deferred(nn.Linear, 4, 4, dtype=torch.bfloat16)
    rules = {"weight": si.TruncatedNormal(0, 0.02, -100, 100)}
    with refused(model, CURE):
        st.materialize(model, 0, rules, algorithm="threefry")
    with refused(model, CURE):
        st.save_checkpoint(model, 0, tmp_path, rules=rules, algorithm="threefry")
    assert not list(tmp_path.iterdir())
    with refused(model, CURE):
        st.plan(
            model, init_fn=lambda m: st.fill_(m.weight, 0, rules["weight"], algorithm="threefry")
        )


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(
    "bounds", [(-100, 100), (-7, 7), (-math.inf, 0), (1, math.inf), (2.5, 6), (3, 6), (8, 9)]
)
def test_a_fill_with_far_bounds_writes_nothing(dtype, bounds):
    tensor = torch.ones(8, dtype=dtype)
    with pytest.raises(ValueError, match=CURE):
        st.trunc_normal_(tensor, 0, 1, *bounds, key=0, algorithm="threefry")
    assert tensor.eq(1).all()


def test_a_variance_that_underflows_is_refused():
    tensor = torch.empty(4, 20000, dtype=torch.float16)
    with pytest.raises(ValueError, match=CURE):
        st.xavier_normal_(tensor, 0.01, key=0, algorithm="threefry")
    st.xavier_normal_(tensor, key=0, algorithm="threefry")
    assert tensor.float().std() == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("bounds", [(-2, 2), (-3, 3), (0, math.inf), (1, 2), (-0.01, 0.01)])
def test_near_bounds_keep_their_values(dtype, bounds):
    dist, name = si.TruncatedNormal(0, 0.02, *bounds), str(dtype).removeprefix("torch.")
    filled = st.fill_(torch.empty(999, dtype=dtype), 0, dist, algorithm="threefry")
    expected = si.generate(0, dist, (999,), dtype=name, algorithm="threefry")
    assert filled.tolist() == expected.astype(float).tolist()


@pytest.mark.parametrize("dtype", NARROW)
def test_both_cures_give_the_distribution(dtype):
    cast = st.materialize(st.deferred(layer, torch.float32).to(dtype), 0, algorithm="threefry")
    for model in (cast, st.materialize(st.deferred(layer, dtype), 0)):
        assert model.weight.float().std().item() == pytest.approx(0.02, rel=0.02)
        assert model.weight.abs().max() < 0.12
