"""A fill as an operator, which `torch.compile` can put in a graph."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch

import shardinit
from shardinit import Algorithm, Distribution, Key, VarianceScaling, _core
from shardinit.torch import _compat, _kernels, _shards
from shardinit.torch._layouts import Layout
from shardinit.torch._shards import Part, Shard


def fill(tensor: torch.Tensor, key: Key, dist: Distribution, algorithm: Algorithm) -> None:
    """The compiler traces this, so all that it passes on is numbers and strings."""
    if isinstance(dist, VarianceScaling):
        names, numbers = f"VarianceScaling {dist.mode} {dist.distribution}", [dist.scale]
        given = (dist.in_axis, dist.out_axis, dist.batch_axis)
        axes = [list(each) if isinstance(each, Sequence) else [each] for each in given]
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
    integers = [each for entries in lists for each in (len(entries), *entries)]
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


@torch.library.custom_op("shardinit::fill_", mutates_args=["out"])
def _fill(
    out: torch.Tensor, names: str, numbers: list[float], integers: list[int], algorithm: str
) -> None:
    kind, *choices = names.split()
    words, *lists = _split(integers)
    axes, lists = (lists[:3], lists[3:]) if choices else ([], lists)
    dist = getattr(shardinit, kind)(*numbers, *choices, *axes)
    shard = Shard.whole(tuple(out.shape))
    if lists:
        fields = zip(lists[1::3], lists[2::3], lists[3::3], strict=True)
        layouts = [Layout(shape, strides, offset) for shape, strides, (offset,) in fields]
        shard = Shard(lists[0], tuple(out.shape), tuple(map(Part, layouts[::2], layouts[1::2])))
    chosen: Any = algorithm
    _kernels.check(dist, shard.global_shape, out.dtype, chosen)
    for piece, index in _shards.pieces(out, shard):
        _kernels.fill(piece, index, shard.global_shape, Key((words[0], words[1])), dist, chosen)


def _make_traceable() -> None:
    """Keys and distributions call the extension, which the compiler cannot trace."""
    validate = _core.validate
    fold_in_name = _compat.constant_while_compiling(_core.fold_in_name)
    fold_in_number = _compat.constant_while_compiling(_core.fold_in_number)

    def validate_unless_traced(fields: tuple[Any, ...], /) -> None:
        if not torch.compiler.is_dynamo_compiling():  # The operator makes the distribution again.
            validate(fields)

    def with_fixed_words(fold_in: Any) -> Any:
        """`operator.index` has the compiler specialize on a number that it had made symbolic."""

        def fold(words: tuple[int, int], data: Any, /) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                return fold_in(words, data)
            fixed = data if isinstance(data, bytes) else operator.index(data)
            return fold_in((operator.index(words[0]), operator.index(words[1])), fixed)

        return fold

    _core.validate = validate_unless_traced
    _core.fold_in_name = with_fixed_words(fold_in_name)
    _core.fold_in_number = with_fixed_words(fold_in_number)


_make_traceable()
