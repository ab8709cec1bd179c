"""Computes a recipe's values for one shard, in place and on the shard's device."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import torch

from shardinit import Algorithm, Bits, Key
from shardinit._finish import Finish
from shardinit.torch._fill import _kernels
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk, row_major
from shardinit.torch._sharding._shards import Shard, at, layout_of
from shardinit.torch._tape import _accelerators, _folding, _recipe
from shardinit.torch._tape._accelerators import CPU
from shardinit.torch._tape._arithmetic import Tail
from shardinit.torch._tape._computation import Shared as Shared
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import (
    Copy,
    Draw,
    Fill,
    Label,
    Moment,
    Random,
    Step,
    Values,
)

_BITS = Bits()


class Keys(NamedTuple):
    """All that turns a random step into numbers."""

    of_label: Callable[[Label], Key]
    algorithm: Algorithm
    shard: Shard | None = None
    """Set if the recipe was recorded on a shard alone: its draws then get the global indices."""
    global_draws: Container[Random] = ()
    """But for these, which were drawn into the whole before the shard was cut from it."""

    def shard_for(self, step: Random) -> Shard | None:
        return None if step in self.global_draws else self.shard

    def of(self, step: Random) -> Key:
        if step.key is not None:
            return step.key
        assert step.label is not None
        return self.of_label(step.label)


def _no_label(label: Label) -> Key:
    raise AssertionError(f"{label.name!r} has no key yet")


OWN_KEYS = Keys(_no_label, "philox")
"""For steps that each have a key of their own."""


def write(
    recipe: Recipe,
    pieces: Sequence[tuple[torch.Tensor, Layout]],
    keys: Keys,
    shared: Shared | None = None,
    following: Recipe | None = None,
) -> bool:
    """Fills each tensor with the recipe's values at its row-major indices. Returns whether any has
    become NaN or infinite in float8."""
    replay = Replay(keys)
    if not pieces or write_directly(recipe, pieces, replay):
        return False
    return (shared or Shared([recipe])).write(recipe, pieces, replay, following)


def values(recipe: Recipe, keys: Keys) -> torch.Tensor:
    """All of the recipe's values, on the CPU."""
    out = torch.empty(recipe.view.layout.shape, dtype=recipe.view.dtype)
    write(recipe, [(out, row_major(recipe.view.layout.shape))] if out.numel() else [], keys)
    return out


def write_directly(
    recipe: Recipe, pieces: Sequence[tuple[torch.Tensor, Layout]], replay: "Replay"
) -> bool:
    """The short way, for a tensor that is one draw or one constant, perhaps cast, as most are."""
    casts: tuple[torch.dtype, ...] = ()
    if len(recipe.steps) > 1 and isinstance(recipe.steps[-1], Copy):
        original, casts = _recipe.before_casts(Moment(recipe.view, recipe.time))
        recipe = recipe if original.time == recipe.time else Recipe(*original)
    if len(recipe.steps) != 1 or recipe.steps[0].writes[0] != recipe.view:
        return False
    dtype = casts[-1] if casts else recipe.view.dtype
    return all(
        out.dtype == dtype and replay.write_directly(recipe.steps[0], casts, out, index)
        for out, index in pieces
    )


class Replay:
    """Gives random steps their numbers. `write_directly` leaves its draws to the batch, if any."""

    def __init__(self, keys: Keys, batch: _kernels.Batch | None = None) -> None:
        self._keys, self._batch = keys, batch

    def write_directly(
        self, step: Step, casts: tuple[torch.dtype, ...], out: torch.Tensor, index: Layout
    ) -> bool:
        """Tries to do a step that writes all of a tensor in one call, and says if it could."""
        (view,) = step.writes
        if isinstance(step, Fill) and out.is_cpu and not casts:
            out.fill_(step.value)
            return True
        if isinstance(step, Fill) and not (casts and out.itemsize == 1):  # It might overflow.
            value = torch.empty(1, dtype=view.dtype, device=CPU).fill_(step.value)
            _accelerators.fill(out, functools.reduce(torch.Tensor.to, casts, value))
            return True
        if not isinstance(step, Draw) or self._keys.shard is not None:
            return False
        shape = view.layout.shape
        if step.numbering != (view.layout, row_major(shape), shape):
            return False
        finish, rest = self.fold(step, casts) if casts else (None, ())
        if not rest:
            key, algorithm = self._keys.of(step), step.algorithm or self._keys.algorithm
            _kernels.fill(out, index, shape, key, step.dist, algorithm, finish, self._batch)
        return not rest

    def apply(self, step: Step, walk: Walk, out: torch.Tensor) -> None:
        """For a step that reads nothing, and memory on the CPU."""
        if isinstance(step, Draw):
            return self.draw(step, walk, out)
        assert isinstance(step, Values)
        frame = step.writes[0].layout
        for held, positions in _layouts.translate(walk, frame, layout_of(step.values)):
            at(out, positions).copy_(at(step.values, held))

    def seed(self, step: Random) -> int:
        high, low = self._key_apart(step).words
        return high << 32 | low

    def _key_apart(self, step: Random) -> Key:
        """For a step without global indices, which must not give all shards the same values."""
        key, shard = self._keys.of(step), self._keys.shard_for(step)
        if shard is not None and step.writes[0].layout.shape != shard.global_shape:
            return key.fold_in(str([part.index for part in shard.parts]))
        return key

    def words(self, step: Random, indices: Layout) -> torch.Tensor:
        """For a sampler, at these row-major indices of the view that it writes."""
        out = torch.empty(indices.shape, dtype=torch.uint32, device=CPU)
        key, shape = self._keys.of(step), step.writes[0].layout.shape
        walks: list[Walk] = [(indices, layout_of(out))]
        if (shard := self._keys.shard_for(step)) is not None and shape == shard.local_shape:
            shape, walks = shard.global_shape, _in_the_whole(walks, shard)
        else:
            key = self._key_apart(step)
        for part, positions in walks:
            _kernels.fill(at(out, positions), part, shape, key, _BITS, "philox")
        return out

    def fold(self, step: Draw, tail: Tail) -> tuple[Finish | None, Tail]:
        """As much of the tail as the draw's kernel can do, and the rest."""
        algorithm = step.algorithm or self._keys.algorithm
        return _folding.fold(step.dist, self._shape_of(step), step.writes[0].dtype, algorithm, tail)

    def draw(
        self,
        step: Draw,
        walk: Walk,
        out: torch.Tensor,
        finish: Finish | None = None,
        most: float = math.inf,
    ) -> None:
        """`most` is as for `divide`."""
        assert step.numbering is not None
        frame, index, recorded_shape = step.numbering
        walks = _layouts.translate(walk, frame, index, most)
        shape, shard = self._shape_of(step), self._keys.shard
        if shard is not None and shape != recorded_shape:
            walks = _in_the_whole(walks, shard)
        key, algorithm = self._keys.of(step), step.algorithm or self._keys.algorithm
        for indices, positions in walks:
            _kernels.fill(at(out, positions), indices, shape, key, step.dist, algorithm, finish)

    def _shape_of(self, step: Draw) -> tuple[int, ...]:
        assert step.numbering is not None
        shard = self._keys.shard_for(step)
        return step.numbering.shape if shard is None else shard.global_shape


def _in_the_whole(walks: Iterable[Walk], shard: Shard) -> list[Walk]:
    """From row-major indices in the shard to those in the global tensor."""
    return [
        moved
        for walk in walks
        for part in shard.parts
        for moved in _layouts.translate(walk, part.local, part.index)
    ]
