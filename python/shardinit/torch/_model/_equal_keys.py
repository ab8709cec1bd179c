"""Refuses tensors that are meant to be independent, but would be drawn with one key."""

from collections import defaultdict
from collections.abc import Sequence

from shardinit import Key, _rules
from shardinit.torch._model import _recordings
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._names import Names
from shardinit.torch._record._identities import Recording
from shardinit.torch._record._twins import CopyBeforeWrite
from shardinit.torch._tape._steps import Draw, Random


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


def _refuse_key_of_kept(entries: Sequence[TensorEntry], key: Key) -> None:
    """A layer that is inserted into a materialized model has the name that another once had."""
    taken = {
        earlier.drawn_as: (entry, earlier.identity.recording)
        for entry in entries
        if entry.is_kept and (earlier := _recordings.slot_record_of(entry)) and earlier.drawn_as
    }
    for entry in entries if taken else ():
        if not (entry.recipe and entry.recipe.random and (key, entry.name) in taken):
            continue
        old, recording = taken[key, entry.name]
        if entry.identity is None or entry.identity.recording is not recording:
            raise ValueError(
                f"{old.slots[0].path!r} was drawn with this key under the name {entry.name!r}, "
                "which a new tensor has now, and the two would be equal: pass another key"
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
    return isinstance(step, Draw) and step.replaces is not None
