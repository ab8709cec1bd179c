"""Finds each tensor's recording, and keeps it for drawing the tensor again."""

from collections.abc import Iterator, Sequence

from torch.nn import Module

from shardinit.torch._compat import _tensors
from shardinit.torch._model import _slots
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._slots import ModuleRecord, SlotRecord, slot_record_of
from shardinit.torch._record import _edit_keys, _initial_values, _published
from shardinit.torch._record._identities import Identity, Recording, identity_of
from shardinit.torch._sharding._tensor_parallel import says_it_is_split
from shardinit.torch._tape import _steps, _unshard
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Memory, Moment, Unknown


def attach_recipe(entry: TensorEntry, time: int) -> None:
    """From the tape for a deferred tensor, and from its module's record for a real one."""
    view = None if entry.is_real else _published.recorded_view(entry.local)
    is_marked = entry.shard is not None and not _tensors.is_dtensor(entry.tensor)
    if view is not None:
        entry.is_on_tape = True
        entry.recorded = _unshard.recipe_of(Moment(view, time), entry.shard)
        entry.identity = _own_identity(entry) or identity_of_slot(entry)
        was_marked = (
            entry.shard is None and (earlier := slot_record_of(entry.slots)) and earlier.is_marked
        )
        if was_marked and entry.recorded.random and not says_it_is_split(entry.tensor):
            entry.recorded = _faulty(entry, Fault.SPLIT_LOST)
        if entry.recorded.steps or not is_marked:
            return
    if (slot_record := slot_record_of(entry.slots)) is None:
        if view is None and not entry.is_real and entry.slots[0].wrapping is not None:
            entry.recorded = _faulty(entry, Fault.NOT_RECORDED)  # No default makes such a tensor.
        return

    entry.identity, entry.is_on_tape = slot_record.identity, False
    emptied = entry.is_real and (_published.before_emptying(entry.local) or entry.identity.emptied)
    if emptied and emptied.view.layout.shape == entry.local.shape:
        entry.recorded = _unshard.recipe_of(emptied, entry.shard)
    elif emptied and emptied.view.layout.shape == entry.shape:
        entry.recorded = Recipe(*emptied)  # It was sharded after `to_empty`.
    elif not (entry.is_real or is_marked or slot_record.is_materialized):
        entry.recorded = _faulty(entry, Fault.NOT_RECORDED)
    elif was_loaded(entry) or slot_record.view.layout.shape not in (entry.shape, entry.local.shape):
        entry.recorded = _faulty(entry, Fault.REPLACED)
    else:
        entry.recorded = Recipe(slot_record.view, slot_record.time or time)


def was_loaded(entry: TensorEntry) -> bool:
    """Whether this real tensor has taken the place of a recorded one."""
    slot_record = slot_record_of(entry.slots)
    return entry.is_real and slot_record is not None and not slot_record.is_materialized


def was_materialized(entry: TensorEntry) -> bool:
    """Whether `materialize` has given this real tensor, or one in its place, recorded values."""
    slot_record = slot_record_of(entry.slots)
    return entry.is_real and slot_record is not None and slot_record.is_materialized


def _own_identity(entry: TensorEntry) -> Identity | None:
    identity = identity_of(entry.local)
    fits = identity and (identity.shape == entry.local.shape or identity.shape == entry.shape)
    return identity if fits else None


def identity_of_slot(entry: TensorEntry) -> Identity | None:
    """The name that its module had for this attribute when it was recorded."""
    slot = entry.slots[0]
    if (record := _slots.record_of(slot.module)) is None:
        return None
    name = _slots.join(record.path, slot.attribute)
    if (slot_record := record.tensors.get(slot.attribute)) and slot_record.identity.name == name:
        return slot_record.identity
    return Identity(record.recording, name, entry.shape)


def _faulty(entry: TensorEntry, fault: Fault) -> Recipe:
    view = _initial_values.new_view(entry.shape, entry.local.dtype)
    _steps.append(Unknown(view, fault))
    return Recipe(view, _steps.now())


def remember(named: Sequence[tuple[str, Module]], entries: Sequence[TensorEntry]) -> None:
    """After `materialize`: each module keeps its tensors' recordings, without that call's rules and
    `init_fn`."""
    _edit_keys.note_materialized([entry.recorded for entry in entries if entry.recorded])
    kept: dict[Module, dict[str, SlotRecord]] = {}
    for entry in entries:
        if entry.recorded is not None:
            if entry.is_real:
                _published.forget_emptying(entry.local)
            name = entry.identity or Identity(Recording(), entry.name, entry.shape)
            name.recording.materialized.add(name.name)
            identity = Identity(name.recording, name.name, entry.shape)
            slot_record = SlotRecord(identity, entry.recorded.view, entry.recorded.time)
        elif (earlier := slot_record_of(entry.slots)) is not None:
            slot_record = earlier
        else:
            continue
        for slot in entry.slots:
            kept.setdefault(slot.module, {})[slot.attribute] = slot_record

    for path, module in named:
        if (record := _slots.record_of(module)) is None and module in kept:
            record = vars(module)[_slots.RECORD] = ModuleRecord(Recording(), path)
        if record is not None:
            record.tensors = kept.get(module, {})


def kept_memories(named: Sequence[tuple[str, Module]]) -> Iterator[Memory]:
    """Those of the recordings that these modules keep."""
    for _, module in named:
        if (record := _slots.record_of(module)) is not None:
            yield from (slot_record.view.memory for slot_record in record.tensors.values())
