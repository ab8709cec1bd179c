"""Refuses a rule or an `init_fn` that parts a copy from its original, such as an averaged model."""

from collections import defaultdict
from collections.abc import Sequence

from shardinit import Constant, _rules
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._slots import Kind
from shardinit.torch._tape import _recipe
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Moment


def origin_of(recipe: Recipe) -> object:
    """Equal for two recipes if one is a copy or a cast of the other."""
    view, time = _recipe.before_copies(Moment(recipe.view, recipe.time), through_casts=True)
    return view, next(view.memory.writes_before(time, view.layout), None)


def _outcome(entry: TensorEntry) -> object:
    assert entry.recipe is not None
    if isinstance(entry.rule, Constant):
        return entry.rule
    return entry.recipe is entry.recorded, frozenset(entry.recipe.random)


def refuse_parted(entries: Sequence[TensorEntry]) -> None:
    if all(entry.recipe is entry.recorded for entry in entries):
        return
    groups: dict[object, list[TensorEntry]] = defaultdict(list)
    for entry in entries:
        if entry.recorded and entry.recorded.random and entry.kind is not Kind.ATTRIBUTE:
            groups[origin_of(entry.recorded)].append(entry)

    parted = []
    for first, *rest in groups.values():
        for other in rest:
            is_alias = other.local.untyped_storage() is first.local.untyped_storage()
            if is_alias or other.name == first.name or _outcome(other) == _outcome(first):
                continue
            assert other.recipe is not None and first.recipe is not None
            if origin_of(other.recipe) != origin_of(first.recipe):
                parted.append((other.name, first.name))
    if parted:
        raise ValueError(
            f"{parted[0][0]!r} is a copy of {parted[0][1]!r}, and the rules or init_fn would make "
            f"them differ (in all: {_rules.listed([name for name, _ in parted], 5)}). Initialize "
            "inside the function that deferred calls: before the copy if they must be equal, as "
            "for an averaged model, or else after it"
        )
