"""Edits of a recorded model that is already sharded, against the same edits of the whole."""

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.init import orthogonal_

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from torch_models import Holder, drawn, refused

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def made(build, **options):
    return st.materialize(st.deferred(build), 0, **options)


def linear():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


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
    with refused(layer, "'weight' by the fans of a shard.*init_fn"):
        st.materialize(layer, 0)
    cured = st.materialize(
        st.deferred(shard), 0, init_fn=lambda layer: nn.init.xavier_uniform_(layer.weight)
    )
    bound = (6 / 16) ** 0.5
    assert_same_bits(cured.weight, drawn("weight", si.Uniform(-bound, bound), (8, 8))[4:])
    layer.weight = nn.Parameter(layer.weight * 2)
    with pytest.raises(ValueError, match="'weight' takes the place of a shard"):
        st.plan(layer)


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


@pytest.mark.parametrize("is_cloned", [False, True])
def test_a_sharded_copy_whose_original_is_drawn_again_is_refused_unless_it_is_cloned(is_cloned):
    with fake_mesh(1, 2) as mesh, torch.no_grad():
        model = st.deferred(lambda: Holder(a=torch.randn(8, 8)))
        source = model.a.clone() if is_cloned else model.a
        model.b = nn.Parameter(distribute_tensor(source, mesh, [Shard(0)]))
        model.a.normal_()
        if is_cloned:
            st.materialize(model, 0)
            assert not torch.equal(model.a[4:], model.b.to_local())
        else:
            with refused(model, "'b' is a moved or sharded copy .* 'a' had.*clone"):
                st.materialize(model, 0)


def test_a_fill_of_a_dtensors_gathered_slice_is_refused_and_works_in_init_fn():
    def fill(layer):
        st.normal_(layer.weight[2:6], key=0)

    with fake_mesh(0, 2) as mesh:
        layer = fully_shard(nn.Linear(8, 8), mesh=mesh)
        with refused(layer, "is a gathered copy.*init_fn"):
            fill(layer)
        st.xavier_uniform_(layer.weight.data[:, 2:6], key=0)
        cured = st.materialize(
            fully_shard(st.deferred(nn.Linear, 8, 8), mesh=mesh), 0, init_fn=fill
        )
        assert_same_bits(cured.weight.to_local()[2:], si.generate(0, si.Normal(), (4, 8))[:2])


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


def test_init_fn_that_unties_sharded_tensors_is_refused():
    def tied():
        model = linear()
        model[1].weight = model[0].weight
        return model

    def untie(model):
        model[0].weight = nn.Parameter(model[0].weight * 2)
        return model

    with fake_mesh(0, 2) as mesh:
        model = fully_shard(st.deferred(tied), mesh=mesh)
        with refused(model, "the tie of the sharded '0.weight'.*before sharding"):
            st.materialize(model, 0, init_fn=lambda m: m is model and untie(m))
        cured = st.materialize(fully_shard(untie(st.deferred(tied)), mesh=mesh), 0)
        for layer, expected in zip(cured, untie(made(tied)), strict=True):
            assert_same_bits(layer.weight.to_local(), expected.weight[:4])


def test_orthogonal_that_was_imported_by_name_is_not_skipped_on_a_dtensor():
    def initialize(layer):
        orthogonal_(layer.weight)
        return layer

    def sharded(layer):
        return fully_shard(layer, mesh=mesh)

    with fake_mesh(1, 2) as mesh:
        layer = initialize(sharded(st.deferred(nn.Linear, 8, 8)))
        with refused(layer, "'weight' was edited after sharding.*before sharding, or in init_fn"):
            st.materialize(layer, 0)
        before = st.materialize(sharded(initialize(st.deferred(nn.Linear, 8, 8))), 0)
        for cured in (before, st.materialize(layer, 0, init_fn=initialize)):
            rows = cured.weight.to_local()
            torch.testing.assert_close(rows @ rows.T, torch.eye(4))
