"""Edits of a recorded model, by real libraries and by hand, against the same edits made eagerly."""

import collections
import copy

import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchvision
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.utils import parametrizations, prune

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from torch_models import Holder, assert_same_model, drawn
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


@torch.library.custom_op("spmd_types::replicate_to_varying", mutates_args=())
def cut_for_rank(whole: torch.Tensor, world_size: int, dim: int, rank: int) -> torch.Tensor:
    """A stand-in for torchtitan's operator of this name. `./dev stacks` runs the real one."""
    return whole.chunk(world_size, dim)[rank].clone(memory_format=torch.contiguous_format)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_shard_that_a_custom_operator_cuts_is_traced_to_the_whole(dim):
    def build():
        layer = nn.Linear(8, 8, bias=False)
        layer.weight.data.copy_(torch.cat([torch.randn(6, 8), torch.rand(2, 8)]))
        return layer

    with fake_mesh(1, 2) as mesh:
        layer = st.deferred(build)
        local = cut_for_rank(layer.weight.detach(), 2, dim, 1)
        layer.weight = nn.Parameter(DTensor.from_local(local, mesh, [Shard(dim)]))
        st.materialize(layer, 0)
    assert_same_bits(layer.weight.to_local(), made(build).weight.chunk(2, dim)[1])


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


OVERWRITTEN_STEPS = {
    "a row": lambda w: w[3].zero_(),
    "a column": lambda w: w[:, 1].mul_(2),
    "a draw into rows": lambda w: w[1:3].normal_(),
    "a row that is read": lambda w: w[3] * 2,
    "a norm": lambda w: w.div_(w.norm()),
    "orthogonal_": lambda w: nn.init.orthogonal_(w),
    "sparse_": lambda w: nn.init.sparse_(w, 0.5),
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("step", OVERWRITTEN_STEPS)
def test_a_draw_after_a_step_that_needs_other_ranks_has_the_unsharded_key(step, world_size, dim):
    @torch.no_grad()
    def weight_of(model):
        OVERWRITTEN_STEPS[step](model[0].weight)
        model[0].weight.normal_()
        return st.materialize(model, 0)[0].weight

    expected = weight_of(st.deferred(linear)).chunk(world_size, dim)[1]
    with fake_mesh(1, world_size) as mesh:
        model = st.deferred(linear)
        model[0].weight = nn.Parameter(distribute_tensor(model[0].weight, mesh, [Shard(dim)]))
        assert_same_bits(weight_of(model).to_local(), expected)


def test_a_tied_model_that_is_initialized_again_after_sharding_has_the_unsharded_weights():
    def initialized_again(model):
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                model._init_weights(module)
        return st.materialize(model, 0).lm_head.weight

    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 16}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, pad_token_id=0)
    expected = initialized_again(st.deferred(transformers.LlamaForCausalLM, config))
    with fake_mesh(1, 2) as mesh:
        model = fully_shard(st.deferred(transformers.LlamaForCausalLM, config), mesh=mesh)
        assert_same_bits(initialized_again(model).to_local(), expected[8:])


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


def test_layers_that_share_memory_can_be_materialized_one_by_one():
    def build():
        model = linear()
        model[1].weight.data = model[0].weight.data
        return model

    first, second = (st.materialize(layer, 0) for layer in st.deferred(build))
    assert_same_bits(second.weight, first.weight)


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


def test_plain_code_on_a_marked_shard_is_told_what_depends_on_the_split():
    def shard():
        layer = nn.Linear(8, 4, bias=False)
        st.mark_shard(layer.weight, (8, 8), slice(4, 8))
        return layer

    layer = st.deferred(shard)
    nn.init.normal_(layer.weight).data.mul_(2)
    expected = drawn("weight", si.Normal(), (8, 8))[4:] * 2
    assert_same_bits(st.materialize(layer, 0).weight, expected)
    nn.init.xavier_uniform_((layer := st.deferred(shard)).weight)
    with pytest.warns(si.ShardingWarning, match="by the fans of a shard"):
        st.plan(layer)
    layer.weight = nn.Parameter(layer.weight * 2)
    with pytest.raises(ValueError, match="'weight' takes the place of a shard"):
        st.plan(layer)


def test_a_gradient_and_an_attribute_that_plain_code_sets_get_their_values():
    weight = (layer := st.deferred(nn.Linear, 2, 2)).weight
    weight.grad, weight.main_grad = torch.ones_like(weight), torch.zeros_like(weight)
    st.materialize(layer, 0)
    assert weight.grad.eq(1).all() and weight.main_grad.eq(0).all()


GROWTH_ROUTES = {
    "in build": lambda grow, build: st.deferred(lambda: grow(build())),
    "in plain code": lambda grow, build: grow(st.deferred(build)),
    "in a second deferred": lambda grow, build: st.deferred(grow, st.deferred(build)),
}


@pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")
@pytest.mark.parametrize("route", GROWTH_ROUTES.values(), ids=GROWTH_ROUTES)
def test_a_vocabulary_grows_and_keeps_its_old_rows(route):
    def grow(model, **options):
        assert model.resize_token_embeddings(136, **options) is model.get_input_embeddings()
        return model

    old = made(small_llama).lm_head.weight
    model = route(lambda model: grow(model, mean_resizing=False), small_llama)
    table = st.materialize(model, 0).lm_head.weight
    assert_same_bits(table[:128], old)
    assert table[128:].std().item() == pytest.approx(0.02, rel=0.2)

    with pytest.warns(si.RandomSourceWarning, match="whole table.*pass mean_resizing=False"):
        model = route(grow, small_llama)
    table = st.materialize(model, 0).lm_head.weight
    assert_same_bits(table[:128], old)
    torch.testing.assert_close(table[128:], old.mean(0).expand(8, -1), atol=1e-5, rtol=0)
    assert not torch.equal(table[128], table[129])


def test_a_model_with_its_own_way_to_resize_grows_in_plain_code():
    config = transformers.BartConfig(vocab_size=16, d_model=16, encoder_layers=0, decoder_layers=0)
    model = st.deferred(transformers.BartForConditionalGeneration, config)
    model.resize_token_embeddings(24, mean_resizing=False)
    assert_same_bits(st.materialize(model, 0).final_logits_bias, torch.zeros(1, 24))


@pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")
def test_a_swap_that_hands_over_only_real_weights_hands_over_recorded_ones():
    def swapped(old):
        new = nn.Linear(8, 8, device=old.weight.device)
        if old.weight.device != torch.device("meta"):
            new.weight = old.weight
        if not old.bias.is_meta:
            new.bias = old.bias
        if old.weight.device.type != "meta":
            pytest.fail("Code that does more than hand over must be told that this is on meta.")
        return new

    model = st.deferred(lambda: nn.Sequential(nn.Linear(8, 8)))
    nn.init.normal_(model[0].weight, std=0.002)
    expected = st.materialize(copy.deepcopy(model), 0)
    model[0] = swapped(model[0])
    assert_same_model(st.materialize(model, 0), expected)


def unrecorded(layer):
    layer.weight = nn.Linear(8, 8, device="meta").weight


CANNOT_FOLLOW = {
    "an unrecorded parameter": (unrecorded, None, "depends on a meta tensor"),
    "unrecorded data": (
        lambda layer: setattr(layer.weight, "data", torch.zeros(8, 8, device="meta")),
        None,
        "depends on a meta tensor",
    ),
    "a norm of a DTensor": (None, lambda w: w.div_(w.norm()), "was edited after sharding"),
    "a slice of a DTensor": (None, lambda w: w[2:6].zero_(), "was edited after sharding"),
    "a row of a DTensor": (None, lambda w: w[0].zero_(), "was edited after sharding"),
    "a draw into columns": (None, lambda w: w[:, :3].normal_(), "was edited after sharding"),
    "orthogonal_": (None, lambda w: nn.init.orthogonal_(w), "was edited after sharding"),
}


@pytest.mark.parametrize("case", CANNOT_FOLLOW)
@pytest.mark.parametrize(
    "cure", [{"rules": {"weight": si.Constant(3)}}, {"init_fn": lambda m: m.weight.fill_(3)}]
)
@pytest.mark.parametrize("rank", [0, 4], ids=["a full shard", "an empty one"])
def test_what_cannot_be_followed_is_an_error_whose_cures_work(case, cure, rank):
    before, after, words = CANNOT_FOLLOW[case]
    with fake_mesh(rank, 5) as mesh:
        layer = st.deferred(nn.Linear, 8, 8)
        before and before(layer)
        fully_shard(layer, mesh=mesh)
        after and after(layer.weight.data)
        for call in (st.plan, lambda layer: st.materialize(layer, 0)):
            with pytest.raises(ValueError, match=f"'weight' {words}"):
                call(layer)
        assert st.materialize(layer, 0, **cure).weight.to_local().eq(3).all()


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


def test_a_forward_pass_on_meta_leaves_an_added_layer_unrecorded():
    model = st.deferred(linear).append(nn.LazyLinear(4, device="meta"))
    model(torch.empty(3, 8, device="meta"))
    bound = 8**-0.5
    expected = drawn("2.bias", si.Uniform(-bound, bound), 4)
    with pytest.warns(si.GuessedInitializationWarning, match="were not recorded"):
        assert_same_bits(st.materialize(model, 0)[2].bias, expected)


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
def test_a_meta_parameter_that_plain_code_adds_warns_and_the_cure_works(case, is_sharded):
    build, edit, name = ADDITIONS[case]
    with fake_mesh(1, 2) as mesh:
        shard = (lambda model: fully_shard(model, mesh=mesh)) if is_sharded else lambda model: model
        with pytest.warns(si.GuessedInitializationWarning, match=f"'{name}'.* were not recorded"):
            st.materialize(shard(edit(st.deferred(build))), 0)
        cured = st.materialize(shard(st.deferred(edit, st.deferred(build))), 0).get_parameter(name)
        assert not (cured.to_local() if is_sharded else cured).any()


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_an_activation_that_a_recorded_model_shares_does_not_make_another_recorded(device):
    activation = nn.GELU()

    def build(device):
        return nn.Sequential(nn.Linear(8, 8, device=device), activation)

    expected = made(lambda: build("cpu"))
    assert_same_model(st.materialize(build(device), 0), expected)


DRAWS_THROUGH_VIEWS = {
    "a matrix": lambda w: nn.init.xavier_uniform_(w.view(w.shape[0], -1)),
    "a vector": lambda w: w.view(-1).normal_(),
    "one more dimension": lambda w: w.unsqueeze(0).normal_(),
    "a temporary": lambda w: w.view(8, -1).copy_(torch.randn_like(w.view(8, -1))),
    "transposed": lambda w: w.transpose(0, 1).normal_(),
    "transposed temporary": lambda w: w.copy_(torch.randn_like(w.transpose(2, 3)).transpose(2, 3)),
}


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("view", DRAWS_THROUGH_VIEWS)
def test_a_draw_through_a_view_of_a_dtensor_has_the_unsharded_bits_or_is_refused(view, was_read):
    def weight_of(model):
        if was_read:
            model.weight.data.abs()
        DRAWS_THROUGH_VIEWS[view](model.weight.data)
        return st.materialize(model, 0).weight

    expected = weight_of(st.deferred(nn.Conv2d, 3, 8, 4))
    with fake_mesh(1, 2) as mesh:
        model = fully_shard(st.deferred(nn.Conv2d, 3, 8, 4), mesh=mesh)
        if view.startswith("transposed"):
            with pytest.raises(ValueError, match=r"'weight' was edited after .* transposed view"):
                weight_of(model)
        else:
            assert_same_bits(weight_of(model).to_local(), expected[4:])


@pytest.mark.parametrize("place", ["1", "added"])
def test_a_real_module_that_plain_code_adds_warns_and_both_cures_work(place):
    def edit(model):
        model.add_module(place, nn.Linear(8, 2))
        return model

    with pytest.warns(si.ExistingValuesWarning, match=rf"'{place}\.weight'.*not follow the key"):
        st.materialize(edit(st.deferred(linear)), 0)
    with pytest.warns(si.ExistingValuesWarning, match="not follow the key"):
        st.materialize(st.deferred(lambda model: model, edit(st.deferred(linear))), 0)
    loaded = edit(st.deferred(linear))
    before = loaded.get_submodule(place).weight.clone()
    st.materialize(loaded, 0, only_missing=True)
    assert_same_bits(loaded.get_submodule(place).weight, before)
    recorded = st.materialize(st.deferred(edit, st.deferred(linear)), 0)
    assert_same_model(recorded, made(lambda: edit(linear())))


def test_an_added_norm_and_a_real_layer_that_build_was_given_are_kept_with_no_warning():
    given = nn.Linear(8, 8)
    before = given.weight.clone()
    model = st.deferred(lambda: nn.Sequential(given, nn.Linear(8, 8)))
    st.materialize(model.append(nn.LayerNorm(8)), 0)
    assert_same_bits(model[0].weight, before)
    assert_same_bits(model[2].weight, torch.ones(8))


@pytest.mark.parametrize("is_cloned", [False, True])
def test_a_sharded_copy_whose_original_is_drawn_again_warns_unless_it_is_cloned(is_cloned):
    with fake_mesh(1, 2) as mesh, torch.no_grad():
        model = st.deferred(lambda: Holder(a=torch.randn(8, 8)))
        source = model.a.clone() if is_cloned else model.a
        model.b = nn.Parameter(distribute_tensor(source, mesh, [Shard(0)]))
        model.a.normal_()
        if is_cloned:
            st.materialize(model, 0)
            assert not torch.equal(model.a[4:], model.b.to_local())
        else:
            with pytest.warns(si.ShardingWarning, match="'b' is a sharded copy .* 'a' had"):
                st.materialize(model, 0)


def test_a_checkpoint_that_is_loaded_into_the_state_dict_alone_warns(tmp_path):
    saved = linear()
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with fake_mesh(0, 1):
        model = st.deferred(linear)
        state = model.state_dict()
        dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    with pytest.warns(si.LostWriteWarning, match=r"in the place of '0\.weight'.*assign=True"):
        st.plan(model, only_missing=True)
    model.load_state_dict(state, assign=True)
    assert_same_model(st.materialize(model, 0, only_missing=True), saved)


def test_a_rule_that_parts_a_copy_warns_unless_they_stay_equal():
    def averaged():
        return nn.ModuleDict({"net": (net := nn.Linear(8, 8)), "ema": copy.deepcopy(net)})

    with pytest.warns(si.PartedCopyWarning, match="'ema.weight' was a copy of 'net.weight'"):
        made(averaged, rules={"*.weight": si.Normal()})
    made(averaged, rules={"*.weight": si.Constant(1)})
    made(averaged, init_fn=lambda m: isinstance(m, nn.Linear) and m.weight.mul_(2))


def test_a_rule_for_an_attribute_that_a_hook_recomputes_is_refused():
    model = st.deferred(lambda: nn.utils.spectral_norm(nn.Linear(4, 4)))
    with pytest.raises(ValueError, match=r"rule for 'weight' would have no effect.*'weight_orig'"):
        st.materialize(model, 0, {"weight": si.Normal()})


@pytest.mark.parametrize(
    ("write", "only_missing", "warns"),
    [
        (lambda w: w[-2:].normal_(), True, True),
        (lambda w: w.mul_(2), True, True),
        (lambda w: w.normal_(), True, False),
        (lambda w: w.normal_(), None, True),
        (lambda w: setattr(w, "data", w * 2), None, True),
        (lambda w: w.sum(), None, False),
    ],
)
def test_init_fn_is_told_of_a_write_to_a_kept_tensor(write, only_missing, warns, recwarn):
    table = nn.Embedding(9, 4)
    model = st.deferred(lambda: nn.Sequential(table, nn.Linear(4, 4)))
    st.materialize(
        model, 0, init_fn=lambda m: m is table and write(m.weight), only_missing=only_missing
    )
    said = [str(each.message) for each in recwarn if each.category is si.LostWriteWarning]
    assert ["init_fn writes '0.weight'" in each for each in said] == [True] * warns


def test_a_fill_of_a_dtensors_gathered_slice_warns():
    with fake_mesh(0, 2) as mesh:
        weight = fully_shard(nn.Linear(8, 8), mesh=mesh).weight
        with pytest.warns(si.LostWriteWarning, match="is a gathered copy"):
            st.xavier_uniform_(weight[2:6], key=0)
        st.xavier_uniform_(weight.data[:, 2:6], key=0)


@pytest.mark.parametrize("dim", [1, 0])
def test_init_fn_may_reduce_a_loaded_shard_only_along_what_this_rank_has(dim):
    def init_fn(model):
        if isinstance(model, Holder):
            model.norms.copy_(model.loaded.norm(dim=dim))

    values = torch.randn(8, 8)
    with fake_mesh(1, 2) as mesh:
        model = st.deferred(
            Holder, loaded=nn.Parameter(values), norms=nn.Parameter(torch.empty(8, device="meta"))
        )
        fully_shard(model, mesh=mesh)
        if dim == 0:
            with pytest.raises(
                ValueError, match="'norms' depends on other ranks' shards of 'loaded'"
            ):
                st.plan(model, init_fn=init_fn)
        else:
            norms = st.materialize(model, 0, init_fn=init_fn).norms
            assert_same_bits(norms.to_local(), values.norm(dim=1)[4:])


def test_init_fn_that_unties_sharded_tensors_warns():
    def tied():
        model = linear()
        model[1].weight = model[0].weight
        return model

    with fake_mesh(0, 2) as mesh:
        model = fully_shard(st.deferred(tied), mesh=mesh)
        untie = replaced(lambda w, v: w * 2)
        with pytest.warns(si.ShardingWarning, match="undoes the tie of the sharded '0.weight'"):
            st.materialize(model, 0, init_fn=lambda m: m is model and untie(m))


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


@pytest.mark.parametrize("where", ["closure", "deque", "tensor attribute"])
def test_a_view_that_is_kept_anywhere_gets_the_weights_memory(where):
    def build():
        layer = nn.Linear(4, 4)
        row = layer.weight.data[1]
        if where == "deque":
            queue = layer.queue = collections.deque([row])
            layer.get = lambda: queue[0]
        elif where == "tensor attribute":
            layer.weight.row = row
            layer.get = lambda: layer.weight.row
        else:
            layer.get = lambda: row
        return layer

    layer = made(build)
    assert layer.get().data_ptr() == layer.weight[1].data_ptr()
    assert type(layer.get()) is torch.Tensor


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
        weight = st.materialize(layer, 0).weight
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
