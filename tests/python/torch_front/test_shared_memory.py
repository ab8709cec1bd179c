"""Materializing a model in parts never unties its tensors."""

import copy
import gc

import pytest
import torch
from torch import nn

import shardinit.torch as st
from shardinit.torch._sharding import _layouts
from torch_models import assert_same_model, refused


def pair():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def tie(model, view=torch.t):
    model[1].weight = nn.Parameter(view(model[0].weight.data))
    return model


def tied():
    return tie(pair())


def views_of_one_buffer(count, dim):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))
    for layer, part in zip(model, torch.randn(4 * count, 4 * count).split(4, dim), strict=True):
        layer.weight = nn.Parameter(part)
    return model


@pytest.mark.parametrize("call", [st.plan, lambda layer: st.materialize(layer, 0)])
@pytest.mark.parametrize(
    "view", [torch.t, torch.detach, lambda w: w[1:, 2], lambda w: w[:1].expand(3, 4)]
)
@pytest.mark.parametrize("first", [0, 1])
def test_a_call_that_leaves_out_a_tensor_on_the_same_memory_is_refused(call, view, first):
    model = st.deferred(lambda: tie(pair(), view))
    with refused(model, f"'{first}.weight' shares memory with '{1 - first}.weight'.*in one call"):
        call(model[first])
    st.materialize(model, 0)
    model[0].weight.data.zero_()
    assert not model[1].weight.any()


@pytest.fixture(params=["tied in plain code", "without its recorded root"])
def parted(request):
    """A tie that no recorded model holds, after its first layer has been materialized."""
    is_plain = request.param == "tied in plain code"
    model = tie(st.deferred(pair)) if is_plain else nn.Sequential(*st.deferred(tied))
    st.materialize(model[0], 0)
    return model


def test_a_tie_that_no_recorded_model_holds_is_refused_at_its_second_tensor(parted):
    for part in (parted[1], parted):
        with refused(parted, "'1.weight' shares memory with '0.weight'.*build the model again"):
            st.materialize(part, 0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.data.zero_(),
        lambda weight: weight.data[1].mul_(2),
        lambda weight: weight.data.copy_(torch.ones(4, 4)),
        lambda weight: torch.add(torch.ones(4, 4), 1, out=weight.data),
        lambda weight: weight.untyped_storage().fill_(0),
        lambda weight: st.normal_(weight, key=0),
        nn.init.normal_,
        nn.init.trunc_normal_,
        nn.init.orthogonal_,
        lambda weight: st.deferred(lambda: nn.ParameterList([nn.init.zeros_(weight)])),
    ],
)
def test_an_edit_that_the_materialized_tensor_would_miss_is_refused(parted, edit):
    cause = r"'0\.weight'.*(miss the write|is still on meta)"
    with pytest.raises((ValueError, RuntimeError), match=cause):
        edit(parted[1].weight)


def test_a_weight_cannot_come_from_the_tensor_that_stayed_on_meta(parted):
    parted[0].weight.data.zero_()
    parted[1].weight.abs().sum()  # A read that reaches no weight does no harm.
    parted[1].weight = nn.Parameter(parted[1].weight.data.clone())
    with refused(parted, "weight' was computed from an alias that stayed on meta"):
        st.materialize(parted[1], 0)


@pytest.mark.parametrize("dim", [0, 1])
def test_the_rest_of_a_buffer_can_be_edited_between_the_calls(dim):
    model = st.deferred(views_of_one_buffer, 2, dim)
    expected = st.materialize(copy.deepcopy(model), 0)[1].weight * 2
    st.materialize(model[0], 0)
    model[1].weight.data.mul_(2)
    assert torch.equal(st.materialize(model[1], 0).weight, expected)


def test_a_copy_of_a_tied_model_is_materialized_on_its_own():
    model = st.deferred(tied)
    other = copy.deepcopy(model)
    assert_same_model(st.materialize(other, 0), st.materialize(model, 0))


@pytest.mark.parametrize("kept", [0, 1])
def test_a_stage_needs_no_layer_that_was_deleted(kept):
    model = st.deferred(tied)
    deleted, model[1 - kept] = model[1 - kept], None
    st.materialize(model, 0)
    assert_same_model(model[kept], st.materialize(st.deferred(tied), 0)[kept])
    assert deleted.weight.is_meta


def test_a_layer_outlives_a_model_that_is_garbage():
    model = st.deferred(tied)
    layer, model.cycle = model[0], [model]
    del model
    assert not st.materialize(layer, 0).weight.is_meta


def test_a_tie_that_plain_code_has_undone_is_no_obstacle():
    model = st.deferred(tied)
    model[1].weight = nn.Parameter(model[1].weight.data.clone())
    for layer in model:
        st.materialize(layer, 0)
    assert torch.equal(model[0].weight.T, model[1].weight)


@pytest.mark.parametrize("dim", [0, 1])
def test_disjoint_views_and_one_parameter_go_layer_by_layer(dim, monkeypatch):
    def build():
        model = views_of_one_buffer(30, dim)
        model[-1].weight = model[0].weight
        return model

    model, expected = st.deferred(build), st.materialize(st.deferred(build), 0)
    comparisons, overlap = [], _layouts.overlap
    monkeypatch.setattr(_layouts, "overlap", lambda *a: (comparisons.append(a), overlap(*a))[1])
    monkeypatch.setattr(gc, "collect", pytest.fail)
    for layer in model:
        st.materialize(layer, 0)
    monkeypatch.undo()
    assert len(comparisons) < 30 and model[-1].weight is model[0].weight
    assert_same_model(model, expected)


def test_a_checkpoint_of_one_layer_unties_nothing():
    model = st.deferred(tied)
    weights = st.initial_weights(model[0], 0)
    assert torch.equal(weights.get_tensor("weight"), st.materialize(model, 0)[0].weight)
