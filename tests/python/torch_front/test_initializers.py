"""Whatever code runs inside an initializer, the result is what that code means, or a refusal."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from torch_models import Holder, assert_same_model, drawn, made, refused
from transformer import on_meta

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHAPE = (16, 64)
DEFAULT = made(lambda: nn.Linear(64, 16)).weight.detach()
NORMAL = drawn("weight", si.Normal(), SHAPE)
OWN = torch.from_numpy(si.generate(7, si.Normal(), SHAPE))


def linear(device="meta"):
    return nn.Linear(64, 16, bias=False, device=device)


def weight_after(write, model=None):
    """The write follows the layer's own initialization, which replaces any real values."""
    model = model or linear()
    options = {"reset_parameters": True, "only_missing": None if model.weight.is_meta else False}
    return st.materialize(model, 0, init_fn=lambda layer: write(layer.weight), **options).weight


def gathered(write):
    """From two ranks, one after the other."""
    halves = []
    for rank in range(2):
        with fake_mesh(rank, 2) as mesh:
            model = fully_shard(linear(), mesh=mesh)
            halves.append(weight_after(write, model).to_local())
    return torch.cat(halves)


def redraw_in_place(weight):
    weight.normal_()
    while (outside := weight.abs() > 1).any():
        weight[outside] = torch.randn(int(outside.sum()))


def redraw_by_where(weight):
    weight.normal_()
    while (outside := weight.abs() > 1).any():
        weight.copy_(torch.where(outside, torch.randn_like(weight), weight))


def redraw_whole(weight):
    while weight.uniform_(-1, 1)[0, :6].min() < 0:
        pass


WRITES = {
    "our normal_": (lambda w: st.normal_(w, key=7), OWN),
    "our fill_, then arithmetic": (lambda w: st.fill_(w.data, 7, si.Normal()).mul_(2), OWN * 2),
    "shardinit.fill": (lambda w: si.fill(w, 7, si.Normal()), OWN),
    "a NumPy write": (lambda w: w.data.numpy().fill(7), torch.full(SHAPE, 7.0)),
    "a NumPy update": (lambda w: np.negative(a := w.detach().numpy(), out=a), -DEFAULT),
    "a NumPy read": (
        lambda w: w.copy_(torch.from_numpy(np.asarray(w.data)[::-1].copy())),
        DEFAULT.flip(0),
    ),
    "DLPack": (lambda w: np.from_dlpack(w.data).fill(2), torch.full(SHAPE, 2.0)),
    "new data": (lambda w: setattr(w, "data", w.data.flip(1)), DEFAULT.flip(1)),
    "new data, then a draw": (
        lambda w: (setattr(w, "data", torch.zeros(SHAPE)), w.normal_()),
        NORMAL,
    ),
    "a look": (lambda w: w.div_(w.abs().max().item()), DEFAULT / DEFAULT.abs().max()),
    "a cast and back": (lambda w: w.copy_(w.double() * 0.5), DEFAULT * 0.5),
    "a second draw": (
        lambda w: w.normal_().add_(torch.randn_like(w)),
        NORMAL + drawn("weight", si.Normal(), SHAPE, 1),
    ),
    "a masked redraw": (
        lambda w: w.copy_(torch.where(w > 0, w, torch.randn(SHAPE))),
        torch.where(DEFAULT > 0, DEFAULT, drawn("weight", si.Normal(), SHAPE, 1)),
    ),
    "heads": (
        lambda w: (w.view(4, 2, 2, 64)[:, 0].normal_(), w.view(4, 2, 2, 64)[:, 1].zero_()),
        NORMAL * (torch.arange(16) % 4 < 2)[:, None] + 0,
    ),
}


@pytest.mark.parametrize("case", WRITES)
def test_a_write_means_the_same_on_meta_in_place_in_inference_mode_and_sharded(case):
    write, expected = WRITES[case]
    assert_same_bits(weight_after(write), expected)
    assert_same_bits(weight_after(write, linear("cpu")), expected)
    assert_same_bits(weight_after(write, st.deferred(linear, "cpu")), expected)
    with torch.inference_mode():
        assert_same_bits(weight_after(write), expected)
        assert_same_bits(weight_after(write, linear("cpu")), expected)
    assert_same_bits(gathered(write), expected)


@pytest.mark.parametrize("case", WRITES)
def test_a_plan_never_writes(case):
    model = linear("cpu")
    before, address, loss = (
        model.weight.clone(),
        model.weight.data_ptr(),
        model.weight.square().sum(),
    )
    options = {"reset_parameters": True, "only_missing": False}
    st.plan(model, init_fn=lambda layer: WRITES[case][0](layer.weight), **options)
    assert_same_bits(model.weight, before)
    assert model.weight.data_ptr() == address
    loss.backward()


@pytest.mark.parametrize("redraw", [redraw_in_place, redraw_by_where, redraw_whole])
def test_a_rejection_loop_ends_with_fresh_values_inside_its_bounds(redraw):
    weight = weight_after(redraw)
    assert weight.abs().max() <= 1 and len(weight.unique()) >= weight.numel() - 1
    assert_same_bits(gathered(redraw), weight)


def test_a_second_draw_is_independent_of_a_copy_of_the_first():
    def init_fn(model):
        model.v.copy_(model.w.normal_())
        model.w.normal_()

    model = on_meta(lambda: Holder(w=torch.empty(99), v=torch.empty(99)))
    st.materialize(model, 0, init_fn=init_fn)
    assert_same_bits(model.v, drawn("w", si.Normal(), 99))
    assert_same_bits(model.w, drawn("w", si.Normal(), 99, 1))


@pytest.mark.parametrize("write", [nn.init.orthogonal_, nn.init.eye_, lambda w: w.div_(w.norm())])
def test_code_that_needs_the_whole_weight_gets_it_on_every_rank(write):
    assert_same_bits(gathered(write), weight_after(write))


def test_ranks_get_their_slices_of_a_draw_that_has_no_kernel():
    assert_same_bits(gathered(torch.Tensor.bernoulli_), weight_after(torch.Tensor.bernoulli_))


def test_code_may_work_on_the_local_shard():
    def distribute(weight):
        mesh, placements = weight.device_mesh, weight.placements
        weight.copy_(distribute_tensor(OWN, mesh, placements, src_data_rank=None))

    assert_same_bits(gathered(lambda w: w.to_local().normal_()), NORMAL)
    assert_same_bits(gathered(lambda w: (w.data.to_local().mul_(2), w.mul_(2))), DEFAULT * 4)
    assert_same_bits(gathered(lambda w: w.to_local().copy_(torch.randn(8, 64))), NORMAL)
    assert_same_bits(gathered(distribute), OWN)
    with pytest.raises(ValueError, match=r"'weight' is a shard .* the same on every rank"):
        gathered(lambda w: w.to_local().copy_(torch.randn(64)))


def test_references_taken_beforehand_reach_the_weights():
    for model in (linear(), linear("cpu")):
        rows = model.state_dict()["weight"][2:]
        assert not weight_after(lambda _, rows=rows: rows.zero_(), model)[2:].any()


def test_what_an_initializer_adds_or_hands_out_is_real():
    deviations = []

    def init_fn(layer):
        deviations.append(layer.weight.abs().max())
        layer.register_buffer("initial", layer.weight.clone())

    model = linear()
    options = {"init_fn": init_fn, "reset_parameters": True}
    assert [each.name for each in st.plan(model, **options)] == ["weight", "initial"]
    assert not hasattr(model, "initial")
    assert_same_bits(st.materialize(model, 0, **options).initial, DEFAULT)
    assert deviations[-1] == DEFAULT.abs().max()


def test_a_buffer_is_read_as_it_was_before_it_is_overwritten():
    def init_fn(model):
        model.w.copy_(model.table)
        model.table.mul_(2)

    model = Holder(table=nn.Buffer(torch.arange(3)), w=torch.empty(3))
    st.materialize(model, 0, init_fn=init_fn, only_missing=False)
    assert (model.w.tolist(), model.table.tolist()) == ([0, 1, 2], [0, 2, 4])


def test_after_an_error_the_model_is_as_it_was():
    def fail(layer):
        layer.weight = nn.Parameter(torch.zeros(2))
        raise KeyError("no such layer")

    model = linear()
    model.register_buffer("frequencies", torch.ones(8, device="meta"))
    for _ in range(2):
        with refused(model, "nothing initializes all of 'frequencies'"):
            st.materialize(model, 0, reset_parameters=True)
        with refused(model, "no such layer", KeyError):
            st.materialize(model, 0, init_fn=fail)
    st.materialize(
        model, 0, init_fn=lambda layer: layer.frequencies.fill_(1), reset_parameters=True
    )
    assert_same_bits(model.weight, DEFAULT)


def test_threads_get_their_own_weights_and_leave_the_generator_alone():
    template = on_meta(lambda: nn.Sequential(*[nn.Linear(8, 8) for _ in range(10)]))

    def materialized(key):
        return st.materialize(copy.deepcopy(template), key, reset_parameters=True)

    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(materialized, range(8)))
    assert torch.equal(state, torch.get_rng_state())
    for key, model in enumerate(models):
        assert_same_model(model, materialized(key))


@pytest.mark.parametrize("write", [nn.init.zeros_, lambda w: w.data.zero_()], ids=["init", "data"])
def test_a_write_from_another_thread_is_refused(write):
    def zero(layer):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(write, layer.weight).result()
        return layer

    words = "'weight' was written .* by another thread: initialize the model on the thread that"
    for model in (linear(), st.deferred(linear, "cpu")):
        with refused(model, words):
            st.materialize(model, 0, init_fn=zero, reset_parameters=True)
        assert not weight_after(write, model).any()
    model = st.deferred(lambda: zero(linear("cpu")))
    with refused(model, words):
        st.materialize(model, 0)


def test_an_attribute_is_never_left_on_meta():
    def build():
        model = linear(None)
        model.masks = {"causal": torch.ones(3)}
        return model

    model = on_meta(build)
    with refused(model, "nothing initializes all of 'masks.causal':.*deferred.* a rule"):
        st.materialize(model, 0, reset_parameters=True)
    st.materialize(model, 0, {"masks.causal": si.Constant(1)}, reset_parameters=True)
    assert model.masks["causal"].tolist() == made(build).masks["causal"].tolist() == [1, 1, 1]


def test_a_layer_in_a_plain_list_is_never_left_on_meta():
    def build():
        model = linear(None)
        model.unregistered = [nn.Sequential(linear(None))]
        return model

    model = on_meta(build)
    with refused(model, r"nothing initializes all of 'unregistered\.0\..*weight':.*deferred"):
        st.materialize(model, 0, reset_parameters=True)
    weight = made(build).unregistered[0][0].weight
    assert 0 < weight.abs().max() <= 64**-0.5
