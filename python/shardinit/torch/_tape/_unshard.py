"""From the history of a shard to that of the tensor that it is a part of.

Sharding is recorded like any other code: the local tensor is a copy of a slice. Every rank then
does the same to its own slice, so each such step stands for one on the whole. Keys, errors and
`init_fn` go by the whole, which is why none of them depends on the mesh.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk, row_major
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._tape import _operators, _samplers, _steps
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import (
    Attachment,
    Call,
    Carry,
    Copy,
    Draw,
    Fill,
    Foreign,
    Memory,
    Moment,
    Numbering,
    Random,
    Seeded,
    Step,
    Unknown,
    View,
    Write,
)

Shape = tuple[int, ...]
Walks = tuple[Walk, ...]
"""A shard's positions in some memory, each beside its global row-major indices."""


@dataclass
class Sharding(Attachment):
    """The part that a memory has had in sharding, as the recording saw it."""

    cuts: dict[Layout, int] = field(default_factory=dict)
    """The tensors in it that code has taken parts of, and when."""
    made_from: Moment | None = None  # the tensor whose `new_zeros`, or the like, made it
    cut_from: View | None = None  # what sharding copied into it
    gathers: View | None = None  # for a collective's result: this rank's contribution
    unsharded: dict[object, "_Unsharded"] = field(default_factory=dict)


def recipe_of(local: Moment, shard: Shard | None, since: int | None = None) -> Recipe:
    """That of the global tensor; or that of the shard, if the code has worked on it as such.

    A tensor that was cut from a whole may have draws of its own shard only if all of that happened
    in one session, which began at `since`. Their keys would otherwise depend on the rank.
    """
    if shard is None:
        return Recipe(*local)
    if (unchanged := _as_it_was_cut(local, shard)) is not None:
        return Recipe(*unchanged)
    order = row_major(shard.local_shape)
    walks = tuple(
        walk for part in shard.parts for walk in _layouts.translate(part, order, local.view.layout)
    )
    whole, time = _whole(local, walks, shard.global_shape), local.time
    while (source := Sharding.of(whole.memory).cut_from) is not None:
        last = next(whole.memory.writes_before(time, whole.layout)).step
        if not isinstance(last, Carry) or (last.writes[0], last.reads[0]) != (whole, source):
            break
        whole, time = source, last.time  # Nothing has happened since it was sharded.
    recipe = Recipe(whole, time)
    faults = [step.fault for step in recipe.steps if isinstance(step, Unknown)]
    if Fault.SHARD_ALONE not in faults:
        return recipe
    alone = Recipe(*local)
    cut_at = next((s.time for s, _ in whole.memory.writes if isinstance(s, Carry)), None)
    if cut_at is None or not before_sharding(whole) or (since is not None and cut_at > since):
        return alone
    # No step decides an empty shard, yet its rank must fail with the others.
    steps = alone.steps if walks else [write.step for write in local.view.memory.writes]
    if any(isinstance(step, Random | Seeded) and step.time > cut_at for step in steps):
        refused = whole._replace(memory=Memory(whole.dtype, whole.layout))
        _steps.append(Unknown(refused, Fault.SHARD_EDITED))
        return Recipe(refused, _steps.now())
    return alone


def _as_it_was_cut(local: Moment, shard: Shard) -> Moment | None:
    """The short way, for a shard that is still a copy of one block of a row-major tensor."""
    view = local.view
    if len(shard.parts) != 1 or not view.memory.writes:
        return None
    step, written = view.memory.writes[-1]
    if not isinstance(step, Copy) or written != view or step.time > local.time:
        return None
    (source,), whole = step.reads, row_major(shard.global_shape)
    is_block = source.layout == shard.parts[0].index and source.dtype == view.dtype
    if not is_block or (cut_at := Sharding.of(source.memory).cuts.get(whole)) is None:
        return None
    moment = Moment(source._replace(layout=whole), cut_at)
    return None if _parts_written_since(moment, step.time) else moment._replace(time=step.time)


def before_sharding(view: View) -> list[View]:
    """Where the same tensor was, each time that it was cut."""
    source = Sharding.of(view.memory).cut_from if Sharding in view.memory.attachments else None
    if source is None or source.layout.shape != view.layout.shape:
        return []
    return [source, *before_sharding(source)]


def global_draws(recipe: Recipe, shape: Shape) -> set[Random]:
    """In the recipe of a shard alone, the draws into a whole that the shard was cut from."""
    uses = [Moment(read, step.time) for step in recipe.steps for read in step.reads]
    return {
        draw
        for view, time in [*uses, Moment(recipe.view, recipe.time)]
        for whole in _cut_tensors(view, shape)
        for draw in Recipe(whole.view, min(time, whole.time)).random
    }


def _cut_tensors(view: View, shape: Shape) -> list[Moment]:
    """The tensors of this shape in the view's memory, as last cut. The latest comes first."""
    found = []
    for layout, time in Sharding.of(view.memory).cuts.items():
        if layout.shape == (math.prod(shape),) and layout.strides == (1,):
            layout = row_major(shape)._replace(offset=layout.offset)
        if layout.shape == shape:
            found.append(Moment(view._replace(layout=layout), time))
    return sorted(found, key=lambda moment: -moment.time)


def _holds(whole: Layout, view: View, walks: Walks) -> bool:
    """Whether the shard lies in `whole` where its indices say. An empty shard lies anywhere."""
    if not walks:
        return not view.layout.count or _layouts.within(view.layout, whole)
    order = row_major(whole.shape)
    for positions, indices in walks:
        for expected, actual in _layouts.translate((indices, positions), order, whole):
            steps = zip(actual.shape, expected.strides, actual.strides, strict=True)
            if expected.offset != actual.offset or any(n > 1 and a != b for n, a, b in steps):
                return False
    return True


def _whole(local: Moment, walks: Walks, shape: Shape) -> View:
    """A view that has, at that time, the global values of which the shard has a part."""
    view, time = local
    cut = _cut_tensors(view, shape)
    origin = next((moment for moment in cut if _holds(moment.view.layout, view, walks)), None)
    if origin is not None and not _parts_written_since(origin, time):
        return origin.view
    if view.layout.shape == shape and _holds(view.layout, view, walks):
        return view

    unsharded, key = Sharding.of(view.memory).unsharded, (shape, view.dtype, walks or view.layout)
    if key not in unsharded:
        unsharded[key] = _Unsharded(view, walks, shape, origin, is_mislaid=bool(cut))
    found = unsharded[key]
    found.catch_up(time)
    return found.whole


def _parts_written_since(whole: Moment, time: int) -> bool:
    """Whether only a part of it has been written, as when the shard is a view of the whole."""
    for write in whole.view.memory.writes_before(time, whole.view.layout):
        if write.step.time < whole.time:
            break
        if write.view != whole.view and _layouts.overlap(write.view.layout, whole.view.layout):
            return True
    return False


def _is_in_global_order(frame: Layout, walks: Sequence[Walk]) -> bool:
    """Whether a view of a shard goes through its elements as the global tensor does. A transposed
    one does not, and plain code's draws are numbered by their view."""
    for walk in walks:
        for own, indices in _layouts.translate(walk, frame, row_major(frame.shape)):
            dims = [dim for dim, size in enumerate(own.shape) if size > 1]
            by_own = sorted(dims, key=own.strides.__getitem__)
            if by_own != sorted(dims, key=indices.strides.__getitem__):
                return False
    return True


class _Unsharded:
    """A memory of the global shape, with a step for each write to the shard, at the same time."""

    def __init__(
        self, local: View, walks: Walks, shape: Shape, origin: Moment | None, is_mislaid: bool
    ) -> None:
        self._local, self._walks, self._shape = local, walks, shape
        self._count = sum(positions.count for positions, _ in walks)
        layout = row_major(shape)
        self.whole = View(Memory(local.dtype, layout), local.dtype, layout)
        self._next_write, self._start = 0, -1
        self._pieces: tuple[View, int] | None = None  # a whole, and how much was copied from it
        # A mislaid shard is a slice of a whole, but not the slice that its placement says.
        self._is_opaque = local.memory.is_reinterpreted or (is_mislaid and origin is None)

        # Sharding copies nothing into an empty shard, so follow the tensor it was made like.
        made_from = Sharding.of(local.memory).made_from
        if origin is None and not walks and made_from is not None:
            origin = Moment(_whole(made_from, (), shape), made_from.time)
            if local.memory.writes and isinstance(local.memory.writes[0].step, Fill):
                self._next_write = 1  # the zeros that it was made with
        if origin is not None:
            self._start = origin.time
            self._append(self._cut_from(origin.view), origin.time)
        elif not walks:
            self._append(Unknown(self.whole, Fault.SHARD_ALONE), -1)

    def catch_up(self, time: int) -> None:
        writes = self._local.memory.writes
        while self._next_write < len(writes) and writes[self._next_write].step.time < time:
            write = writes[self._next_write]
            self._next_write += 1
            if write.step.time > self._start:
                self._follow(write)

    def _append(self, step: Step, time: int) -> None:
        step.time = time
        _steps.append(step)

    def _cut_from(self, source: View) -> Step:
        if source.dtype == self.whole.dtype:
            Sharding.of(self.whole.memory).cut_from = source
        return Carry(self.whole, source)

    def _follow(self, write: Write) -> None:
        step, frame = write.step, write.view.layout
        lifted = None
        if not self._is_opaque and _layouts.is_nested(frame):
            inside = [part for walk in self._walks for part in _layouts.divide(walk, frame)[0]]
            if not (inside if self._walks else frame.count == 0):
                return
            count = sum(positions.count for positions, _ in inside)
            if not self._walks and frame.shape != self._local.layout.shape:
                count = -1  # It is a part of the shard, empty though both are.
            if isinstance(step, Copy):
                lifted = self._copy(step, inside, count)
            elif count == self._count:
                self._pieces, lifted = None, self._on_whole(step, inside)
        lifted = lifted or Unknown(self.whole, Fault.SHARD_ALONE)
        lifted.doubt = step.doubt
        self._append(lifted, step.time)

    def _operand(self, step: Step, read: View, inside: Sequence[Walk]) -> View | None:
        """What takes an operand's place in the step on the whole."""
        frame = step.writes[0].layout
        image = read.layout.broadcast(frame.shape)
        own = read.layout.without_repeats().shape
        distinct = (1,) * (len(frame.shape) - len(own)) + own
        if distinct == frame.shape:
            walks = [part for walk in inside for part in _layouts.translate(walk, frame, image)]
            return _whole(Moment(read._replace(layout=image), step.time), tuple(walks), self._shape)

        # An operand that is broadcast along the sharded dimensions is the same on every rank,
        # unless it was computed from a shard.
        if len(distinct) != len(self._shape):
            return None
        if any(size not in (1, full) for size, full in zip(distinct, self._shape, strict=True)):
            return None
        steps = Recipe(read, step.time).steps
        is_known = not any(isinstance(step, Unknown) for step in steps)
        if is_known and any(
            Sharding.of(view.memory).unsharded for step in steps for view in step.writes
        ):
            return None
        return read._replace(layout=read.layout.without_repeats())

    def _copy(self, step: Copy, inside: Sequence[Walk], count: int) -> Step | None:
        """A shard may be put together from several pieces of one whole."""
        source = self._operand(step, step.reads[0], inside)
        if count < self._count:
            if self._pieces is not None and self._pieces[0] == source:
                count += self._pieces[1]
            if count < self._count:
                self._pieces = None if source is None else (source, count)
                return None
        self._pieces = None
        if source is None:
            return None
        is_cut = (
            Sharding.of(self._local.memory).cut_from is not None
            or source.memory is step.reads[0].memory
        )
        if (
            is_cut
            and Sharding.of(self.whole.memory).cut_from is None
            and source.layout.shape == self._shape
        ):
            return self._cut_from(source)
        return (Carry if isinstance(step, Carry) else Copy)(self.whole, source)

    def _on_whole(self, step: Step, inside: Sequence[Walk]) -> Step | None:
        if isinstance(step, Fill):
            return Fill(self.whole, step.value)
        if isinstance(step, Unknown):
            return Unknown(self.whole, step.fault)
        # A session has numbered its draw for the shard's shape. Plain code's can be renumbered.
        if isinstance(step, Random) and (step.key or (step.label and not step.edit)):
            return None
        is_numbered = _samplers.uses_our_words(step) and isinstance(step, Random) and step.label
        if is_numbered and not _is_in_global_order(step.writes[0].layout, inside):
            return Unknown(self.whole, Fault.SHARD_EDITED)
        if isinstance(step, Draw):
            lifted = copy.copy(step)
            lifted.writes = (self.whole,)
            if lifted.label is not None:
                lifted.numbering = Numbering.of(self.whole.layout)
            return lifted
        if not isinstance(step, Call | Foreign) or len(step.writes) > 1:
            return None

        operator, args, kwargs, results = step.invocation
        described = _operators.describe(operator)
        if not described.is_pointwise and not (described.is_random and described.ignores_first):
            return None
        views = {step.writes[0]: self.whole}
        for read in step.reads:
            if (operand := self._operand(step, read, inside)) is None:
                return None
            views[read] = operand
        args, kwargs = _operators.replace((args, kwargs), View, views.__getitem__)
        call = copy.copy(step)
        call.invocation = step.invocation._replace(
            args=args, kwargs=kwargs, results=(self.whole,) * len(results)
        )
        if isinstance(call, Random) and call.label is not None:
            call.numbering = Numbering.of(self.whole.layout)
        call.writes, call.reads = (self.whole,), [views[read] for read in step.reads]
        return call
