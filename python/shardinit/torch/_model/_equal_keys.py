"""Refuses tensors that are meant to be independent, but would be drawn with one key."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from shardinit import Key, _rules
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._names import Names
from shardinit.torch._model._slots import KEYS, Held
from shardinit.torch._record._identities import Recording
from shardinit.torch._record._twins import CopyBeforeWrite
from shardinit.torch._tape._steps import Random


def refuse(entries: Sequence[TensorEntry], names: Names, key: Key) -> None:
    _refuse_two_recordings(entries, names)
    _refuse_key_of_kept(entries, key)
    _refuse_repeated_draws(entries)


def _refuse_two_recordings(entries: Sequence[TensorEntry], names: Names) -> None:
    """An edit may have brought together the draws of two models that had the same names."""
    draws = [
        (step.label, entry.name)
        for entry in entries
        for step in (entry.recipe.random if entry.recipe else ())
        if step.label is not None and step.label.recording is not None
    ]
    if len({label.recording for label, _ in draws}) < 2:
        return
    users: dict[tuple[str, int, int], dict[Recording, str]] = defaultdict(dict)
    for (recording, name, repeat, edit), reached in draws:
        known = users[names.unaliased(recording, name), repeat, edit]
        for other, other_reached in known.items():
            is_related = other in recording.builds_on or recording in other.builds_on
            if other is not recording and (edit or not is_related):
                raise ValueError(
                    f"{_rules.listed(dict.fromkeys([other_reached, reached]))} have values from "
                    f"two calls of deferred that each drew a {name!r}, and those would be equal: "
                    "build both models inside one deferred call"
                )
        known.setdefault(recording, reached)


class _Drawn(dict[str, tuple[Key, str, Recording]]):
    """By a module's attribute: the key and the name that it was drawn with, and its recording."""

    def __deepcopy__(self, memo: object) -> "_Drawn":
        return _Drawn(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()  # so that loading a model does not need this package


def remember(entries: Sequence[TensorEntry], key: Key) -> None:
    """After `materialize`."""
    for entry in entries:
        if entry.recipe and entry.recipe.random:
            attributes, name = vars(entry.slots[0].module), entry.slots[0].attribute
            drawn = attributes[KEYS] = attributes.get(KEYS) or _Drawn()
            drawn[name] = key, entry.name, _recording_of(entry)


def keys_in_use(real: Iterable[Held | TensorEntry]) -> dict[tuple[Key, str], Recording]:
    slots = (slot for tensor in real for slot in tensor.slots)
    found = (vars(slot.module).get(KEYS, {}).get(slot.attribute) for slot in slots)
    return {(key, name): recording for key, name, recording in filter(None, found)}


def _recording_of(entry: TensorEntry) -> Recording:
    return entry.identity.recording if entry.identity else Recording()


def _refuse_key_of_kept(entries: Sequence[TensorEntry], key: Key) -> None:
    """A layer that is inserted into a materialized model has the name that another once had."""
    taken, clashing = keys_in_use(entry for entry in entries if entry.is_kept), []
    for entry in entries:
        own = _recording_of(entry)
        if not (taken or own.keys_in_use):
            continue
        earlier = taken.get((key, entry.name)) or own.keys_in_use.get((key, entry.name), own)
        if earlier is not own and entry.recipe and entry.recipe.random:
            clashing.append(entry.name)
    if clashing:
        raise ValueError(
            f"older tensors of this model were drawn with this key under the names "
            f"{_rules.listed(clashing, 5)}, and the new ones would be equal: pass another key"
        )


def _refuse_repeated_draws(entries: Sequence[TensorEntry]) -> None:
    """Plain code's draw takes over the key of the values that it replaces, which a copy on another
    device, or a sharded one, may have kept unseen."""
    recipes = [(entry.name, entry.recipe) for entry in entries if entry.recipe and entry.is_on_tape]
    replacing = {
        step.label: step.time for _, recipe in recipes for step in recipe.random if _replaces(step)
    }
    for name, recipe in recipes if replacing else ():
        for step in recipe.random:
            if not step.label or replacing.get(step.label, step.time) == step.time:
                continue
            is_moved = any(isinstance(other, CopyBeforeWrite) for other in recipe.steps)
            if is_moved or not _replaces(step):
                raise ValueError(
                    f"{name!r} is a moved or sharded copy of the values that {step.label.name!r} "
                    "had before it was drawn again, and the two would be equal: clone the tensor "
                    "before you move or shard it"
                )


def _replaces(step: Random) -> bool:
    return bool(step.edit and step.label and not step.label.edit)
