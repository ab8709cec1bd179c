"""A tensor's recipe: the steps of the tape that its values depend on."""

from collections.abc import Callable

import torch

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Walk
from shardinit.torch._tape import _steps
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._steps import (
    Chain,
    Copy,
    Draw,
    Fill,
    Memory,
    Moment,
    Random,
    Step,
    Unknown,
    Values,
    View,
)


class Recipe:
    """What decides a view's values at a time."""

    __slots__ = ("blanks", "is_one_fill", "is_written", "origin", "random", "steps", "time", "view")

    def __init__(self, view: View, time: int, skip: Callable[[Step], bool] | None = None) -> None:
        """What the steps chosen by `skip` read is left out."""
        self.view, self.time = view, time
        self.steps: list[Step] = []
        self.origin = self.steps
        """The steps, without the copies and casts of the whole tensor that they end in."""
        self.blanks: tuple[Memory, ...] = ()  # read where nothing has written
        self.is_written = True  # in every element
        self.is_one_fill = False  # A draw or a constant gives it all its values, as for most.

        last = view.memory.writes[-1] if view.memory.writes else None
        if last is not None and last.view == view and 0 not in view.layout.shape:
            step = last.step
            if step.time < time and not step.reads and not step.updates:
                self.steps.append(step)
                self.is_one_fill = isinstance(step, (Draw, Fill))
                self.random: list[Random] = [step] if isinstance(step, Random) else []
                return
        kept_last, kept = view.memory.attachments.get(Recipe, (None, None))
        if kept and kept_last is last and kept.view == view and kept.time <= time and not skip:
            self.steps, self.origin = kept.steps, kept.origin
            self.blanks, self.is_written = kept.blanks, kept.is_written
        elif skip is None and (copy := _last_copy(Moment(view, time))) is not None:
            self._follow_copies(copy)
        else:
            self._trace(skip)
        self.random = [step for step in self.origin if isinstance(step, Random)]

    def keep(self) -> None:
        """Spares tracing this view again, for as long as nothing else writes its memory."""
        memory = self.view.memory
        if len(self.steps) > 1 and memory.writes[-1].step.time < self.time:
            memory.attachments[Recipe] = memory.writes[-1], self

    def _follow_copies(self, last: Copy) -> None:
        original = Recipe(*_chain_of(last).start)
        copies: list[Step] = []
        copy: Copy | None = last
        while copy is not None:
            copies.append(copy)
            copy = copy.previous
        self.steps, self.origin = original.steps + copies[::-1], original.steps
        blank = () if original.is_written else (original.view.memory,)
        self.blanks = tuple(dict.fromkeys(blank + original.blanks))

    def _trace(self, skip: Callable[[Step], bool] | None) -> None:
        edits = _edits_of_parts(self.view, self.time) if skip is None else None
        pending, self.is_written = (edits, True) if edits else _sources(self.view, self.time)
        found: dict[Step, None] = {}
        blanks: dict[Memory, None] = {}
        while pending:
            step = pending.pop()
            if step in found:
                continue
            found[step] = None
            for read in () if skip is not None and skip(step) else step.reads:
                sources, is_written = _sources(read, step.time)
                pending += sources
                if not is_written:
                    blanks[read.memory] = None
        self.steps = self.origin = sorted(found, key=lambda step: step.time)
        self.blanks = tuple(blanks)

    @property
    def fault(self) -> Fault | None:
        """Why it cannot be computed, if it needs values that the tape lacks."""
        for step in self.origin:
            if isinstance(step, Unknown):
                return step.fault
            if isinstance(step, Values) and step.is_released:
                return Fault.VALUES_RELEASED
        return None


def before_copies(moment: Moment, through_casts: bool = False) -> Moment:
    """The same values in the tensor that they were copied from, if they are a copy of one."""
    if (copy := _last_copy(moment)) is None:
        return moment
    chain = _chain_of(copy)
    return chain.start if through_casts else chain.uncast_start or moment


def before_casts(moment: Moment) -> tuple[Moment, tuple[torch.dtype, ...]]:
    """The tensor that these values were copied and cast from, and those casts in order."""
    casts: list[torch.dtype] = []
    while (copy := _last_copy(moment)) is not None:
        if (uncast_start := _chain_of(copy).uncast_start) is None:
            casts.append(moment.view.dtype)
        moment = uncast_start or Moment(copy.reads[0], copy.time)
    return moment, tuple(reversed(casts))


def _last_copy(moment: Moment) -> Copy | None:
    """The step that last wrote the view, if that is a copy into all of it, element for element."""
    view, time = moment
    last = next(view.memory.writes_before(time, view.layout), None)
    if last is None or not isinstance(last.step, Copy) or last.view != view:
        return None
    (source,) = last.step.reads
    if source.memory.is_reinterpreted or source.layout != source.layout.without_repeats():
        return None
    return last.step if view.layout.count and _layouts.is_nested(view.layout) else None


def _chain_of(last: Copy) -> Chain:
    """Each copy remembers its chain, or else the n-th copy of a copy would cost n searches."""
    unknown: list[tuple[Copy, Copy | None]] = []
    copy: Copy | None = last
    while copy is not None and copy.chain is None:
        previous = _last_copy(Moment(copy.reads[0], copy.time))
        unknown.append((copy, previous))
        copy = previous
    for copy, previous in reversed(unknown):
        start = uncast_start = Moment(copy.reads[0], copy.time)
        if previous is not None and previous.chain is not None:
            start, uncast_start = previous.chain.start, previous.chain.uncast_start or start
        is_cast = copy.reads[0].dtype != copy.writes[0].dtype
        copy.previous, copy.chain = previous, Chain(start, None if is_cast else uncast_start)
    assert last.chain is not None
    return last.chain


def everything_in(view: View) -> Walk:
    """A walk through the view for `history`, flattened if the view has been reshaped."""
    positions = view.footprint.without_repeats()
    is_reshaped = positions != view.memory.layout and _layouts.is_dense(positions)
    return _layouts.merged((positions,)) if is_reshaped else (positions,)


def _sources(view: View, time: int) -> tuple[list[Step], bool]:
    found, is_written = _steps.history(view.memory, time, everything_in(view))
    return [write.step for write, _ in found], is_written


def _edits_of_parts(view: View, time: int) -> list[Step] | None:
    """The last write to all of the view and those since, if each of these reads the part that it
    writes, as `sparse_` does to each column. None then hides another, so no part is worked out."""
    steps = []
    for step, written in view.memory.writes_before(time, view.layout):
        if not written.layout.count or not _layouts.holds(view.footprint, written.footprint):
            break
        steps.append(step)
        if written == view and not step.updates:
            return steps
        if written not in step.reads:
            break
    return None
