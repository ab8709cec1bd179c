"""A stacked leaf as blocks of layers that have one rule. Any other leaf is one block."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from shardinit import Algorithm, Bits, Constant, Distribution
from shardinit._distributions import integer_constant
from shardinit.jax._leaf import Leaf, Source
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import Filling

Part = TypeVar("Part")


class Block(NamedTuple):
    """Neighbouring layers of a leaf that have one source."""

    layers: tuple[range, ...]  # along each axis that counts them
    source: Source

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(numbers.start, numbers.stop) for numbers in self.layers)


def blocks_of(leaf: Leaf) -> list[Block]:
    """Runs along the first axis of layers that are alike, each cut likewise along the next."""
    table = np.empty(len(leaf.sources), object)
    table[:] = leaf.sources

    def cut(part: Any, outer: tuple[range, ...]) -> Iterator[Block]:
        if len(outer) == len(leaf.layer_axes):
            yield Block(outer, part)
            return
        for _, run in itertools.groupby(range(len(part)), lambda i: np.ravel(part[i]).tolist()):
            numbers = list(run)
            yield from cut(part[numbers[0]], (*outer, range(numbers[0], numbers[-1] + 1)))

    return list(cut(table.reshape(leaf.layer_counts)[()], ()))


def joined(
    blocks: Sequence[Block],
    make: Callable[[Block], Part],
    concatenate: Callable[[list[Part], int], Part],
    axis: int = 0,
) -> Part:
    """What `make` gives for each block, put together along the leading axes."""
    if len(blocks) == 1:
        return make(blocks[0])
    runs = itertools.groupby(blocks, lambda block: block.layers[axis])
    return concatenate([joined(list(run), make, concatenate, axis + 1) for _, run in runs], axis)


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return jnp.issubdtype(dtype, np.integer) or dtype.kind == "b"


def integer_value(source: Source, dtype: np.dtype[Any]) -> int | None:
    """The value of a constant in an integer or Boolean dtype, which the kernels do not write."""
    if _is_integer(dtype) and isinstance(source, Constant):
        return integer_constant(source, dtype.name)
    return None


def filling_of(
    block: Block, shape: tuple[int, ...], dtype: np.dtype[Any], algorithm: Algorithm
) -> Filling:
    """Each layer is a draw of its own, so it has its own fans."""
    assert isinstance(block.source, Distribution)
    if _is_integer(dtype) and not isinstance(block.source, Bits):
        raise TypeError(
            f"{block.source} gives no {dtype} values: give it a Constant, or an initializer such "
            "as lambda key, shape, dtype: jax.random.randint(key, shape, -8, 8, dtype)"
        )
    counts = tuple(map(len, block.layers))
    spec = FillSpec.of(block.source, shape, dtype, algorithm)
    if spec.is_constant:
        return Filling.of(dataclasses.replace(spec, shape=(*counts, *spec.shape)))
    return Filling.of(spec, counts)
