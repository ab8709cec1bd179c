"""Edits of a recorded model, by real libraries and by hand, against the same edits made eagerly."""

import collections
import copy

import numpy as np
import peft
import pytest
import torch
import torchvision
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.utils import parametrizations, prune

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from torch_models import Holder, assert_same_model, drawn, refused
from torch_oracle import tensors
from zoo.catalog import small_llama

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")
ROUTES = {"plain": lambda edit, model: edit(model), "second": st.deferred}


def made(build, **options):
    return st.materialize(st.deferred(build), 0, **options)


def linear():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def in_place(write):
    @torch.no_grad()
    def edit(model):
        write(model[0].weight)
        return model

    return edit


def replaced(make):
    def edit(model):
        model[0].weight = nn.Parameter(make(model[0].weight, model[1].weight))
        return model

    return edit


def resnet():
    return torchvision.models.resnet.ResNet(
        torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=4, zero_init_residual=True
    )


def loaded(model):
    state = {"0.weight": torch.arange(64.0).view(8, 8)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)  # PyTorch expects this to be lost.
        model.load_state_dict(state, strict=False)
    return model


def handed_to_a_real_module(model):
    old, model[0] = model[0], nn.Linear(8, 8)
    model[0].weight.data, model[0].bias.data = old.weight.data, old.bias.data
    return model


def pruned(model):
    prune.custom_from_mask(model[0], "weight", torch.eye(8))
    return model


def eye_storage():
    return torch.from_numpy(np.eye(8, dtype=np.float32)).untyped_storage()


EDITS = {
    "SyncBatchNorm": (resnet, nn.SyncBatchNorm.convert_sync_batchnorm),
    "weight_norm": (linear, lambda m: (parametrizations.weight_norm(m[0]), m)[1]),
    "pruning": (linear, pruned),
    "loading": (linear, loaded),
    "a real module": (linear, handed_to_a_real_module),
    "a cast and back": (linear, lambda model: model.bfloat16().float()),
    "rewrapped": (linear, replaced(lambda w, v: w)),
    "scaled": (linear, replaced(lambda w, v: w * 0.1)),
    "zeros": (linear, replaced(lambda w, v: torch.zeros_like(w))),
    "a product": (linear, replaced(lambda w, v: w @ v)),
    "grown": (linear, replaced(lambda w, v: torch.cat([w, v.mean(0, keepdim=True)]))),
    "eye_": (linear, in_place(nn.init.eye_)),
    "an item": (linear, in_place(lambda w: w.__setitem__(([1, 3], 2), 7.0))),
    "a mask": (linear, in_place(lambda w: w.masked_fill_(w > 0, 0))),
    "where": (linear, in_place(lambda w: w.copy_(torch.where(w > 0, w, 0.5)))),
    "a filled storage": (linear, in_place(lambda w: w.untyped_storage().fill_(0))),
    "a copied storage": (linear, in_place(lambda w: w.untyped_storage().copy_(eye_storage()))),
    "real data": (linear, in_place(lambda w: setattr(w, "data", torch.ones(8, 8)))),
    "through int": (linear, in_place(lambda w: setattr(w, "data", (w.data * 9).int().float()))),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_gives_what_it_gives_on_the_real_model_sharded_or_not(name, route):
    build, edit = EDITS[name]
    expected = edit(made(build))
    assert_same_model(st.materialize(ROUTES[route](edit, st.deferred(build)), 0), expected)
    with fake_mesh(1, 2) as mesh:
        model = fully_shard(ROUTES[route](edit, st.deferred(build)), mesh=mesh)
        for path, weight in st.materialize(model, 0).named_parameters():
            assert_same_bits(weight.to_local(), expected.get_parameter(path).chunk(2)[1])


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_draw_in_plain_code_has_the_key_of_its_tensor(is_sharded):
    with fake_mesh(1, 2) as mesh:
        model = st.deferred(linear)
        if is_sharded:
            parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": ColwiseParallel()})
        nn.init.trunc_normal_(model[0].weight, std=0.5, a=-1, b=1)
        model[1].weight.data.add_(torch.randn_like(model[1].weight))
        st.plan(model, prefix="a plan leaves no names behind")
        st.materialize(model, 0)
    noisy = made(linear)[1].weight + drawn("1.weight", si.Normal(), (8, 8), "edit", 1)
    truncated = drawn("0.weight", si.TruncatedNormal(std=0.5), (8, 8))
    for layer, expected in zip(model, (truncated, noisy), strict=True):
        if is_sharded:
            assert_same_bits(layer.weight.to_local(), expected[4:])
        else:
            assert_same_bits(layer.weight, expected)


LINEAR_ALGEBRA = {
    "cholesky": torch.linalg.cholesky,
    "inv": torch.linalg.inv,
    "solve": lambda matrix: torch.linalg.solve(matrix, matrix),
    "lu_factor": lambda matrix: torch.linalg.lu_factor(matrix).LU,
    "matrix_power": lambda matrix: torch.linalg.matrix_power(matrix, -1),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_linear_algebra_refuses_a_singular_matrix_and_takes_a_regular_one(name, route):
    def edit_with(diagonal):
        return replaced(lambda w, v: LINEAR_ALGEBRA[name](w * 0 + diagonal * torch.eye(8)))

    regular = ROUTES[route](edit_with(4), st.deferred(linear))
    assert_same_model(st.materialize(regular, 0), edit_with(4)(made(linear)))
    singular = ROUTES[route](edit_with(0), st.deferred(linear))
    with pytest.raises(RuntimeError, match=r"singular|not positive-definite|is zero"):
        st.materialize(singular, 0)


def test_orthogonal_in_plain_code_is_not_skipped():
    model = st.deferred(linear)
    nn.init.orthogonal_(model[0].weight)
    weight = st.materialize(model, 0)[0].weight
    torch.testing.assert_close(weight @ weight.T, torch.eye(8))


def test_a_replacement_is_independent_of_the_draws_that_it_is_made_from():
    def add_noise(layer):
        layer.w = nn.Parameter(layer.w + torch.randn_like(layer.w))
        return layer

    for route, folded in {"plain": ("edit", 1), "second": (1,)}.items():
        expected = drawn("w", si.Normal(), 9) + drawn("w", si.Normal(), 9, *folded)
        model = ROUTES[route](add_noise, st.deferred(lambda: Holder(w=torch.randn(9))))
        assert_same_bits(st.materialize(model, 0).w, expected)


def test_copies_that_plain_code_draws_again_are_independent_in_separate_calls():
    model = st.deferred(linear)
    layers = [copy.deepcopy(model[1]) for _ in range(3)]
    for layer in layers:
        layer.reset_parameters()
    model[1].weight.data.copy_(model[0].weight)
    model[0].reset_parameters()
    weights = [st.materialize(layer, 0).weight for layer in (*layers, *model)]
    assert len(torch.cat(weights).unique()) == 5 * 64


def test_layers_that_share_memory_cannot_be_materialized_one_by_one():
    def build():
        model = linear()
        model[1].weight.data = model[0].weight.data
        return model

    with pytest.raises(ValueError, match=r"'1\.weight' shares memory with '0\.weight'"):
        for layer in st.deferred(build):
            st.materialize(layer, 0)


def test_a_draw_in_plain_code_follows_the_prefix():
    layer = st.deferred(nn.Linear, 8, 8)
    nn.init.normal_(layer.weight)
    for prefix in "ab":
        weight = st.materialize(copy.deepcopy(layer), 0, prefix=prefix).weight
        assert_same_bits(weight, drawn(f"{prefix}.weight", si.Normal(), (8, 8)))


@pytest.mark.parametrize("route", ROUTES)
def test_draws_of_two_models_that_would_be_equal_are_refused(route):
    def fuse(query):
        query.weight = nn.Parameter(torch.cat([query.weight, key.weight]))
        return query

    query, key = (st.deferred(nn.Linear, 4, 4) for _ in range(2))
    with pytest.raises(ValueError, match="'weight' have values from two calls of deferred"):
        st.materialize(ROUTES[route](fuse, query), 0)


def test_a_later_draw_keeps_the_key_where_it_repeats_no_word_that_is_left():
    def grow(model):
        old, model[0] = model[0], nn.Linear(8, 12)
        model[0].weight.data[:8] = old.weight
        return model

    grown = st.materialize(st.deferred(grow, st.deferred(linear)), 0)
    assert_same_bits(grown[0].weight, made(lambda: nn.Sequential(nn.Linear(8, 12)))[0].weight)
    table = st.deferred(nn.Module.double, st.deferred(nn.Embedding, 16, 4))
    st.materialize(table, 0, init_fn=lambda table: table.weight[-4:].normal_())
    assert_same_bits(table.weight, drawn("weight", si.Normal(), (16, 4)).double())


def test_a_gradient_and_an_attribute_that_plain_code_sets_get_their_values():
    weight = (layer := st.deferred(nn.Linear, 2, 2)).weight
    weight.grad, weight.main_grad = torch.ones_like(weight), torch.zeros_like(weight)
    st.materialize(layer, 0)
    assert weight.grad.eq(1).all() and weight.main_grad.eq(0).all()


META = torch.device("meta")
GUARDS = {
    "a literal": lambda weight: weight.device != torch.device("meta"),
    "a constant": lambda weight: weight.device != META,
    "the type": lambda weight: weight.device.type != "meta",
    "is_meta": lambda weight: not weight.is_meta,
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_swap_that_skips_meta_weights_is_refused_however_it_asks_and_works_in_deferred(guard):
    def swap(model):
        old, model[0] = model[0], nn.Linear(8, 8, device=model[0].weight.device)
        if GUARDS[guard](old.weight):
            model[0].weight, model[0].bias = old.weight, old.bias
        return model

    def build():
        model = linear()
        nn.init.normal_(model[0].weight, std=0.002)
        return model

    model = swap(st.deferred(build))
    with refused(model, r"'0\.weight'.*not recorded.*deferred"):
        st.materialize(model, 0)
    assert_same_model(st.materialize(st.deferred(swap, st.deferred(build)), 0), made(build))


@pytest.mark.parametrize("route", ROUTES)
def test_a_guarded_write_has_one_outcome_however_the_guard_is_spelt(route):
    def weight_after(guard):
        edit = in_place(lambda weight: guard(weight) and weight.mul_(2))
        return st.materialize(ROUTES[route](edit, st.deferred(linear)), 0)[0].weight

    expected = made(linear)[0].weight * (1 if route == "plain" else 2)
    for guard in GUARDS.values():
        assert_same_bits(weight_after(guard), expected)


def test_looking_at_random_values_says_to_materialize_and_constants_can_be_read():
    model = st.deferred(lambda: nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)))
    assert model[1].weight.sum().item() == 2
    for look in (lambda w: w.sum().item(), lambda w: torch.empty(2, 2).copy_(w)):
        with pytest.raises(RuntimeError, match=r"values of '0\.weight' .*materialize"):
            look(model[0].weight)


def test_a_forward_and_backward_pass_on_meta_change_nothing():
    model = st.deferred(linear)
    model(torch.empty(3, 8, device="meta")).sum().backward()
    assert_same_model(st.materialize(model, 0), made(linear))
    assert model[0].weight.grad is None


def test_a_rule_that_parts_a_copy_is_refused_unless_they_stay_equal():
    def averaged(initialize=lambda weight: None):
        net = nn.Linear(8, 8)
        initialize(net.weight)
        return nn.ModuleDict({"net": net, "ema": copy.deepcopy(net)})

    model = st.deferred(averaged)
    with refused(model, "'ema.weight' is a copy of 'net.weight'.*before the copy"):
        st.materialize(model, 0, {"*.weight": si.Normal()})
    for layer in made(lambda: averaged(nn.init.normal_)).values():
        assert_same_bits(layer.weight, drawn("net.weight", si.Normal(), (8, 8)))
    assert st.materialize(model, 0, {"*.weight": si.Constant(1)}).ema.weight.eq(1).all()
    doubled = made(averaged, init_fn=lambda m: isinstance(m, nn.Linear) and m.weight.mul_(2))
    assert_same_bits(doubled.ema.weight, made(averaged).net.weight * 2)


def test_a_rule_for_an_attribute_that_a_hook_recomputes_is_refused():
    model = st.deferred(lambda: nn.utils.spectral_norm(nn.Linear(4, 4)))
    with pytest.raises(ValueError, match=r"rule for 'weight' would have no effect.*'weight_orig'"):
        st.materialize(model, 0, {"weight": si.Normal()})


WRITES_TO_A_KEPT_TENSOR = {
    "some rows": lambda w: w[-2:].normal_(),
    "an update": lambda w: w.mul_(2),
    "an overwrite": lambda w: w.normal_(),
    "new data": lambda w: setattr(w, "data", w * 2),
    "a read": lambda w: w.sum(),
}


@pytest.mark.parametrize(
    ("write", "only_missing", "is_refused"),
    [
        ("some rows", True, True),
        ("an update", True, True),
        ("an overwrite", True, False),
        ("an overwrite", None, True),
        ("new data", None, True),
        ("a read", None, False),
    ],
)
def test_init_fns_write_to_a_kept_tensor_is_not_dropped_unasked(write, only_missing, is_refused):
    def init_fn(module):
        if module is table:
            WRITES_TO_A_KEPT_TENSOR[write](module.weight)

    table = nn.Embedding(9, 4)
    before = table.weight.clone()
    model = st.deferred(lambda: nn.Sequential(table, nn.Linear(4, 4)))
    if is_refused:
        with refused(model, r"init_fn writes '0\.weight'.*after materialize") as caught:
            st.materialize(model, 0, init_fn=init_fn, only_missing=only_missing)
        assert not only_missing or "pass only_missing=True" not in str(caught.value)
    else:
        st.materialize(model, 0, init_fn=init_fn, only_missing=only_missing)
    assert_same_bits(table.weight, before)
    if write == "an overwrite":
        st.materialize(model, 0, init_fn=init_fn, only_missing=False)
        assert_same_bits(table.weight, drawn("0.weight", si.Normal(), (9, 4)))


def test_a_plan_and_a_failure_leave_no_step_of_init_fn_behind():
    def fail(module):
        [each.mul_(2) for each in module.parameters()]
        raise KeyError

    model = st.deferred(linear)
    st.plan(model, init_fn=lambda module: [each.zero_() for each in module.parameters()])
    with pytest.raises(KeyError):
        st.materialize(model, 0, {"1.bias": si.Constant(1)}, init_fn=fail)
    assert_same_model(st.materialize(model, 0), made(linear))


def test_views_stay_views_through_a_deep_copy_and_overlap():
    def build():
        flat = torch.arange(8.0).mul_(2)
        views = {"flat": flat, "part": flat[:4], "windows": flat.unfold(0, 2, 1)}
        model = copy.deepcopy(Holder(**{name: nn.Buffer(each) for name, each in views.items()}))
        model.part.add_(1)
        model.wide = nn.Buffer(model.flat.expand(2, 8))
        return model

    def double(model):
        model.flat.mul_(2)
        return model

    assert_same_model(made(build), build())
    assert_same_model(made(build, init_fn=double), double(build()))
    assert_same_model(st.materialize(double(copy.deepcopy(st.deferred(build))), 0), double(build()))


def keeping_a_row(where):
    layer = nn.Linear(4, 4)
    row = layer.weight.data[1]
    if where == "attribute":
        layer.row = row
        layer.get = lambda: layer.row
    elif where == "buffer":
        layer.row = nn.Buffer(row)
        layer.get = lambda: layer.row
    elif where == "deque":
        queue = layer.queue = collections.deque([row])
        layer.get = lambda: queue[0]
    elif where == "tensor attribute":
        layer.weight.row = row
        layer.get = lambda: layer.weight.row
    else:
        layer.get = lambda: row
    return layer


@pytest.mark.parametrize("where", ["attribute", "buffer"])
def test_a_view_that_the_model_holds_gets_the_weights_memory(where):
    layer = made(lambda: keeping_a_row(where))
    assert layer.get().data_ptr() == layer.weight[1].data_ptr()
    assert type(layer.get()) is torch.Tensor


@pytest.mark.parametrize("where", ["closure", "deque", "tensor attribute"])
def test_a_view_that_is_kept_elsewhere_is_refused(where):
    with pytest.raises(ValueError, match=r"views of weights outside .*\(4,\).*buffers or attrib"):
        st.deferred(keeping_a_row, where)


class Tagged(nn.Parameter):
    pass


class Bits(nn.Parameter):
    """Made as bitsandbytes makes its parameters."""

    def __new__(cls, data, requires_grad=True):
        return torch.Tensor._make_subclass(cls, data, requires_grad)


@pytest.mark.parametrize("kind", [Tagged, Bits])
@pytest.mark.parametrize("route", ["build", *ROUTES])
def test_a_subclass_keeps_its_class_its_attributes_and_its_edits(kind, route):
    def wrap(model):
        model[0].weight = kind(model[0].weight.data)
        model[0].weight.tag = 7
        return model

    if route == "build":
        model = st.deferred(lambda: wrap(linear()))
    else:
        model = ROUTES[route](wrap, st.deferred(linear))
    assert isinstance(model[0].weight, kind)
    model[0].weight.data.mul_(2)
    twin = st.materialize(copy.deepcopy(model), 0)[0].weight
    weight = st.materialize(model, 0)[0].weight
    assert (type(weight), type(twin), vars(weight)) == (kind, kind, {"tag": 7})
    assert torch.equal(weight, made(linear)[0].weight * 2) and torch.equal(twin, weight)


@pytest.mark.parametrize("when", ["in build", "afterwards", "after sharding", "unrecorded"])
def test_hooks_fire_and_can_be_removed(when):
    handles, accumulated = [], []

    def hooked(layer):
        handles.append(layer.weight.register_hook(lambda grad: grad * 0))
        layer.weight.register_post_accumulate_grad_hook(accumulated.append)
        return layer

    def gradient():
        weight.grad = None
        (weight.to_local() if isinstance(weight, DTensor) else weight).sum().backward()
        return weight.grad.to_local() if isinstance(weight, DTensor) else weight.grad

    with fake_mesh(0, 2) as mesh:
        layer = {
            "in build": lambda: st.deferred(lambda: hooked(nn.Linear(4, 4))),
            "afterwards": lambda: hooked(st.deferred(nn.Linear, 4, 4)),
            "after sharding": lambda: hooked(fully_shard(st.deferred(nn.Linear, 4, 4), mesh=mesh)),
            "unrecorded": lambda: hooked(nn.Linear(4, 4, device="meta")),
        }[when]()
        weight = st.materialize(layer, 0, reset_parameters=when == "unrecorded").weight
        assert not gradient().any() and accumulated[0] is weight
        handles[0].remove()
        assert gradient().eq(1).all()


def test_a_gradient_and_a_views_way_back_to_its_parameter_stay():
    def build():
        layer = nn.Linear(4, 4)
        layer.weight.grad = torch.full((4, 4), 2.0)
        layer.transposed = layer.weight.T
        return layer

    layer = made(build)
    layer.transposed[0].sum().backward()
    assert layer.weight.grad.tolist() == [[3, 2, 2, 2]] * 4


def test_an_adapter_is_merged_in_plain_code():
    def adapted():
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(small_llama(), config)

    merged = st.materialize(st.deferred(adapted).merge_and_unload(), 0)
    torch.testing.assert_close(tensors(merged), tensors(made(adapted).merge_and_unload()))
