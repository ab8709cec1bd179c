"""Computes a recipe's values for one shard, in place and on the shard's device."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import torch

from shardinit import Algorithm, Key
from shardinit._finish import Finish
from shardinit.torch._compat import _modes
from shardinit.torch._fill import _devices, _kernels, _pieces
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk, row_major
from shardinit.torch._sharding._shards import Shard, at, layout_of
from shardinit.torch._tape import _accelerators, _arena, _folding, _recipe, _whole
from shardinit.torch._tape._accelerators import CPU
from shardinit.torch._tape._arithmetic import Tail
from shardinit.torch._tape._parts import Parts, Results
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
    View,
    Write,
)
from shardinit.torch._tape._whole import Schedule

# PyTorch aligns memory so, and a library may choose its code by an operand's place within that.
_ALIGNMENT = 64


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


class Shared:
    """For recipes that have the same keys and are written one after another. Each leaves to the
    next the results of whole steps that both need."""

    def __init__(self, recipes: Iterable[Recipe]) -> None:
        self.live: set[Step] = set()
        for recipe in recipes:
            self.live.update(recipe.steps)
        self.results: Results = {}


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
    if not pieces or _write_directly(recipe, pieces, replay):
        return False

    shared = shared or Shared([recipe])
    results = shared.results
    schedule = Schedule(recipe, shared.live, set(results))
    kept: set[Step] = set()
    if following is not None and (schedule.whole or results):
        kept = Schedule(following, shared.live, {*results, *schedule.whole}).reused
    for step in results.keys() - schedule.reused - kept:
        del results[step]

    parts = Parts(schedule, replay, results)
    for step, freed in schedule.whole.items():
        spent = {old for old in freed if old not in kept}
        results[step] = _compute_whole(step, schedule, parts, replay, results, spent)
        for old in spent:
            del results[old]

    view = schedule.result.view
    whole = None
    if schedule.as_written is not None:
        whole = _arena.compute(schedule.as_written, replay).resolve_conj().resolve_neg()

    def compute(out: torch.Tensor, index: Layout) -> None:
        tail: Tail = () if out.dtype == view.dtype else (out.dtype,)
        walk, order = (index, layout_of(out)), row_major(view.layout.shape)
        if whole is not None:
            return parts.take(whole, order, walk, out, tail)
        for part in _layouts.translate(walk, order, view.layout):
            parts.evaluate(schedule.result, part, out, tail)

    for out, index in pieces:
        if out.is_cpu or _devices.is_nvidia(out.device):
            compute(out, index)
        else:  # We do not know how any other device rounds, or that its tensors have strides.
            _pieces.fill(out, index, compute)
    for step in results.keys() - kept:
        del results[step]
    return parts.has_overflowed


def values(recipe: Recipe, keys: Keys) -> torch.Tensor:
    """All of the recipe's values, on the CPU."""
    out = torch.empty(recipe.view.layout.shape, dtype=recipe.view.dtype)
    write(recipe, [(out, row_major(recipe.view.layout.shape))] if out.numel() else [], keys)
    return out


def _write_directly(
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


def _compute_whole(
    step: Step,
    schedule: Schedule,
    parts: Parts,
    replay: "Replay",
    results: Results,
    spent: Container[Step],
) -> dict[View, torch.Tensor]:
    """Computes all of one step. It may reuse the memory of the `spent` steps' results."""
    if schedule.is_divisible[step]:
        (view,) = step.writes
        tensor = _laid_out_as(view)
        parts.apply(Write(step, view), (view.layout, layout_of(tensor)), tensor)
        return {view: tensor}

    tensors: dict[View, torch.Tensor] = {}
    for view in _whole.operands_of(step):
        source = schedule.sole_source(step, view)
        if _whole.is_opaque(view):
            tensors[view] = _arena.compute(Recipe(view, step.time), replay)
        elif source is not None and (source in spent or view not in step.writes):
            tensors[view] = results[source][view]
        else:
            tensor = tensors[view] = _laid_out_as(view)
            walk = view.layout.without_repeats(), layout_of(tensor).without_repeats()
            if view.layout.count:
                parts.evaluate(Moment(view, step.time), walk, tensor)
    tensors |= {view: _laid_out_as(view) for view in step.writes if view not in tensors}
    with _modes.one_thread():
        _arena.run(step, tensors.__getitem__, replay)
    return {view: tensors[view] for view in step.writes}


def _laid_out_as(view: View) -> torch.Tensor:
    """Memory for the view alone. Its strides and alignment may decide the bits of a whole step."""
    layout = view.layout
    moved = layout._replace(offset=layout.offset % (_ALIGNMENT // view.dtype.itemsize))
    with torch.inference_mode(False):  # The next recipe may be written outside that mode.
        return at(
            torch.empty(moved.last + 1 if layout.count else 0, dtype=view.dtype, device=CPU), moved
        )


class Replay:
    """Gives random steps their numbers."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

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
        finish, rest = self.fold(step, casts)
        if not rest:
            algorithm = step.algorithm or self._keys.algorithm
            _kernels.fill(out, index, shape, self._keys.of(step), step.dist, algorithm, finish)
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
        key = self._keys.of(step)
        shard = self._keys.shard_for(step)
        if shard is not None and step.writes[0].layout.shape != shard.global_shape:
            key = key.fold_in(str([part.index for part in shard.parts]))
        return key.words[0] << 32 | key.words[1]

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
            walks = [
                moved
                for one in walks
                for part in shard.parts
                for moved in _layouts.translate(one, part.local, part.index)
            ]
        key, algorithm = self._keys.of(step), step.algorithm or self._keys.algorithm
        for indices, positions in walks:
            _kernels.fill(at(out, positions), indices, shape, key, step.dist, algorithm, finish)

    def _shape_of(self, step: Draw) -> tuple[int, ...]:
        assert step.numbering is not None
        shard = self._keys.shard_for(step)
        return step.numbering.shape if shard is None else shard.global_shape
