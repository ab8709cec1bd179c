"""Where steps take values out of a memory, so that an overwritten draw may live on elsewhere."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._spans import Spans
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Call, Carry, Memory, Step, View


class Readings:
    """The reads of some steps. A query covers a view's memory and those that it continues."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self._reads: dict[Memory, Spans[tuple[int, Layout]]] = {}
        self._carries: dict[Memory, list[Carry]] = {}
        self.note_steps(steps)

    def note(self, view: View, time: int) -> None:
        self._reads.setdefault(view.memory, Spans()).add(view.footprint, (time, view.footprint))

    def note_steps(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Carry):
                self._carries.setdefault(step.reads[0].memory, []).append(step)
            else:
                for view in step.reads:
                    self.note(view, step.time)

    def has_any(self, view: View) -> bool:
        lineage = view.memory.lineage
        return any(memory in self._reads for memory in lineage) or any(self._carried_away(lineage))

    def has_between(self, view: View, start: int, stop: int) -> bool:
        lineage = view.memory.lineage
        found = [(step.time, step.reads[0].footprint) for step in self._carried_away(lineage)]
        for memory in lineage:
            if memory in self._reads:
                found += self._reads[memory].near(view.footprint)
        return any(
            start < time < stop and _layouts.overlap(read, view.footprint) for time, read in found
        )

    def _carried_away(self, lineage: Sequence[Memory]) -> Iterator[Carry]:
        """The carries into other tensors. A tensor's own move to a new memory is no read."""
        for memory in lineage:
            for step in self._carries.get(memory, ()):
                if step.writes[0].memory not in lineage:
                    yield step


class Uses(NamedTuple):
    """The readings that reach a model's tensors."""

    elementwise: Readings
    by_statistics: Readings
    """Those that do so only through a single number, such as a mean or a maximum."""
    results: set[Memory]

    @classmethod
    def of(cls, recipes: Sequence[Recipe]) -> "Uses":
        elementwise: dict[Step, None] = {}
        everything: dict[Step, None] = {}
        for recipe in recipes:
            steps = recipe.steps
            everything.update(dict.fromkeys(steps))
            if any(map(_is_statistic, steps)):
                steps = Recipe(recipe.view, recipe.time, skip=_is_statistic).steps
            elementwise.update(dict.fromkeys(step for step in steps if not _is_statistic(step)))
        return cls(
            Readings(elementwise),
            Readings(everything.keys() - elementwise.keys()),
            {recipe.view.memory for recipe in recipes},
        )


def _is_statistic(step: Step) -> bool:
    return (
        isinstance(step, Call)
        and all(view.layout.count == 1 for view in step.writes)
        and any(view.layout.count > 1 for view in step.reads)
    )
