"""Computes a recipe's values for one shard, in place and on the shard's device."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch

from shardinit import Algorithm, Bits, Key
from shardinit._finish import Finish
from shardinit.torch._fill import _kernels
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk, row_major
from shardinit.torch._sharding._shards import Shard, layout_of, part_at
from shardinit.torch._tape import _accelerators, _folding, _recipe, _samplers
from shardinit.torch._tape._accelerators import CPU
from shardinit.torch._tape._arithmetic import Tail
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._shared import Shared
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
    batch: _kernels.Batch | None = None,
) -> bool:
    """Fills each tensor with the recipe's values at its row-major indices. Returns whether any has
    become NaN or infinite in float8. A plain draw is left to the batch, if there is one."""
    replay = Replay(keys, batch)
    if not pieces or _write_directly(recipe, pieces, replay):
        return False
    return (shared or Shared([recipe])).write(recipe, pieces, replay, following)


def values(recipe: Recipe, keys: Keys) -> torch.Tensor:
    """All of the recipe's values, on the CPU."""
    out = torch.empty(recipe.view.layout.shape, dtype=recipe.view.dtype)
    write(recipe, [(out, row_major(recipe.view.layout.shape))] if out.numel() else [], keys)
    return out


def _write_directly(
    recipe: Recipe, pieces: Sequence[tuple[torch.Tensor, Layout]], replay: "Replay"
) -> bool:
    """The short way, for a tensor that is one draw or constant, perhaps cast, as most are."""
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
        shape = view.layout.shape
        if isinstance(step, Values) and out.is_cpu and not casts and index == row_major(shape):
            out.copy_(step.values)
            return True
        if not isinstance(step, Random) or self._keys.shard is not None:
            return False
        if step.numbering != (view.layout, row_major(shape), shape):
            return False
        if not isinstance(step, Draw):
            sampler = None if casts else _samplers.sampler_of(step)
            if not isinstance(sampler, _samplers.Integers):
                return False
            return sampler.fill(out, index, self._keys.of(step))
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
            part_at(out, positions).copy_(part_at(step.values, held))

    def seed(self, step: Random) -> int:
        """PyTorch's generator knows no global indices, so each shard needs a seed of its own."""
        key, shard = self._keys.of(step), self._keys.shard_for(step)
        if shard is not None and step.writes[0].layout.shape != shard.global_shape:
            key = key.fold_in(str([part.index for part in shard.parts]))
        return key.words[0] << 32 | key.words[1]

    def words(self, step: Random, positions: Layout) -> torch.Tensor:
        """For a sampler, at these positions of the view that it writes."""
        out = torch.empty(positions.shape, dtype=torch.uint32, device=CPU)
        key, shape = self._keys.of(step), self._shape_of(step)
        for indices, part in self._indices_of(step, (positions, layout_of(out))):
            _kernels.fill(part_at(out, part), indices, shape, key, _BITS, "philox")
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
        key, algorithm = self._keys.of(step), step.algorithm or self._keys.algorithm
        shape = self._shape_of(step)
        for indices, positions in self._indices_of(step, walk, most):
            _kernels.fill(
                part_at(out, positions), indices, shape, key, step.dist, algorithm, finish
            )

    def _indices_of(self, step: Random, walk: Walk, most: float = math.inf) -> list[Walk]:
        """The walk, moved from the step's positions to their global row-major indices."""
        assert step.numbering is not None
        frame, index, recorded_shape = step.numbering
        walks, shard = _layouts.translate(walk, frame, index, most), self._keys.shard
        if shard is None or self._shape_of(step) == recorded_shape:
            return walks
        return [
            moved
            for local in walks
            for part in shard.parts
            for moved in _layouts.translate(local, part.local, part.index)
        ]

    def _shape_of(self, step: Random) -> tuple[int, ...]:
        assert step.numbering is not None
        shard = self._keys.shard_for(step)
        return step.numbering.shape if shard is None else shard.global_shape
