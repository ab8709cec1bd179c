"""Plain tensors that are shards. ./dev stacks tries the real Megatron-Core and DeepSpeed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_rank
from torch_models import Holder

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
    whole = st.materialize(nn.Linear(8, 24, device="meta"), 0, **options)
    layer = st.materialize(make(), 0, **options)
    assert_same_bits(layer.weight, gated(whole.weight))
    assert_same_bits(layer.bias, gated(whole.bias))


def test_a_constructor_that_used_a_shards_fans_is_reported():
    layer = st.deferred(nn.Linear, 4, 24)
    st.mark_shard(layer.weight, (24, 8), (slice(None), slice(4)))
    with pytest.warns(UserWarning, match="scaled 'weight', 'bias' by the fans of a shard"):
        st.plan(layer)
    st.materialize(layer, 0, init_fn=nn.Linear.reset_parameters)
    whole = st.materialize(nn.Linear(8, 24, device="meta"), 0)
    assert_same_bits(layer.weight, whole.weight[:, :4].contiguous())
    assert_same_bits(layer.bias, whole.bias)


def tensor_parallel(**attributes):
    layer = Holder(weight=torch.empty(12, 8))
    vars(layer.weight).update(tensor_model_parallel=True, partition_dim=0, partition_stride=2)
    vars(layer).update(attributes)
    return layer


def test_megatrons_attributes_give_the_split_or_an_error_that_says_how_to_mark_it():
    rules = {"*": si.Normal()}
    expected = gated(st.materialize(Holder(weight=torch.empty(24, 8)), 0, rules).weight)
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
    whole = st.materialize(nn.Linear(3, 3, bias=False), 0).weight.flatten()
    with fake_rank(rank, 4):
        layer, partition = nn.Linear(3, 3, bias=False), torch.zeros(3)
        layer.weight.data, partition.ds_numel = torch.empty(0), 3
        vars(layer.weight).update(ds_tensor=partition, ds_shape=(3, 3), ds_process_group=None)
        st.materialize(layer, 0)
    assert_same_bits(partition, torch.cat([whole, torch.zeros(3)]).chunk(4)[rank])
