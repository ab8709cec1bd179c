"""A repeated call of `torch.nn.init` is recorded as it is each time, and not as it was before."""

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from torch_models import drawn, refused

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")

CALLS = [
    (lambda: nn.init.uniform_(torch.empty(4, 6), -1, 2), si.Uniform(-1, 2)),
    (lambda: nn.init.uniform_(torch.empty(4, 6), -1, 3), si.Uniform(-1, 3)),
    (lambda: nn.init.normal_(torch.empty(4, 6), -1, 2), si.Normal(-1, 2)),
    (lambda: nn.init.kaiming_uniform_(torch.empty(4, 6)), si.Uniform(-1, 1)),
    (lambda: nn.init.kaiming_uniform_(torch.empty(4, 24)), si.Uniform(-0.5, 0.5)),
    (lambda: nn.init.kaiming_uniform_(torch.empty(24, 6), mode="fan_out"), si.Uniform(-0.5, 0.5)),
    (lambda: nn.init.kaiming_uniform_(torch.empty(24, 6)), si.Uniform(-1, 1)),
]


def test_each_call_has_its_own_distribution_and_key():
    model = st.deferred(lambda: nn.ParameterList([make() for make, _ in CALLS * 2]))
    for number, weight in enumerate(st.materialize(model, 0)):
        assert_same_bits(weight, drawn(str(number), CALLS[number % len(CALLS)][1], weight.shape))


@pytest.mark.parametrize("patched", [0, 1])
def test_a_patch_of_a_tensors_method_holds_for_its_own_layer_alone(patched):
    normal_ = torch.Tensor.normal_

    def layer(number):
        with pytest.MonkeyPatch.context() as patch:
            if number == patched:
                patch.setattr(torch.Tensor, "normal_", lambda self, *_, **__: normal_(self, 0, 0.5))
            return nn.Embedding(4, 6)

    model = st.materialize(st.deferred(lambda: nn.ModuleList(map(layer, range(2)))), 0)
    for number, (name, weight) in enumerate(model.named_parameters()):
        dist = si.Normal(std=0.5 if number == patched else 1)
        assert_same_bits(weight, drawn(name, dist, (4, 6)))


def test_a_later_layer_still_knows_that_it_used_a_shards_fans():
    model = st.deferred(lambda: nn.Sequential(nn.Linear(4, 24), nn.Linear(4, 24)))
    st.mark_shard(model[1].weight, (24, 8), (slice(None), slice(4)))
    with refused(model, "scaled '1.weight', '1.bias' by the fans of a shard"):
        st.materialize(model, 0)


def test_a_later_call_still_follows_its_own_generator():
    def seeded():
        return nn.init.normal_(torch.empty(4), generator=torch.Generator().manual_seed(1))

    model = st.deferred(lambda: nn.ParameterList([nn.init.normal_(torch.empty(4)), seeded()]))
    assert_same_bits(st.materialize(model, 0)[1], seeded())


def test_a_patch_of_pytorchs_code_holds_for_a_later_call():
    def build():
        first = nn.init.kaiming_uniform_(torch.empty(4, 6))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nn.init, "calculate_gain", lambda *args: 8**0.5)
            return nn.ParameterList([first, nn.init.kaiming_uniform_(torch.empty(4, 6))])

    weight = st.materialize(st.deferred(build), 0)[1]
    assert_same_bits(weight, drawn("1", si.Uniform(-2, 2), (4, 6)))


def test_a_later_call_reaches_an_array_on_the_tensors_memory():
    def init_fn(module):
        for weight in module.parameters():
            array = weight.detach().numpy()
            nn.init.uniform_(weight, 1, 2)
            assert array.min() >= 1

    model = st.deferred(lambda: nn.ParameterList([torch.zeros(4), torch.zeros(4)]))
    st.materialize(model, 0, init_fn=init_fn)
