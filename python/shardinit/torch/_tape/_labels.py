"""Which key and which indices each draw has. These rules are frozen: see docs/values.md."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._spans import Spans
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Call, Draw, Label, Memory, Numbering, Random, Step, View

Readings = dict[Memory, Spans[tuple[int, Layout]]]
"""When and where steps took values out of each memory."""


def own_numbering(draw: Draw) -> Numbering:
    """For a draw into a temporary: by the tensor that its memory was made for."""
    (view,) = draw.writes
    memory = view.memory
    if view.dtype == memory.dtype and _layouts.within(view.layout, memory.layout):
        return Numbering.of(memory.layout)
    return Numbering.of(view.layout)


class Labeller:
    """Labels the draws of one recording, so that no two that reach the result repeat a word."""

    def __init__(self, recording: object = None) -> None:
        self._recording = recording
        self._owners: dict[Memory, list[tuple[str, View]]] = defaultdict(list)
        self._owner_index: dict[Memory, Spans[int]] = {}
        self._inherited: dict[str, Sequence[Random]] = {}
        self._looked_at: Readings = {}
        self._seen: set[Random] = set()  # by the code, which has looked at their values
        self.draws: dict[str, list[Random]] = {}
        """Those labelled so far, by name."""

    def own(self, name: str, view: View) -> None:
        """Declares a named tensor. A draw within several has the first one's name."""
        self._owners[view.memory].append((name, view))
        self._owner_index.pop(view.memory, None)

    def inherit(self, name: str, draws: Sequence[Random]) -> None:
        """Declares the draws that an earlier recording gave this tensor's name."""
        self._inherited[name] = draws

    def label_look(self, name: str, recipe: Recipe) -> None:
        """Labels what the code looks at, before it is known which tensors that will reach."""
        self._label([(name, recipe)], recipe.steps)
        self._seen.update(recipe.random)
        for step in recipe.random:
            step.is_settled |= step.label is not None and step.label.recording is self._recording
        if recipe.view.layout.count > 1:
            _note_readings(self._looked_at, recipe.steps)
            _note_reading(self._looked_at, recipe.view, recipe.time)

    def label(self, recipes: Sequence[tuple[str, Recipe]]) -> None:
        """Labels all that reaches these named tensors, which are in the model's order."""
        self._label(recipes, _elementwise_steps(recipe for _, recipe in recipes))

    def _label(self, recipes: Sequence[tuple[str, Recipe]], readers: Iterable[Step]) -> None:
        names: dict[Random, str] = {}
        fresh: dict[str, list[Random]] = defaultdict(list)
        live: set[Random] = set()
        for reached, recipe in recipes:
            for step in recipe.random:
                live.add(step)
                if step.key is not None or step.label is not None:
                    continue
                if step not in names:
                    names[step] = self._place(step) or reached
                    fresh[names[step]].append(step)
                step.is_shared |= names[step] != reached

        readings: Readings | None = None
        for name, steps in fresh.items():
            labelled = self.draws.setdefault(name, [])
            inherited = self._inherited.get(name, ())
            if len(steps) == 1 and not labelled and not inherited:
                steps[0].label = Label(self._recording, name, 0)
            else:
                if readings is None:
                    readings = {}
                    _note_readings(readings, readers)
                earlier = [s for s in inherited if s.is_shared or s in live or s in self._seen]
                claims = _Claims([*earlier, *labelled], [readings, self._looked_at], self._seen)
                steps.sort(key=lambda step: step.time)
                for step in steps:
                    step.label = Label(self._recording, name, claims.repeat_of(step))
            labelled += steps

    def _place(self, step: Random) -> str | None:
        """Numbers a draw's elements, and names the tensor that it lies in, if there is one."""
        view = step.writes[0]
        for name, owned in self._owners_near(view):
            if owned.dtype == view.dtype and _layouts.within(view.layout, owned.layout):
                if isinstance(step, Draw):
                    step.numbering = Numbering.of(owned.layout)
                return name
        if isinstance(step, Draw):
            step.numbering = own_numbering(step)
        return None

    def _owners_near(self, view: View) -> Sequence[tuple[str, View]]:
        owners = self._owners.get(view.memory, ())
        if len(owners) <= 1:
            return owners
        if view.memory not in self._owner_index:
            index = self._owner_index[view.memory] = Spans()
            for position, (_, owned) in enumerate(owners):
                index.add(owned.layout, position)
        return [owners[i] for i in sorted(self._owner_index[view.memory].near(view.layout))]


class _Claims:
    """The words of one name's own key that are spoken for."""

    def __init__(
        self, earlier: Sequence[Random], readings: Sequence[Readings], seen: set[Random]
    ) -> None:
        self._readings, self._seen = readings, seen
        self._claims: Spans[tuple[Draw, Layout]] = Spans()
        self._homes: Counter[Memory | None] = Counter()
        self._all_taken = False
        self._repeats = 0
        for step in earlier:
            assert step.label is not None
            self._repeats = max(self._repeats, step.label.repeat)
            if step.label.repeat == 0:
                self._claim(step)

    def repeat_of(self, step: Random) -> int:
        """0 if the draw can use the name's own key, or else the number to fold into that."""
        if self._all_taken or (self._homes and self._collides(step)):
            self._repeats += 1
            return self._repeats
        self._claim(step)
        return 0

    def _claim(self, step: Random) -> None:
        if not isinstance(step, Draw):
            self._all_taken = True
            return
        has_left = step in self._seen or step.is_shared
        self._homes[None if has_left else _home(step)] += 1
        for indices in _indices(step):
            self._claims.add(indices, (step, indices))

    def _collides(self, step: Random) -> bool:
        if not isinstance(step, Draw):
            return True
        memory = step.writes[0].memory
        was_read = any(each in known for known in self._readings for each in (memory, memory.home))
        if not was_read and self._homes.keys() == {_home(step)}:
            return False
        return any(
            _layouts.overlap(indices, claimed) and not self._replaces(step, earlier)
            for indices in _indices(step)
            for earlier, claimed in self._claims.near(indices)
        )

    def _replaces(self, step: Draw, earlier: Draw) -> bool:
        """Whether nothing is left of the earlier draw, where the two have the same indices."""
        if _home(step) is not _home(earlier) or step.numbering != earlier.numbering:
            return False
        if earlier in self._seen and earlier.dist == step.dist:
            return False  # A rejection loop would get the same values for ever.
        view = step.writes[0]
        if earlier.is_shared and earlier.writes[0].memory is not view.memory:
            return False
        return not any(
            earlier.time < time < step.time and _layouts.overlap(read, view.footprint)
            for readings in self._readings
            for memory in (view.memory, view.memory.home)
            if memory in readings
            for time, read in readings[memory].near(view.footprint)
        )


def _home(draw: Draw) -> Memory:
    memory = draw.writes[0].memory
    return memory.home or memory


def _indices(draw: Draw) -> list[Layout]:
    assert draw.numbering is not None
    frame, index, _ = draw.numbering
    return [each for (each,) in _layouts.translate((draw.writes[0].layout,), frame, index)]


def _is_statistic(step: Step) -> bool:
    """A mean or a maximum keeps none of the values that it was taken from."""
    return (
        isinstance(step, Call)
        and all(view.layout.count == 1 for view in step.writes)
        and any(view.layout.count > 1 for view in step.reads)
    )


def _elementwise_steps(recipes: Iterable[Recipe]) -> Iterable[Step]:
    for recipe in recipes:
        steps = recipe.steps
        if any(map(_is_statistic, steps)):
            steps = Recipe(recipe.view, recipe.time, skip=_is_statistic).steps
        yield from (step for step in steps if not _is_statistic(step))


def _note_readings(readings: Readings, steps: Iterable[Step]) -> None:
    for step in steps:
        for view in step.reads:
            # A memory that continues another starts as its copy, which takes nothing out.
            written = step.writes[0].memory
            if not (written.home is not None and written.writes[0].step is step):
                _note_reading(readings, view, step.time)


def _note_reading(readings: Readings, view: View, time: int) -> None:
    readings.setdefault(view.memory, Spans()).add(view.footprint, (time, view.footprint))
