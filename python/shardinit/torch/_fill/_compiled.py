"""A fill as an operator, which `torch.compile` can put in a graph."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch

import shardinit
from shardinit import Algorithm, Distribution, Key, VarianceScaling, _distributions
from shardinit.torch._compat import _modes
from shardinit.torch._fill import _kernels
from shardinit.torch._sharding import _lost_splits, _shards
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._shards import Part, Shard


def fill(tensor: torch.Tensor, key: Key, dist: Distribution, algorithm: Algorithm) -> None:
    """The compiler traces this, so all that it passes on is numbers and strings."""
    if isinstance(dist, VarianceScaling):
        names, numbers = f"VarianceScaling {dist.mode} {dist.distribution}", [dist.scale]
        given = (dist.in_axis, dist.out_axis, dist.batch_axis)
        axes = [list(axis) if isinstance(axis, Sequence) else [axis] for axis in given]
    else:
        names, axes = type(dist).__name__, []
        numbers = [getattr(dist, field.name) for field in dataclasses.fields(dist)]

    shard = _shards.shard_of(tensor)
    lists = [list(key.words), *axes]
    if shard is not None:
        lists.append(list(shard.global_shape))
        for part in shard.parts:
            for shape, strides, offset in part:
                lists += [list(shape), list(strides), [offset]]
    integers = [number for entries in lists for number in (len(entries), *entries)]
    with torch.no_grad():
        _fill(_shards.local_of(tensor), names, numbers, integers, algorithm)


def _split(integers: list[int]) -> list[tuple[int, ...]]:
    """An operator takes no lists of lists, so each list comes after its length."""
    lists, start = [], 0
    while start < len(integers):
        stop = start + 1 + integers[start]
        lists.append(tuple(integers[start + 1 : stop]))
        start = stop
    return lists


def _shard_from(lists: list[tuple[int, ...]], local_shape: tuple[int, ...]) -> Shard:
    """The global shape comes first, and then two layouts for each part, in three lists each."""
    if not lists:
        return Shard.whole(local_shape)
    layouts = []
    for start in range(1, len(lists), 3):
        shape, strides, (offset,) = lists[start : start + 3]
        layouts.append(Layout(shape, strides, offset))
    parts = (Part(layouts[i], layouts[i + 1]) for i in range(0, len(layouts), 2))
    return Shard(lists[0], local_shape, tuple(parts))


@torch.library.custom_op("shardinit::fill_", mutates_args=["out"])
def _fill(
    out: torch.Tensor, names: str, numbers: list[float], integers: list[int], algorithm: str
) -> None:
    kind, *choices = names.split()
    words, *lists = _split(integers)
    axis_count = 3 if kind == "VarianceScaling" else 0
    axes, shard_lists = lists[:axis_count], lists[axis_count:]
    dist = getattr(shardinit, kind)(*numbers, *choices, *axes)
    if not shard_lists:  # The compiler sees a mark on the object, but none on its storage.
        _lost_splits.refuse_if_lost(out, dist)
    shard = _shard_from(shard_lists, tuple(out.shape))
    chosen: Any = algorithm
    _kernels.check(dist, shard.global_shape, out.dtype, chosen)
    for piece, index in _shards.pieces(out, shard):
        _kernels.fill(piece, index, shard.global_shape, Key((words[0], words[1])), dist, chosen)


# Keys and distributions call the extension, which the compiler cannot trace.


@_modes.traced_in_place_of(_distributions.validate)
def _skip_validation(fields: tuple[Any, ...]) -> None:
    """The operator makes the distribution again, and so validates it."""


@_modes.traced_in_place_of(Key.fold_in)
def _traced_fold_in(key: Key, data: Any) -> Key:
    # `operator.index` has the compiler specialize on a number that it had made symbolic.
    words = operator.index(key.words[0]), operator.index(key.words[1])
    return Key(_child_words(words, data if isinstance(data, str) else operator.index(data)))


@_modes.constant_while_compiling
def _child_words(words: tuple[int, int], data: int | str) -> tuple[int, int]:
    return Key(words).fold_in(data).words
