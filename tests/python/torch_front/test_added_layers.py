"""Layers and rows that are added to a recorded model."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from torch_models import assert_same_model, drawn, refused
from zoo.catalog import small_llama

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def made(build, **options):
    return st.materialize(st.deferred(build), 0, **options)


def linear():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def test_a_forward_pass_on_meta_leaves_an_added_layer_unrecorded():
    model = st.deferred(linear).append(nn.LazyLinear(4, device="meta"))
    model(torch.empty(3, 8, device="meta"))
    bound = 8**-0.5
    expected = drawn("2.bias", si.Uniform(-bound, bound), 4)
    with refused(model, r"'2\.weight', '2\.bias'.*not recorded.*reset_parameters=True"):
        st.materialize(model, 0)
    assert_same_bits(st.materialize(model, 0, reset_parameters=True)[2].bias, expected)


def with_a_zero_head(name):
    def edit(model):
        model.add_module(name, nn.Linear(8, 8, device=next(model.parameters()).device))
        nn.init.zeros_(model.get_submodule(name).weight)
        return model

    return edit


def with_a_zero_bias(model):
    model[0].bias = nn.Parameter(torch.zeros(8, device=model[0].weight.device))
    return model


ADDITIONS = {
    "in a layer's place": (linear, with_a_zero_head("1"), "1.weight"),
    "a new layer": (linear, with_a_zero_head("head"), "head.weight"),
    "under a scheme": (small_llama, with_a_zero_head("head"), "head.weight"),
    "a bias": (lambda: nn.Sequential(nn.Linear(8, 8, bias=False)), with_a_zero_bias, "0.bias"),
}


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("case", ADDITIONS)
def test_a_meta_parameter_that_plain_code_adds_is_refused_and_the_cure_works(case, is_sharded):
    build, edit, name = ADDITIONS[case]
    with fake_mesh(1, 2) as mesh:
        shard = (lambda model: fully_shard(model, mesh=mesh)) if is_sharded else lambda model: model
        model = shard(edit(st.deferred(build)))
        with refused(model, f"'{name}'.*not recorded.*deferred"):
            st.materialize(model, 0)
        cured = st.materialize(shard(st.deferred(edit, st.deferred(build))), 0).get_parameter(name)
        assert not (cured.to_local() if is_sharded else cured).any()


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_an_activation_that_a_recorded_model_shares_does_not_make_another_recorded(device):
    activation = nn.GELU()

    def build(device):
        return nn.Sequential(nn.Linear(8, 8, device=device), activation)

    expected = made(lambda: build("cpu"))
    model = st.materialize(build(device), 0, only_missing=False, reset_parameters=True)
    assert_same_model(model, expected)
    mixed = build("cpu").append(nn.Linear(8, 8, device="meta"))
    st.materialize(mixed, 0, {"2.*": si.Constant(0)})  # A recorded one would refuse the real layer.


@pytest.mark.parametrize("place", ["1", "added"])
def test_a_real_module_that_plain_code_adds_is_refused_and_both_cures_work(place):
    def edit(model):
        model.add_module(place, nn.Linear(8, 2))
        return model

    words = rf"'{place}\.weight'.*not follow the key.*deferred\(edit, model\).*only_missing=True"
    for model in (edit(st.deferred(linear)), st.deferred(lambda m: m, edit(st.deferred(linear)))):
        with refused(model, words):
            st.materialize(model, 0)
    loaded = edit(st.deferred(linear))
    before = loaded.get_submodule(place).weight.clone()
    st.materialize(loaded, 0, only_missing=True)
    assert_same_bits(loaded.get_submodule(place).weight, before)
    recorded = st.materialize(st.deferred(edit, st.deferred(linear)), 0)
    assert_same_model(recorded, made(lambda: edit(linear())))


def test_an_added_norm_and_a_real_layer_that_build_was_given_are_kept():
    given = nn.Linear(8, 8)
    before = given.weight.clone()
    model = st.deferred(lambda: nn.Sequential(given, nn.Linear(8, 8)))
    st.materialize(model.append(nn.LayerNorm(8)), 0)
    assert_same_bits(model[0].weight, before)
    assert_same_bits(model[2].weight, torch.ones(8))


GROWTH_ROUTES = {
    "in build": lambda grow, build: st.deferred(lambda: grow(build())),
    "in plain code": lambda grow, build: grow(st.deferred(build)),
    "in a second deferred": lambda grow, build: st.deferred(grow, st.deferred(build)),
}


@pytest.mark.parametrize("route", GROWTH_ROUTES.values(), ids=GROWTH_ROUTES)
def test_a_vocabulary_grows_and_keeps_its_old_rows(route):
    def grow(model):
        table = model.resize_token_embeddings(136, mean_resizing=False)
        assert table is model.get_input_embeddings()
        return model

    old = made(small_llama).lm_head.weight
    model = route(grow, small_llama)
    table = st.materialize(model, 0).lm_head.weight
    assert_same_bits(table[:128], old)
    assert table[128:].std().item() == pytest.approx(0.02, rel=0.2)


@pytest.mark.parametrize("route", GROWTH_ROUTES.values(), ids=GROWTH_ROUTES)
def test_growing_by_the_mean_of_random_rows_is_refused_with_the_option_that_works(route):
    def grow(model):
        model.resize_token_embeddings(136)
        return model

    with pytest.raises((ValueError, RuntimeError), match="mean_resizing=False"):
        st.materialize(route(grow, small_llama), 0)


def test_a_refused_growth_leaves_the_model_as_it_was():
    model = st.deferred(small_llama)
    with refused(model, "mean_resizing=False", (ValueError, RuntimeError)):
        model.resize_token_embeddings(136)
    assert_same_model(st.materialize(model, 0), made(small_llama))


def test_a_model_with_its_own_way_to_resize_grows_in_plain_code():
    config = transformers.BartConfig(vocab_size=16, d_model=16, encoder_layers=0, decoder_layers=0)
    model = st.deferred(transformers.BartForConditionalGeneration, config)
    model.resize_token_embeddings(24, mean_resizing=False)
    assert_same_bits(st.materialize(model, 0).final_logits_bias, torch.zeros(1, 24))


def inserting(model):
    return model.insert(1, nn.Linear(8, 8))


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_layer_inserted_into_a_materialized_model_needs_another_key(is_copied):
    model = copy.deepcopy(made(linear)) if is_copied else made(linear)
    st.deferred(inserting, model)
    with refused(model, r"with this key under the names '1\.weight'.*would be equal.*another key"):
        st.materialize(model, 0)
    st.materialize(model, 1)
    assert_same_model(nn.Sequential(model[0], model[2]), made(linear))
    assert_same_model(model[1], st.materialize(st.deferred(linear), 1)[1])


def test_an_inserted_layer_that_is_materialized_alone_needs_another_key_too():
    model = st.deferred(inserting, made(linear))
    with refused(model, r"'1\.weight'.*would be equal.*another key"):
        st.materialize(model[1], 0)
    assert_same_model(st.materialize(model[1], 1), st.materialize(st.deferred(linear), 1)[1])


def test_a_layer_inserted_into_a_deferred_model_is_independent_of_the_old_ones():
    model = st.materialize(st.deferred(inserting, st.deferred(linear)), 0)
    assert len(torch.cat([layer.weight for layer in model]).unique()) == 3 * 64
    assert_same_model(nn.Sequential(model[0], model[2]), made(linear))


def test_a_layer_appended_to_a_materialized_model_may_have_the_same_key():
    def appending(model):
        return model.append(nn.Linear(8, 8))

    model = st.materialize(st.deferred(appending, made(linear)), 0)
    assert_same_model(model, made(lambda: appending(linear())))
