"""A tensor's recipe: the steps of the tape that its values depend on."""

from collections.abc import Callable

from shardinit.torch._sharding import _layouts
from shardinit.torch._tape import _steps
from shardinit.torch._tape._steps import (
    Call,
    Copy,
    Fault,
    Foreign,
    Memory,
    Moment,
    Random,
    Seeded,
    Step,
    Unknown,
    Values,
    View,
)

# Replay on a shard recomputes an operand for each use, so it is for small expressions. Exact steps
# give the same bits either way.
_MOST_EVALUATIONS = 64


class Recipe:
    """What decides a view's values at a time."""

    __slots__ = ("blanks", "is_local", "is_written", "steps", "time", "view")

    def __init__(self, view: View, time: int, skip: Callable[[Step], bool] | None = None) -> None:
        """What the steps chosen by `skip` read is left out."""
        self.view, self.time = view, time
        self.steps: list[Step] = []
        self.blanks: tuple[Memory, ...] = ()  # read where nothing has written
        self.is_written = True  # in every element
        self.is_local = True  # A shard of it can be computed alone.

        last = view.memory.writes[-1] if view.memory.writes else None
        if last is not None and last.view == view and 0 not in view.layout.shape:
            step = last.step
            if step.time < time and not step.reads and not step.updates:
                self.steps.append(step)
                self.is_local = _is_local(step)
                return
        self._trace(skip)

    def _trace(self, skip: Callable[[Step], bool] | None) -> None:
        own, self.is_written = _sources(self.view, self.time)
        operands: dict[Step, list[list[Step]]] = {}
        blanks: dict[Memory, None] = {}
        pending = list(own)
        while pending:
            step = pending.pop()
            if step in operands:
                continue
            operands[step] = []
            for read in () if skip is not None and skip(step) else step.reads:
                sources, is_written = _sources(read, step.time)
                operands[step].append(sources)
                pending += sources
                if not is_written:
                    blanks[read.memory] = None
        self.steps = sorted(operands, key=lambda step: step.time)
        self.blanks = tuple(blanks)

        evaluations: dict[Step, int] = {}
        for step in self.steps:
            costs = (max(map(evaluations.__getitem__, each), default=0) for each in operands[step])
            evaluations[step] = min(1 + sum(costs), _MOST_EVALUATIONS)
        # An update in place would meet some elements of an overlapping view twice.
        is_plain = _layouts.is_nested(self.view.layout.without_repeats())
        self.is_local = (
            is_plain
            and not self.view.memory.is_reinterpreted
            and all(
                _is_local(step) and evaluations[step] < _MOST_EVALUATIONS for step in self.steps
            )
        )

    @property
    def random(self) -> list[Random]:
        return [step for step in self.steps if isinstance(step, Random)]

    @property
    def fault(self) -> Fault | None:
        """Why it cannot be computed, if it needs values that the tape lacks."""
        for step in self.steps:
            if isinstance(step, Unknown):
                return step.fault
            if isinstance(step, Values) and step.is_released:
                return Fault.VALUES_RELEASED
        return None


def before_copies(moment: Moment, through_casts: bool = False) -> Moment:
    """The same values in the tensor that they were copied from, if they are a copy of one."""
    view, time = moment
    while (last := next(view.memory.writes_before(time, view.layout), None)) is not None:
        if not isinstance(last.step, Copy) or last.view != view:
            break
        (source,) = last.step.reads
        if source.dtype != view.dtype and not through_casts:
            break
        if source.memory.is_reinterpreted or source.layout != source.layout.without_repeats():
            break
        view, time = source, last.step.time
    return Moment(view, time)


def _sources(view: View, time: int) -> tuple[list[Step], bool]:
    found, is_written = _steps.history(view.memory, time, (view.footprint.without_repeats(),))
    return [write.step for write, _ in found], is_written


def _is_local(step: Step) -> bool:
    if isinstance(step, Foreign | Seeded) or (isinstance(step, Call) and not step.is_exact):
        return False
    (written,) = step.writes
    if written.memory.is_reinterpreted or not _layouts.is_nested(written.layout):
        return False
    return not any(view.memory.is_reinterpreted for view in step.reads)
