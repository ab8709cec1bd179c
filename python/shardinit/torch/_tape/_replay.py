"""Computes a recipe's values for one shard, in place and on the shard's device."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch

from shardinit import Algorithm, Key, Normal
from shardinit.torch._fill import _kernels
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk, row_major
from shardinit.torch._sharding._shards import Shard, at, layout_of
from shardinit.torch._tape import _operators, _recipe, _steps, _whole
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import (
    Call,
    Copy,
    Draw,
    Fill,
    Label,
    Moment,
    Random,
    Step,
    Values,
    View,
)

# Operands that need memory of their own are computed this many elements at a time.
_CHUNK = 2**19

# No normal of `philox` lies this far out.
_MOST_SIGMAS = 7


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


def write(recipe: Recipe, pieces: Sequence[tuple[torch.Tensor, Layout]], keys: Keys) -> None:
    """Fills each tensor with the recipe's values at its row-major indices."""
    if len(recipe.steps) > 1 and recipe.is_local:
        original = _recipe.before_copies(Moment(recipe.view, recipe.time))
        recipe = recipe if original.time == recipe.time else Recipe(*original)
    view = recipe.view
    order = row_major(view.layout.shape)
    if not recipe.is_local:
        whole = _whole.compute(recipe, Replay(keys)) if pieces else torch.empty(0)
        for out, index in pieces:
            walks = _layouts.translate((index, layout_of(out)), order, layout_of(whole))
            for source, positions in walks:
                at(out, positions).copy_(at(whole, source))
        return
    replay = Replay(keys)
    if len(recipe.steps) == 1 and recipe.steps[0].writes[0] == view:
        step = recipe.steps[0]
        if all(replay.write_directly(step, out, index) for out, index in pieces):
            return
    for out, index in pieces:
        for walk in _layouts.translate((index, layout_of(out)), order, view.layout):
            replay.evaluate(view, recipe.time, walk, out)


def values(recipe: Recipe, keys: Keys) -> torch.Tensor:
    """All of the recipe's values, on the CPU."""
    out = torch.empty(recipe.view.layout.shape, dtype=recipe.view.dtype)
    write(recipe, [(out, row_major(recipe.view.layout.shape))] if out.numel() else [], keys)
    return out


class Replay:
    """A walk's first layout says where to read, and its second where in `out` to write."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    def write_directly(self, step: Step, out: torch.Tensor, index: Layout) -> bool:
        """The short way, for a tensor that is one draw or one constant, as most are."""
        (view,) = step.writes
        if out.dtype != view.dtype and not self._can_cast(step, out.dtype):
            return False
        if isinstance(step, Fill):
            self._fill(step, out)
            return True
        if not isinstance(step, Draw) or self._keys.shard is not None:
            return False
        shape = view.layout.shape
        if step.numbering != (view.layout, row_major(shape), shape):
            return False
        algorithm = step.algorithm or self._keys.algorithm
        _kernels.fill(out, index, shape, self._keys.of(step), step.dist, algorithm)
        return True

    def evaluate(self, view: View, time: int, walk: Walk, out: torch.Tensor) -> None:
        source, destination = walk
        distinct = source.without_repeats()
        if distinct.shape != source.shape:
            for part in _layouts.chunks(walk, _CHUNK):
                values = self._operand(view, time, part[0], out.device)
                at(out, part[1]).copy_(values)
            return
        found, is_written = _steps.history(view.memory, time, walk)
        if out.dtype != view.dtype and not all(self._can_cast(w.step, out.dtype) for w, _ in found):
            for part in _layouts.chunks(walk, _CHUNK):
                at(out, part[1]).copy_(self._operand(view, time, part[0], out.device))
            return
        if not is_written:
            at(out, destination).zero_()
        for (step, _), part in found:
            self.apply(step, part, out)

    def apply(self, step: Step, walk: Walk, out: torch.Tensor) -> None:
        """Does the part of a step that a walk within its written view covers."""
        frame = step.writes[0].layout
        if isinstance(step, Fill):
            self._fill(step, at(out, walk[1]))
        elif isinstance(step, Draw):
            self._draw(step, walk, out)
        elif isinstance(step, Values):
            for held, positions in _layouts.translate(walk, frame, layout_of(step.values)):
                at(out, positions).copy_(at(step.values, held))
        elif isinstance(step, Copy):
            (source,) = step.reads
            for part in _layouts.translate(walk, frame, source.layout):
                self.evaluate(source, step.time, part, out)
        else:
            assert isinstance(step, Call)
            images = [read.layout.broadcast(frame.shape) for read in step.reads]
            for part in _layouts.divide(walk, frame, images)[0]:
                for chunk in _layouts.chunks(part[1:], _CHUNK):
                    self._call(step, at(out, chunk[0]), chunk[1:])

    def seed(self, step: Random) -> int:
        key = self._keys.of(step)
        shard = self._keys.shard_for(step)
        if shard is not None and step.writes[0].layout.shape != shard.global_shape:
            key = key.fold_in(str([part.index for part in shard.parts]))
        return key.words[0] << 32 | key.words[1]

    def _can_cast(self, step: Step, dtype: torch.dtype) -> bool:
        """Whether writing another dtype gives what a later cast by PyTorch would.

        A bounded draw does not: the kernels keep it inside its bounds, and a cast rounds across.
        Nor does one that may overflow, since the kernels saturate in float8 and a cast may not.
        """
        if dtype not in _kernels.DRAWN_DTYPES:
            return False
        if not isinstance(step, Draw):
            return isinstance(step, Fill)
        if (step.algorithm or self._keys.algorithm) != "philox" or step.writes[
            0
        ].dtype.itemsize < 4:
            return False
        dist, largest = step.dist, torch.finfo(dtype).max
        return isinstance(dist, Normal) and abs(dist.mean) + _MOST_SIGMAS * dist.std <= largest

    def _fill(self, step: Fill, out: torch.Tensor) -> None:
        dtype = step.writes[0].dtype
        if out.dtype == dtype:
            out.fill_(step.value)
        else:
            out.copy_(torch.empty((), dtype=dtype).fill_(step.value))

    def _draw(self, step: Draw, walk: Walk, out: torch.Tensor) -> None:
        assert step.numbering is not None
        frame, index, shape = step.numbering
        walks = _layouts.translate(walk, frame, index)
        shard = self._keys.shard_for(step)
        if shard is not None and shape != shard.global_shape:
            shape = shard.global_shape
            walks = [
                moved
                for each in walks
                for part in shard.parts
                for moved in _layouts.translate(each, part.local, part.index)
            ]
        key, algorithm = self._keys.of(step), step.algorithm or self._keys.algorithm
        for indices, positions in walks:
            _kernels.fill(at(out, positions), indices, shape, key, step.dist, algorithm)

    def _call(self, step: Call, out: torch.Tensor, operands: Sequence[Layout]) -> None:
        device = out.device if _operators.is_portable(step) else torch.device("cpu")
        tensors = {}
        for read, positions in zip(step.reads, operands, strict=True):
            # Type promotion tells a tensor of no dimensions from one of one element.
            wanted = positions if read.layout.shape else read.layout
            tensors[read] = self._operand(read, step.time, wanted, device)
        if step.updates:
            tensors[step.writes[0]] = out.to(device)
        result = _operators.invoke(step.invocation, tensors.__getitem__)
        if result is not out:
            out.copy_(result)

    def _operand(
        self, view: View, time: int, positions: Layout, device: torch.device
    ) -> torch.Tensor:
        distinct = positions.without_repeats()
        scratch = torch.empty(distinct.shape, dtype=view.dtype, device=device)
        self.evaluate(view, time, (distinct, row_major(distinct.shape)), scratch)
        return scratch.expand(positions.shape)
