"""Plain tensors that are shards. ./dev stacks tries the real Megatron-Core and DeepSpeed."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_rank
from torch_models import Holder, drawn, refused

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
GATED = [slice(0, 6), slice(12, 18)]


def gated(whole):
    return torch.cat([whole[rows] for rows in GATED])


@pytest.mark.parametrize(
    ("index", "select"),
    [
        ((GATED, slice(None)), gated),
        ([GATED], gated),
        (slice(4, 9), lambda whole: whole[4:9]),
        ((slice(None), slice(-6, None, 2)), lambda whole: whole[:, -6::2]),
        (13, lambda whole: whole.flatten()[13:100]),
        (16, lambda whole: whole[2:5]),
        (slice(0, 0), lambda whole: whole[:0]),
    ],
)
def test_a_marked_tensor_gets_its_part_with_the_global_fans(index, select):
    expected = select(st.xavier_uniform_(torch.empty(24, 8), key=1)).contiguous()
    shard = st.mark_shard(torch.empty(expected.shape), (24, 8), index)
    assert_same_bits(st.xavier_uniform_(shard, key=1), expected)
    assert_same_bits(st.xavier_uniform_(shard.zero_().data, key=1), expected)


@pytest.mark.parametrize(
    ("error", "words", "index"),
    [
        (ValueError, r"selects shape \(6, 8\) .* has shape \(12, 8\)", slice(6)),
        (ValueError, "more entries", (GATED, slice(None), slice(None))),
        (ValueError, "outside global shape", 97),
        (ValueError, "must rise", slice(11, None, -1)),
        (TypeError, "a slice or a list of slices", (0, 0)),
    ],
)
def test_an_index_that_does_not_fit_is_refused(error, words, index):
    with pytest.raises(error, match=words):
        st.mark_shard(torch.empty(12, 8), (24, 8), index)


def marked(layer):
    st.mark_shard(layer.weight, (24, 8), [GATED]), st.mark_shard(layer.bias, (24,), [GATED])
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: marked(nn.Linear(8, 12)),
        lambda: marked(nn.Linear(8, 12, device="meta")),
        lambda: marked(st.deferred(nn.Linear, 8, 12)),
        lambda: st.deferred(lambda: marked(nn.Linear(8, 12))),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rules": {"*": si.Normal()}},
        {"init_fn": lambda layer: nn.init.xavier_normal_(layer.weight)},
    ],
)
def test_materialize_gives_a_marked_layer_its_rows_of_the_unsplit_one(make, options):
    whole = st.materialize(st.deferred(nn.Linear, 8, 24), 0, **options)
    layer = st.materialize(make(), 0, only_missing=False, reset_parameters=True, **options)
    assert_same_bits(layer.weight, gated(whole.weight))
    assert_same_bits(layer.bias, gated(whole.bias))


def test_a_constructor_that_used_a_shards_fans_is_refused_and_init_fn_has_the_wholes():
    layer = st.deferred(nn.Linear, 4, 24)
    st.mark_shard(layer.weight, (24, 8), (slice(None), slice(4)))
    with refused(layer, "scaled 'weight', 'bias' by the fans of a shard.*init_fn"):
        st.materialize(layer, 0)
    st.materialize(layer, 0, init_fn=nn.Linear.reset_parameters)
    whole = st.materialize(st.deferred(nn.Linear, 8, 24), 0)
    assert_same_bits(layer.weight, whole.weight[:, :4].contiguous())
    assert_same_bits(layer.bias, whole.bias)


def tensor_parallel(device="meta", **attributes):
    layer = Holder(weight=torch.zeros(12, 8, device=device))
    vars(layer.weight).update(tensor_model_parallel=True, partition_dim=0, partition_stride=2)
    vars(layer).update(attributes)
    return layer


def test_megatrons_attributes_give_the_split_or_an_error_that_says_how_to_mark_it():
    rules = {"*": si.Normal()}
    expected = gated(drawn("weight", si.Normal(), (24, 8)))
    with fake_rank(0, 2):
        assert_same_bits(
            st.materialize(tensor_parallel(tp_group=dist.group.WORLD), 0, rules).weight, expected
        )
        layer = tensor_parallel()
        with pytest.raises(ValueError, match=r"'weight'.*process group is not known.*mark_shard"):
            st.materialize(layer, 0, rules)
        st.mark_shard(layer.weight, (24, 8), [GATED])
        assert_same_bits(st.materialize(layer, 0, rules).weight, expected)


@pytest.mark.parametrize("rank", range(4))
def test_a_zero_partition_is_filled_up_to_its_padding(rank):
    whole = st.materialize(st.deferred(nn.Linear, 3, 3, bias=False), 0).weight.flatten()
    with fake_rank(rank, 4):
        layer, partition = nn.Linear(3, 3, bias=False), torch.zeros(3)
        layer.weight.data, partition.ds_numel = torch.empty(0), 3
        vars(layer.weight).update(ds_tensor=partition, ds_shape=(3, 3), ds_process_group=None)
        with pytest.raises(ValueError, match=r"'weight' are not on meta.*only_missing=False"):
            st.materialize(layer, 0)
        assert not partition.any()
        st.materialize(layer, 0, only_missing=False, reset_parameters=True)
    assert_same_bits(partition, torch.cat([whole, torch.zeros(3)]).chunk(4)[rank])


@pytest.mark.parametrize("rank", range(4))
def test_each_group_of_mics_holds_all_partitions(rank):
    whole = st.materialize(st.deferred(nn.Linear, 3, 2, bias=False), 0).weight.flatten()
    with fake_rank(rank, 4):
        group, _ = dist.new_subgroups(2)
        layer, partition = nn.Linear(3, 2, bias=False), torch.zeros(3)
        layer.weight.data, partition.ds_numel = torch.empty(0), 3
        vars(layer.weight).update(ds_tensor=partition, ds_shape=(2, 3), ds_process_group=None)
        layer.weight.comm = SimpleNamespace(param_shard_group=group)
        st.materialize(layer, 0, only_missing=False, reset_parameters=True)
    assert_same_bits(partition, whole.chunk(2)[rank % 2])


@pytest.mark.parametrize("view", [lambda w: w[:6], lambda w: w.data[:, 1], lambda w: w.T])
def test_a_random_fill_of_a_view_of_a_marked_tensor_is_refused(view):
    def build():
        layer = marked(nn.Linear(8, 12))
        st.normal_(view(layer.weight), key=1)
        return layer

    for run in (build, lambda: st.deferred(build)):
        with pytest.raises(ValueError, match=r"overlaps a marked shard of \(24, 8\).*mark_shard"):
            run()


def test_views_that_lose_no_split_are_filled():
    flat = torch.empty(200)
    shard = st.mark_shard(flat[:96].view(12, 8), (24, 8), [GATED])
    st.normal_(flat[96:], key=1)
    st.fill_(shard[:6], 1, si.Constant(0))
    st.normal_(st.mark_shard(shard[6:], (24, 8), GATED[1]), key=1)
    assert_same_bits(shard[6:], si.generate(1, si.Normal(), (24, 8))[GATED[1]])


def test_a_megatron_parameters_data_and_slices_are_refused(monkeypatch):
    state = SimpleNamespace(
        model_parallel_is_initialized=lambda: True,
        get_tensor_model_parallel_world_size=lambda: 2,
    )
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    weight = tensor_parallel("cpu").weight
    for alias in (weight.data, weight.detach(), weight.data[:6], weight[:6]):
        with pytest.raises(ValueError, match=r"Megatron tensor-parallel parameter.*mark_shard"):
            st.normal_(alias, key=1)
    assert not weight.any()
    gate = st.normal_(st.mark_shard(weight.data[:6], (24, 8), GATED[0]), key=1)
    assert_same_bits(gate, si.generate(1, si.Normal(), (24, 8))[GATED[0]])
    for whole in (torch.empty(4), torch.empty(4)[:2], nn.Linear(2, 2).weight[0]):
        st.normal_(whole, key=1)
    with fake_rank(0, 2):  # Here the code sees all of the weight.
        layer = tensor_parallel(tp_group=dist.group.WORLD)
        st.materialize(layer, 0, init_fn=lambda each: st.normal_(each.weight.data, key=1))
    assert_same_bits(layer.weight, gated(st.normal_(torch.empty(24, 8), key=1)))


def test_a_zero_parameters_empty_data_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.zero.partition_parameters", object())
    weight = nn.Linear(3, 3).weight
    weight.data = torch.empty(0)
    with pytest.raises(ValueError, match=r"ZeRO-3 parameter.*fill the parameter itself"):
        st.fill_(weight.data, 0, si.Constant(1))
    st.normal_(torch.empty(0), key=1)


def test_another_librarys_experts_are_not_taken_for_megatrons():
    def build(indices):
        layer = nn.ModuleDict({"experts": nn.ModuleDict({"2": nn.Linear(2, 2)})})
        layer.local_expert_indices = indices
        return layer

    expected = st.materialize(st.deferred(build, torch.arange(2, 4)), 0).experts["2"].weight
    default = si.Uniform(-(0.5**0.5), 0.5**0.5)
    assert_same_bits(expected, drawn("experts.2.weight", default, (2, 2)))
    layer = st.deferred(build, [2])
    with refused(layer, "'experts.2.weight' belongs to the experts.*an alias"):
        st.materialize(layer, 0)
    with refused(layer, "belongs to the experts"):
        st.materialize(layer, 0, prefix="moe")
    st.materialize(
        layer, 0, aliases={f"experts.2.{name}": f"experts.6.{name}" for name in ("weight", "bias")}
    )
    assert_same_bits(layer.experts["2"].weight, drawn("experts.6.weight", default, (2, 2)))


@pytest.mark.parametrize("total", [None, 2])
def test_unknown_experts_are_refused_on_the_first_rank_too(total):
    def build(count):
        layer = nn.ModuleDict({"experts": nn.ModuleList([nn.Linear(2, 2, bias=False)])})
        layer.local_expert_indices, layer.num_experts = [0], count
        return layer

    with fake_rank(0, 2):
        whole, layer = st.materialize(st.deferred(build, 1), 0), st.deferred(build, total)
        with refused(layer, "'experts.0.weight' belongs to the experts.*an alias"):
            st.materialize(layer, 0)
        st.materialize(layer, 0, aliases={"experts.0.weight": "experts.0.weight"})
    assert_same_bits(layer.experts[0].weight, whole.experts[0].weight)


@pytest.mark.parametrize("flag", ["primary_weights_in_fp8", "_with_quantized_weight"])
def test_transformer_engines_quantized_parameters_are_refused_by_name(flag):
    class Quantized(nn.Module):
        def __init__(self, device=None):
            super().__init__()
            setattr(self, flag, True)
            self.weight = nn.Parameter(torch.ones(2, 2, device=device))

    message = f"Quantized has {flag} set.*FP8 and FP4"
    with pytest.raises(NotImplementedError, match=message):
        st.deferred(Quantized)
    layer = Quantized("meta")
    with refused(layer, message, NotImplementedError):
        st.materialize(layer, 0, {"*": si.Normal()})

    # One that has its values is no obstacle to the rest of a model.
    model = nn.Sequential(Quantized(), st.deferred(nn.Linear, 2, 2))
    assert not st.materialize(model, 0, only_missing=True)[1].weight.is_meta


@pytest.mark.parametrize("option", ["fp8_param", "fp4_param"])
def test_megatrons_quantized_parameters_are_refused_on_a_stage_that_has_none(option):
    class Stage(nn.Linear):
        __module__ = "megatron.core.transformer"

        def __init__(self):
            super().__init__(2, 2)
            self.config = SimpleNamespace(**{option: True})

    with pytest.raises(NotImplementedError, match=f"Stage has {option} set"):
        st.deferred(Stage)
