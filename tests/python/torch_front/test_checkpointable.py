"""Plain tensors that say which shard they are by the fields of `CheckpointableTensor`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from torch_models import Holder, drawn, refused

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")
WHOLE, PADDING = (8, 6), 9.0

# The local shape, and each block's global offsets, local offsets and sizes.
LAYOUTS = {
    "rows": ((4, 6), [((4, 0), (0, 0), (4, 6))]),
    "columns": ((8, 2), [((0, 3), (0, 0), (8, 2))]),
    "two blocks": ((4, 6), [((2, 0), (0, 0), (2, 6)), ((6, 0), (2, 0), (2, 6))]),
    "swapped blocks": ((4, 6), [((6, 0), (0, 0), (2, 6)), ((2, 0), (2, 0), (2, 6))]),
    "tiles": ((2, 5), [((0, 0), (0, 0), (2, 2)), ((5, 3), (0, 2), (2, 3))]),
    "padding": ((5, 7), [((5, 0), (1, 0), (3, 6))]),
    "an empty block": ((2, 6), [((8, 0), (0, 0), (0, 6))]),
    "no block": ((2, 6), []),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def described(tensor, layout, **fields):
    blocks = LAYOUTS[layout][1]
    tensor.global_shape = WHOLE
    for number, name in enumerate(["global_offsets", "local_offsets", "local_sizes"]):
        setattr(tensor, name, tuple(block[number] for block in blocks))
    vars(tensor).update(fields)
    return tensor


def padded(layout):
    return torch.full(LAYOUTS[layout][0], PADDING)


def at(offsets, sizes):
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def part_of(whole, layout, padding):
    part = torch.full(LAYOUTS[layout][0], padding)
    for start, local_start, sizes in LAYOUTS[layout][1]:
        part[at(local_start, sizes)] = whole[at(start, sizes)]
    return part


@each_layout
def test_a_fill_writes_the_blocks_with_the_global_fans_and_spares_the_padding(layout):
    whole = st.xavier_uniform_(torch.empty(WHOLE), key=1)
    shard = st.xavier_uniform_(described(padded(layout), layout), key=1)
    assert_same_bits(shard, part_of(whole, layout, PADDING))


def with_chunks(tensor, layout):
    """An alias that names the same blocks to a PyTorch which does not read those fields yet."""
    parts = {start: tensor[at(local, sizes)] for start, local, sizes in LAYOUTS[layout][1]}
    chunks = [dcp.ChunkStorageMetadata(torch.Size(start), parts[start].shape) for start in parts]
    alias = tensor.detach()
    alias.size = lambda: torch.Size(WHOLE)
    alias.__create_chunk_list__ = lambda: chunks
    alias.__get_tensor_shard__ = lambda index: parts[tuple(index.offset)]
    return alias


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("layout", ["swapped blocks", "tiles", "padding"])
def test_a_fill_equals_what_pytorch_loads_from_a_checkpoint_of_the_whole(layout, tmp_path):
    dcp.save({"w": st.normal_(torch.empty(WHOLE), key=1)}, checkpoint_id=tmp_path, no_dist=True)
    loaded = described(padded(layout), layout)
    target = loaded if hasattr(dcp, "CheckpointableTensor") else with_chunks(loaded, layout)
    dcp.load({"w": target}, checkpoint_id=tmp_path, no_dist=True)
    assert_same_bits(st.normal_(described(padded(layout), layout), key=1), loaded)


def holder(layout):
    return Holder(weight=torch.randn(LAYOUTS[layout][0]))


def describing(model, layout, **fields):
    described(model.weight, layout, **fields)
    return model


ROUTES = {
    "in build": lambda layout: st.deferred(lambda: describing(holder(layout), layout)),
    "in plain code": lambda layout: describing(st.deferred(holder, layout), layout),
}
SOURCES = {
    "the recording": {},
    "a rule": {"rules": {"weight": si.Normal()}},
    "init_fn": {"init_fn": lambda model: nn.init.normal_(model.weight)},
}


@each_layout
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("route", ROUTES)
def test_materialize_writes_the_blocks_and_keeps_the_fields(route, source, layout):
    weight = st.materialize(ROUTES[route](layout), 0, **SOURCES[source]).weight
    assert_same_bits(weight, part_of(drawn("weight", si.Normal(), WHOLE), layout, 0.0))
    assert weight.global_shape == WHOLE and len(weight.local_sizes) == len(LAYOUTS[layout][1])


BAD_FIELDS = {
    "past the global end": ({"global_offsets": ((5, 0),)}, r"\(5, 0\) is outside \(8, 6\)"),
    "past the local end": ({"local_offsets": ((1, 0),)}, r"\(1, 0\) is outside \(4, 6\)"),
    "a negative offset": ({"global_offsets": ((-1, 0),)}, r"\(-1, 0\) is outside"),
    "a negative size": ({"local_sizes": ((-1, 6),)}, r"local_sizes \(-1, 6\)"),
    "too few dimensions": ({"global_offsets": ((4,),)}, r"offsets \(4,\)"),
    "too many blocks": ({"local_sizes": ((2, 6), (2, 6))}, "a tuple for every block"),
    "no list of blocks": (
        {"global_offsets": (4, 0), "local_offsets": (0, 0), "local_sizes": (4, 6)},
        "offsets",
    ),
}


@pytest.mark.parametrize("case", BAD_FIELDS)
def test_fields_that_do_not_fit_are_refused_before_anything_is_written(case):
    fields, words = BAD_FIELDS[case]
    shard = described(padded("rows"), "rows", **fields)
    with pytest.raises((ValueError, TypeError), match=words):
        st.normal_(shard, key=1)
    assert shard.eq(PADDING).all()
    model = describing(st.deferred(holder, "rows"), "rows", **fields)
    with refused(model, f"'weight'.*{words}", (ValueError, TypeError)):
        st.materialize(model, 0)


def test_a_constructor_that_used_the_shards_fans_is_refused_and_init_fn_has_the_wholes():
    layer = describing(st.deferred(nn.Linear, 2, 8, bias=False), "columns")
    with refused(layer, "'weight' by the fans of a shard.*init_fn"):
        st.materialize(layer, 0)
    st.materialize(layer, 0, init_fn=nn.Linear.reset_parameters)
    whole = st.materialize(st.deferred(nn.Linear, 6, 8, bias=False), 0)
    assert_same_bits(layer.weight, part_of(whole.weight.detach(), "columns", 0.0))
