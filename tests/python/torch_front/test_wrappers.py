"""Tensor subclasses that wrap plain tensors get the weights that wrapping a real model gives."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from torch_models import Holder
from wrappers import Doubled, Quantized, Tagged, wrap_linears

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")

WRAPS = {"transparent": Tagged, "scaled": Doubled, "quantized": Quantized.of}
ROUTES = {
    "in build": lambda wrap: st.deferred(lambda: wrap_linears(layers(), wrap)),
    "in plain code": lambda wrap: wrap_linears(st.deferred(layers), wrap),
    "in a second deferred": lambda wrap: st.deferred(wrap_linears, st.deferred(layers), wrap),
}
each_wrap = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
each_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def layers():
    model = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 6))
    nn.init.normal_(model[0].weight, std=0.002)
    return model


def expected(wrap, key=0, **options):
    return wrap_linears(st.materialize(st.deferred(layers), key, **options), wrap)


def plain_tensors(model):
    found = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        assert parameter.is_cpu and local.is_cpu
        if isinstance(local, Tagged | Quantized):
            for inner in local.__tensor_flatten__()[0]:
                found[name, type(local), inner] = getattr(local, inner)
        else:
            found[name] = local
    assert all(type(each) in (torch.Tensor, nn.Parameter) for each in found.values())
    return found


def assert_same(actual, wanted, cut=lambda name, whole: whole):
    actual, wanted = plain_tensors(actual), plain_tensors(wanted)
    assert actual.keys() == wanted.keys()
    for name, tensor in actual.items():
        assert_same_bits(tensor.detach(), cut(name, wanted[name].detach()).contiguous())


def rows(rank, world_size):
    def cut(name, whole):
        size = -(-len(whole) // world_size)
        return whole[rank * size : (rank + 1) * size]

    return cut


@each_wrap
@each_route
def test_the_weights_are_those_of_the_plain_model_wrapped(route, wrap):
    model = route(wrap)
    weight = model[0].weight
    assert weight.is_meta
    st.materialize(model, 0)
    assert model[0].weight is weight and weight.requires_grad and isinstance(weight, nn.Parameter)
    assert_same(model, expected(wrap))
    assert_same_bits(model(torch.ones(8)).detach(), expected(wrap)(torch.ones(8)).detach())
    assert_same(st.materialize(model, 1, only_missing=False), expected(wrap, 1))


@each_wrap
@each_route
@pytest.mark.parametrize("rank", [0, 2, 3])
def test_fsdp_shards_are_slices_even_if_uneven_or_empty(route, wrap, rank):
    with fake_mesh(rank, 4) as mesh:
        model = st.materialize(fully_shard(route(wrap), mesh=mesh), 0)
        assert_same(model, expected(wrap), rows(rank, 4))
        st.materialize(model, 1, only_missing=False)
        assert_same(model, expected(wrap, 1), rows(rank, 4))


@each_wrap
def test_sharding_inside_build_gives_slices_too(wrap):
    with fake_mesh(1, 2) as mesh:
        model = st.deferred(lambda: fully_shard(wrap_linears(layers(), wrap), mesh=mesh))
        assert_same(st.materialize(model, 0), expected(wrap), rows(1, 2))


@each_route
@pytest.mark.parametrize("source", [0, None])
def test_tensor_parallel_shards_are_slices(route, source):
    def cut(name, whole):
        return whole if name == "1.bias" else whole.chunk(2, int(name[0] == "1.weight"))[1]

    with fake_mesh(1, 2) as mesh:
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        model = parallelize_module(route(Tagged), mesh, plan, src_data_rank=source)
        assert_same(st.materialize(model, 0), expected(Tagged), cut)


def draw_again(module):
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.5)
        module.weight.data.mul_(3)


@each_route
@pytest.mark.parametrize("options", [{"rules": {"0.weight": si.Normal()}}, {"init_fn": draw_again}])
def test_a_transparent_wrapper_takes_rules_and_init_fn(route, options):
    wanted = expected(Tagged, **options)
    assert_same(st.materialize(route(Tagged), 0, **options), wanted)
    with fake_mesh(1, 2) as mesh:
        model = fully_shard(route(Tagged), mesh=mesh)
        assert_same(st.materialize(model, 0, **options), wanted, rows(1, 2))


@pytest.mark.parametrize("route", [ROUTES["in build"], ROUTES["in plain code"]])
def test_edits_of_a_transparent_wrapper_have_the_keys_of_plain_ones(route):
    wanted = wrap_linears(st.materialize(st.deferred(layers).apply(draw_again), 0), Tagged)
    assert_same(st.materialize(route(Tagged).apply(draw_again), 0), wanted)
    with fake_mesh(1, 2) as mesh:
        model = fully_shard(route(Tagged), mesh=mesh).apply(draw_again)
        assert_same(st.materialize(model, 0), wanted, rows(1, 2))


def test_a_function_that_skips_meta_tensors_reaches_a_transparent_wrapper():
    model = ROUTES["in build"](Tagged)
    nn.init.orthogonal_(model[0].weight)
    weight = st.materialize(model, 0)[0].weight.inner
    torch.testing.assert_close(weight @ weight.T, torch.eye(5))


def test_a_transparent_wrapper_that_was_not_recorded_gets_its_defaults_on_request():
    with torch.device("meta"):
        plain, wrapped = nn.Linear(8, 5), wrap_linears(nn.Linear(8, 5), Tagged)
    with pytest.raises(ValueError, match=r"'weight'.*not recorded.*reset_parameters=True"):
        st.materialize(wrapped, 0)
    wanted = wrap_linears(st.materialize(plain, 0, reset_parameters=True), Tagged)
    assert_same(st.materialize(wrapped, 0, reset_parameters=True), wanted)


def test_a_real_transparent_wrapper_can_be_filled():
    filled = st.normal_(Tagged(torch.empty(3, 4)), key=1)
    assert_same_bits(filled.inner, st.normal_(torch.empty(3, 4), key=1))


@each_wrap
@each_route
def test_casts_moves_and_copies_are_as_eagerly(route, wrap):
    def edit(model):
        return copy.deepcopy(model).to("cpu", torch.bfloat16)

    wanted = edit(expected(wrap))
    assert_same(st.materialize(edit(route(wrap)), 0), wanted)
    assert_same(st.materialize(st.deferred(edit, route(wrap)), 0), wanted)


@each_wrap
@pytest.mark.parametrize("is_in_build", [False, True])
def test_a_wrapped_head_keeps_the_values_of_the_embedding_that_it_was_tied_to(wrap, is_in_build):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
        model[1].weight = model[0].weight
        return model

    if is_in_build:
        model = st.deferred(lambda: wrap_linears(tied(), wrap))
    else:
        model = wrap_linears(st.deferred(tied), wrap)
    wanted = wrap_linears(st.materialize(st.deferred(tied), 0), wrap)
    assert_same(st.materialize(model, 0), wanted)
    if wrap is Tagged:
        assert model[1].weight.inner.data_ptr() == model[0].weight.data_ptr()


def test_wrappers_may_be_nested_and_be_buffers_or_attributes():
    def build():
        values = torch.arange(1.0, 7).view(2, 3)
        nested = Tagged(Quantized.of(values))
        return Holder(buffer=nn.Buffer(nested), listed=[Tagged(values), Quantized.of(values)])

    model, eager = st.materialize(st.deferred(build), 0), build()
    for made, wanted in zip(*([m.buffer, *m.listed] for m in (model, eager)), strict=True):
        assert made.is_cpu and type(made) is type(wanted)
        assert_same_bits(made + 0, wanted + 0)


@pytest.mark.parametrize("write", ["copy_", "mul_"])
def test_a_write_to_an_opaque_wrapper_goes_through_its_own_code(write):
    def init_fn(module):
        if isinstance(module, nn.Linear):
            getattr(module.weight, write)(torch.linspace(1, 2, module.in_features).repeat(
                module.out_features, 1
            ))  # fmt: skip

    with torch.no_grad():
        wanted = expected(Quantized.of).apply(init_fn)
        edited = ROUTES["in build"](Quantized.of).apply(init_fn)
    assert_same(st.materialize(edited, 0), wanted)
    model = ROUTES["in build"](Quantized.of)
    st.plan(model, init_fn=init_fn)
    assert_same(st.materialize(model, 0, init_fn=init_fn), wanted)


@each_wrap
def test_init_fn_may_wrap_a_whole_weight_but_not_a_shard(wrap):
    def init_fn(module):
        if isinstance(module, nn.Linear):
            wrap_linears(module, wrap)

    assert_same(st.materialize(st.deferred(layers), 0, init_fn=init_fn), expected(wrap))
    with fake_mesh(1, 2) as mesh, pytest.raises(ValueError, match=r"of the sharded '0\.weight'"):
        st.materialize(fully_shard(st.deferred(layers), mesh=mesh), 0, init_fn=init_fn)


@pytest.mark.parametrize("wrap", [Doubled, Quantized.of])
def test_a_rule_for_an_opaque_wrapper_is_refused(wrap):
    model = ROUTES["in build"](wrap)
    with pytest.raises(TypeError, match=r"'0\.weight' is a (Doubled|Quantized).*rule cannot"):
        st.materialize(model, 0, {"*.weight": si.Normal()})
    with pytest.raises(NotImplementedError, match=r"trunc_normal_ of a (Doubled|Quantized)"):
        nn.init.trunc_normal_(model[0].weight)
    assert_same(st.materialize(model, 0), expected(wrap))


def test_a_draw_into_the_shard_of_an_opaque_wrapper_is_refused():
    def draw_locally(module):
        if isinstance(module, nn.Linear):
            module.weight.to_local().copy_(torch.randn(module.weight.to_local().shape))

    with fake_mesh(1, 2) as mesh:
        model = fully_shard(ROUTES["in build"](Quantized.of), mesh=mesh)
        with pytest.raises(ValueError, match=r"'0\.weight' is a Quantized.*same on every rank"):
            st.plan(model, init_fn=draw_locally)
        nn.init.normal_(model[0].weight)
        with pytest.raises(ValueError, match=r"'0\.weight' is a Quantized.*same on every rank"):
            st.materialize(model, 0)


@each_wrap
def test_real_wrappers_are_kept(wrap):
    base = expected(wrap)
    model = st.materialize(st.deferred(lambda: nn.Sequential(base, nn.Linear(6, 2))), 3)
    assert_same(model[0], expected(wrap))


@pytest.mark.parametrize("route", ["build", "init_fn"])
def test_a_wrapper_that_is_left_outside_the_model_is_real_afterwards(route):
    cache = []

    def fill_cache(*_):
        cache.append(Tagged(torch.ones(2, 2)))
        return nn.Linear(*cache[-1].shape)

    if route == "build":
        st.deferred(fill_cache)
    else:
        st.materialize(st.deferred(nn.Linear, 2, 2), 0, init_fn=fill_cache)
    assert cache[0].is_cpu
    assert_same_bits(cache[0].inner, torch.ones(2, 2))


def test_a_wrapper_may_call_its_methods_before_it_has_its_inner_tensor():
    class Counted(Tagged):
        def __init__(self, inner):
            self.count = self.numel()
            super().__init__(inner)

        def __tensor_flatten__(self):
            return [name for name in ["inner"] if vars(self)[name] is not None], None

    model = st.materialize(st.deferred(lambda: Holder(a=Counted(torch.ones(4)))), 0)
    assert_same_bits(model.a.inner, torch.ones(4))
