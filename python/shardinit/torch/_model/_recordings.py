"""Finds each tensor's recording, and keeps it for drawing the tensor again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch.nn import Module

from shardinit import _rules
from shardinit._warnings import ExistingValuesWarning, Note, ShardingWarning
from shardinit.torch import _compat
from shardinit.torch._model import _slots
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._names import Names
from shardinit.torch._model._slots import ModuleRecord, Remembered
from shardinit.torch._record import _initial_values, _recorded, _storages
from shardinit.torch._record._recorded import Identity, Recording
from shardinit.torch._record._twins import CopyBeforeWrite
from shardinit.torch._sharding._tensor_parallel import says_it_is_split
from shardinit.torch._tape import _steps, _unshard
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Draw, Fault, Moment, Random, Unknown


def find(entry: TensorEntry, time: int) -> None:
    """A recorded tensor has its own history. Real memory has none, so its module remembers."""
    view = None if entry.is_real else _storages.recorded_view(entry.local)
    is_marked = entry.shard is not None and not _compat.is_dtensor(entry.tensor)
    if view is not None:
        entry.is_on_tape = True
        entry.recorded = _unshard.recipe_of(Moment(view, time), entry.shard)
        entry.identity = _own_identity(entry) or identity_of_slot(entry)
        was_marked = entry.shard is None and (earlier := _remembered(entry)) and earlier.is_marked
        if was_marked and entry.recorded.random and not says_it_is_split(entry.tensor):
            entry.recorded = _faulty(entry, Fault.SPLIT_LOST)
        if entry.recorded.steps or not is_marked:
            return
    if (remembered := _remembered(entry)) is None:
        if view is None and not entry.is_real and _slots.was_pickled(entry.slots[0].module):
            entry.recorded = _faulty(entry, Fault.PICKLED)
        elif view is None and not entry.is_real and entry.slots[0].wrapping is not None:
            entry.recorded = _faulty(entry, Fault.NOT_RECORDED)  # No default makes such a tensor.
        return

    entry.identity, entry.is_on_tape = remembered.identity, False
    emptied = entry.is_real and (_storages.before_emptying(entry.local) or entry.identity.emptied)
    if emptied and emptied.view.layout.shape == entry.local.shape:
        entry.recorded = _unshard.recipe_of(emptied, entry.shard)
    elif not (entry.is_real or is_marked or remembered.is_materialized):
        entry.recorded = _faulty(entry, Fault.NOT_RECORDED)
    elif remembered.view.layout.shape not in (entry.shape, entry.local.shape):
        entry.recorded = _faulty(entry, Fault.RESHAPED)
    else:
        entry.recorded = Recipe(remembered.view, remembered.time or time)
        entry.may_be_stale = entry.is_real and not remembered.is_materialized


def _remembered(entry: TensorEntry) -> Remembered | None:
    records = ((_slots.record_of(slot.module), slot.attribute) for slot in entry.slots)
    found = (record.tensors.get(name) for record, name in records if record is not None)
    return next(filter(None, found), None)


def was_emptied(entry: TensorEntry) -> bool:
    """Whether `to_empty` has made this real tensor of a recorded one, and it is still empty."""
    remembered = _remembered(entry)
    is_emptied = remembered is not None and remembered.identity.emptied is not None
    return is_emptied and not _compat.version(entry.tensor)


def was_loaded(entry: TensorEntry) -> bool:
    """Whether this real tensor has taken the place of a recorded one."""
    remembered = _remembered(entry)
    return entry.is_real and remembered is not None and not remembered.is_materialized


def was_added(entry: TensorEntry) -> bool:
    """Whether its module came after the first recording, which knows nothing of the tensor."""
    records = [_slots.record_of(slot.module) for slot in entry.slots]
    return _remembered(entry) is None and all(each is None or each.was_added for each in records)


def was_materialized(entry: TensorEntry) -> bool:
    """Whether `materialize` has given this real tensor, or one in its place, recorded values."""
    remembered = _remembered(entry)
    return entry.is_real and remembered is not None and remembered.is_materialized


def _own_identity(entry: TensorEntry) -> Identity | None:
    identity = _recorded.identity_of(entry.local)
    return identity if identity and identity.shape in (entry.shape, entry.local.shape) else None


def identity_of_slot(entry: TensorEntry) -> Identity | None:
    """The name that its module had for this attribute when it was recorded."""
    slot = entry.slots[0]
    if (record := _slots.record_of(slot.module)) is None:
        return None
    name = _slots.join(record.path, slot.attribute)
    if (remembered := record.tensors.get(slot.attribute)) and remembered.identity.name == name:
        return remembered.identity
    return Identity(record.recording, name, entry.shape)


def _faulty(entry: TensorEntry, fault: Fault) -> Recipe:
    view = _initial_values.new_view(entry.shape, entry.local.dtype)
    _steps.append(Unknown(view, fault))
    return Recipe(view, _steps.now())


def keep_what_was_released(entries: Sequence[TensorEntry]) -> Iterator[Note]:
    """A second draw has nothing to give a tensor that was only a copy of real values."""
    kept = []
    for entry in entries:
        recipe = entry.recipe if entry.is_real and entry.recipe is entry.recorded else None
        if recipe is not None and recipe.fault is Fault.VALUES_RELEASED and not recipe.random:
            entry.recipe, entry.is_kept = None, True
            kept.append(entry.name)
    if kept:
        yield Note(
            ExistingValuesWarning,
            f"{_rules.listed(kept, 5)} came from large real tensors, which are not kept for "
            "drawing again, so they are left as they are: load them again if they have changed",
        )


def refuse_equal_keys(entries: Sequence[TensorEntry], names: Names) -> None:
    """An edit may have brought together the draws of two models that had the same names."""
    draws = [
        (step.label, each.name)
        for each in entries
        for step in (each.recipe.random if each.recipe else ())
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


def check_repeated_draws(entries: Sequence[TensorEntry]) -> Iterator[Note]:
    """Plain code's draw takes over the key of the values that it replaces, which a copy on another
    device, or a sharded one, may have kept unseen."""
    recipes = [(each.name, each.recipe) for each in entries if each.recipe and each.is_on_tape]
    replacing = {
        step.label: step.time for _, recipe in recipes for step in recipe.random if _replaces(step)
    }
    for name, recipe in recipes if replacing else ():
        for step in recipe.random:
            if not step.label or replacing.get(step.label, step.time) == step.time:
                continue
            if any(isinstance(each, CopyBeforeWrite) for each in recipe.steps):
                raise ValueError(
                    f"{name!r} has the values that {step.label.name!r} had on another device "
                    "before it was drawn again, and the two would be equal: clone it as you move it"
                )
            if not _replaces(step):
                yield Note(
                    ShardingWarning,
                    f"{name!r} is a sharded copy of the values that {step.label.name!r} had before "
                    "it was drawn again, and the two draws have one key: draw before sharding, or "
                    "clone the tensor before you shard the copy",
                )


def _replaces(step: Random) -> bool:
    return isinstance(step, Draw) and step.replaces_shape is not None


def remember(named: Sequence[tuple[str, Module]], entries: Sequence[TensorEntry]) -> None:
    """After `materialize`: each module keeps its tensors' recordings, without that call's rules and
    `init_fn`."""
    kept: dict[Module, dict[str, Remembered]] = {}
    for entry in entries:
        if entry.recorded is not None:
            if entry.is_real:
                _storages.forget_emptying(entry.local)
            name = entry.identity or Identity(Recording(), entry.name, entry.shape)
            name.recording.materialized.add(name.name)
            identity = Identity(name.recording, name.name, entry.shape)
            remembered = Remembered(identity, entry.recorded.view, entry.recorded.time)
        elif (earlier := _remembered(entry)) is not None:
            remembered = earlier
        else:
            continue
        for slot in entry.slots:
            kept.setdefault(slot.module, {})[slot.attribute] = remembered

    for path, module in named:
        if (record := _slots.record_of(module)) is None and module in kept:
            record = vars(module)[_slots.RECORD] = ModuleRecord(Recording(), path, was_seen=False)
        if record is not None:
            record.tensors, record.aliases = kept.get(module, {}), {}
