"""Which key and which indices each draw has. These rules are frozen: see docs/values.md."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._sharding._spans import Spans
from shardinit.torch._tape import _needs, _steps
from shardinit.torch._tape._readings import Readings, Uses
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Draw, Label, Memory, Numbering, Random, Step, View


def own_numbering(draw: Random) -> Numbering:
    """For a draw into a temporary: by the tensor that its memory was made for."""
    view = draw.writes[0]
    memory = view.memory
    if view.dtype == memory.dtype and _layouts.within(view.layout, memory.layout):
        return Numbering.of(memory.layout)
    return Numbering.of(view.layout)


class Labeller:
    """Labels the draws of one recording, so that no two that reach the result repeat a word.

    Args:
        recording: Whose names these are, or None if they are final.
        name_of: The name here whose key an earlier recording's label would have, if any.
    """

    def __init__(self, recording: object, name_of: Callable[[Label], str | None]) -> None:
        self._recording, self._name_of = recording, name_of
        self._owners: dict[Memory, list[tuple[str, View]]] = defaultdict(list)
        self._owner_index: dict[Memory, Spans[int]] = {}
        self._inherited: dict[str, Sequence[Random]] = {}
        self._looked_at = Readings()
        self._seen: set[Random] = set()  # by the code, which has looked at their values
        self._labelled: set[Random] = set()
        self.draws: dict[str, list[Random]] = {}
        """Those labelled so far, by name."""
        self.earlier_recordings: set[Any] = set()

    def own(self, name: str, view: View) -> None:
        """Declares a named tensor. A draw within several has the first one's name."""
        self._owners[view.memory].append((name, view))
        self._owner_index.pop(view.memory, None)

    def inherit(self, name: str, draws: Sequence[Random]) -> None:
        """Declares the draws that earlier recordings gave this tensor's name."""
        self._inherited[name] = draws

    def label_look(self, name: str, recipe: Recipe) -> None:
        """Labels what the code looks at, before it is known which tensors that will reach."""
        self._label([(name, recipe)], (), lambda: Uses(Readings(recipe.steps), Readings(), set()))
        self._seen.update(recipe.random)
        for step in recipe.random:
            step.is_settled |= step in self._labelled
        if recipe.view.layout.count > 1:
            self._looked_at.note_steps(recipe.steps)
            self._looked_at.note(recipe.view, recipe.time)

    def label(self, recipes: Sequence[tuple[str, Recipe]], others: Sequence[Recipe] = ()) -> None:
        """Labels all that reaches these named tensors, which are in the model's order. `others` are
        the rest of the model."""
        self._label(recipes, others, lambda: Uses.of([*(recipe for _, recipe in recipes), *others]))

    def _label(
        self,
        recipes: Sequence[tuple[str, Recipe]],
        others: Sequence[Recipe],
        find_uses: Callable[[], Uses],
    ) -> None:
        names: dict[Random, str] = {}
        fresh: dict[str, list[Random]] = defaultdict(list)
        live = {step for recipe in others for step in recipe.random}
        for reached, recipe in recipes:
            for step in recipe.random:
                live.add(step)
                if step.key is not None or step.label is not None:
                    continue
                if step not in names:
                    names[step] = self._place(step) or reached
                    fresh[names[step]].append(step)
                step.is_shared |= names[step] != reached

        # A tensor may have been replaced, while its draws live on in others.
        namesakes: dict[str | None, list[Random]] = defaultdict(list)
        for step in live:
            if step.label is not None and step not in self._labelled:
                self.earlier_recordings.add(step.label.recording)
                if fresh and not step.label.edit:
                    namesakes[self._name_of(step.label)].append(step)

        uses: Uses | None = None
        for name, steps in fresh.items():
            labelled = self.draws.setdefault(name, [])
            inherited = list(self._inherited.get(name, ()))
            if strangers := [step for step in namesakes.get(name, ()) if step not in inherited]:
                results = [*(recipe for _, recipe in recipes), *others]
                inherited += _sharing_words(strangers, steps, results)
            self._labelled.update(steps)
            if len(steps) == 1 and not labelled and not inherited:
                steps[0].label = Label(self._recording, name, 0)
            else:
                uses = uses or find_uses()
                earlier = [s for s in inherited if s.is_shared or s in live or s in self._seen]
                claims = _Claims(earlier, labelled, uses, self._looked_at, self._seen)
                steps.sort(key=lambda step: step.time)
                for step in steps:
                    step.label = Label(self._recording, name, claims.repeat_of(step))
            labelled += steps

    def _place(self, step: Random) -> str | None:
        """Numbers a draw's elements, and names the tensor that it lies in, if there is one."""
        view = step.writes[0]
        for name, owned in self._owners_near(view):
            if owned.dtype == view.dtype and _layouts.within(view.layout, owned.layout):
                step.numbering = Numbering.of(owned.layout)
                return name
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
    """Index ranges already drawn under one name's own key."""

    def __init__(
        self,
        inherited: Sequence[Random],
        labelled: Sequence[Random],
        uses: Uses,
        looked_at: Readings,
        seen: set[Random],
    ) -> None:
        self._inherited, self._seen = set(inherited), seen
        self._results = uses.results
        self._copied, self._summarized = (uses.elementwise, looked_at), uses.by_statistics
        self._claims: Spans[tuple[Draw, Layout]] = Spans()
        self._tensors: Counter[Memory | None] = Counter()
        self._all_taken = False
        self._repeats = 0
        for step in (*inherited, *labelled):
            assert step.label is not None
            self._repeats = max(self._repeats, step.label.repeat)
            if step.label.repeat == 0:
                self._claim(step)

    def repeat_of(self, step: Random) -> int:
        """0 if the draw can use the name's own key, or else the number to fold into that."""
        if self._all_taken or (self._tensors and self._collides(step)):
            self._repeats += 1
            return self._repeats
        self._claim(step)
        return 0

    def _claim(self, step: Random) -> None:
        if not isinstance(step, Draw):
            self._all_taken = True
            return
        has_left = step in self._seen or step.is_shared
        self._tensors[None if has_left else _first_memory(step)] += 1
        for indices in _indices(step):
            self._claims.add(indices, (step, indices))

    def _collides(self, step: Random) -> bool:
        if not isinstance(step, Draw):
            return True
        view = step.writes[0]
        was_read = self._has_a_living_original(view) or any(
            reads.has_any(view) for reads in (*self._copied, self._summarized)
        )
        if not was_read and self._tensors.keys() == {_first_memory(step)}:
            return False
        return any(
            _layouts.overlap(indices, claimed) and not self._replaces(step, earlier)
            for indices in _indices(step)
            for earlier, claimed in self._claims.near(indices)
        )

    def _has_a_living_original(self, view: View) -> bool:
        """Whether it is a deep copy of a tensor that is still in the model."""
        return not self._results.isdisjoint(view.memory.lineage[1:])

    def _replaces(self, step: Draw, earlier: Draw) -> bool:
        """Whether nothing is left of the earlier draw, where the two have the same indices."""
        if _first_memory(step) is not _first_memory(earlier) or step.numbering != earlier.numbering:
            return False
        if earlier in self._seen and earlier.dist == step.dist:
            return False  # A rejection loop would get the same values for ever.
        view = step.writes[0]
        if self._has_a_living_original(view):
            return False
        if earlier.is_shared and earlier in self._inherited:
            return False
        if any(reads.has_between(view, earlier.time, step.time) for reads in self._copied):
            return False
        if not self._summarized.has_between(view, earlier.time, step.time):
            return True
        # Only a statistic of the earlier draw is left. Sharing its words would give the same values
        # again, or a second statistic that follows the first.
        is_summarized_too = self._summarized.has_between(view, step.time, _steps.now())
        return earlier.dist != step.dist and not is_summarized_too


def _sharing_words(
    earlier: Sequence[Random], steps: Sequence[Random], results: Sequence[Recipe]
) -> Sequence[Random]:
    """The earlier draws, unless what is left of them and of these steps has no index in common."""
    if not all(
        isinstance(step, Draw) and not (step.label and step.label.repeat)
        for step in (*earlier, *steps)
    ):
        return earlier
    left: dict[Step, list[Layout]] = {step: [] for step in (*earlier, *steps)}
    for recipe in results:
        if not left.keys().isdisjoint(recipe.steps):
            for step, positions in _needs.sources(recipe, [row_major(recipe.view.layout.shape)]):
                if isinstance(step, Draw) and step in left:
                    left[step] += _indices(step, positions)
    old, new = ([indices for step in group for indices in left[step]] for group in (earlier, steps))
    return (
        earlier if any(_layouts.overlap(a, b.without_repeats()) for a in old for b in new) else ()
    )


def _first_memory(draw: Draw) -> Memory:
    """The tensor's first memory, which identifies it through casts and later recordings."""
    return draw.writes[0].memory.lineage[-1]


def _indices(draw: Draw, positions: Layout | None = None) -> list[Layout]:
    assert draw.numbering is not None
    frame, index, _ = draw.numbering
    return [
        indices
        for (indices,) in _layouts.translate((positions or draw.writes[0].layout,), frame, index)
    ]
