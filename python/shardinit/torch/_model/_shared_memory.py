"""Refuses to part tensors that share memory, which only one call can allocate together."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn import Module

from shardinit.torch._compat import _modes, _tensors
from shardinit.torch._model import _slots
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._slots import Held
from shardinit.torch._record import _left_behind
from shardinit.torch._record._left_behind import footprint
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._sharding import _layouts, _wrappers
from shardinit.torch._sharding._spans import Spans


class _Recorded(NamedTuple):
    """Where a tensor was when `deferred` returned. PyTorch cannot swap a tensor that has a weak
    reference, so its module stands for it."""

    model: weakref.ref[Module]
    module: weakref.ref[Module]


_users: weakref.WeakKeyDictionary[torch.UntypedStorage, Spans[_Recorded]] = (
    weakref.WeakKeyDictionary()
)
"""For each meta storage that has had several tensors, by their bytes."""


def _deferred(held: Iterable[Held]) -> Iterator[tuple[Held, torch.Tensor]]:
    for one in held:
        local = _wrappers.unwrap(one.tensor)
        if isinstance(local, DeferredTensor) and local.layout == torch.strided and local.numel():
            yield one, local


def _path(entry: TensorEntry) -> str:
    """In the whole model. Its name may be that of the tensor which it was tied to."""
    slot = entry.slots[0]
    record = _slots.record_of(slot.module)
    return slot.path if record is None else _slots.join(record.path, slot.attribute)


def _to_allocate(entries: Sequence[TensorEntry]) -> Iterator[TensorEntry]:
    return (e for e in entries if e.recipe is not None and not e.is_real and e.local.numel())


def note_recorded(model: Module, held: Iterable[Held]) -> None:
    groups = defaultdict(list)
    for one, local in _deferred(held):
        groups[local.untyped_storage()].append((one, local))
    for storage, group in groups.items():
        for one, local in group if len(group) > 1 else ():
            for slot in one.slots:
                user = _Recorded(weakref.ref(model), weakref.ref(slot.module))
                _users.setdefault(storage, Spans()).add(footprint(local), user)


def note_materialized(entries: Sequence[TensorEntry]) -> None:
    """Call it before they leave their meta storages. It serves for the ties that no recording has
    seen in a model, such as those of plain code."""
    for entry in _to_allocate(entries):
        if _tensors.holder_count(entry.local.untyped_storage()) > 1:
            _left_behind.note_materialized(_path(entry), entry.local)


def refuse_parted(named: Sequence[tuple[str, Module]], entries: Sequence[TensorEntry]) -> None:
    with _modes.without_modes():
        for entry in _to_allocate(entries):
            if (name := _left_behind.materialized_from(entry.local)) is not None:
                raise ValueError(
                    f"{_path(entry)!r} shares memory with {name!r}, which an earlier call "
                    "materialized without it, so they would be untied: build the model again, "
                    "and materialize a module that holds both in one call"
                )
        if _users and _objection(named, entries):
            gc.collect()  # A model that was dropped may live on in a cycle.
            if text := _objection(named, entries):
                raise ValueError(text)


def _objection(named: Sequence[tuple[str, Module]], entries: Sequence[TensorEntry]) -> str | None:
    modules, tensors = {id(module) for _, module in named}, {id(e.tensor) for e in entries}
    for entry in _to_allocate(entries):
        if (users := _users.get(storage := entry.local.untyped_storage())) is None:
            continue
        for user in users.near(own := footprint(entry.local)):
            model, module = user.model(), user.module()
            if model is None or module is None or id(module) in modules:
                continue
            for other, local in _deferred(_slots.tensors([("", module)]).values()):
                if id(other.tensor) in tensors or local.untyped_storage() is not storage:
                    continue
                if not _layouts.overlap(own, footprint(local)):
                    continue
                for path in (path for path, one in _slots.modules(model) if one is module):
                    name = _slots.join(path, other.slots[0].path)
                    return (
                        f"{_path(entry)!r} shares memory with {name!r}, which this call leaves "
                        "out, so they would be untied: materialize a module that holds both in one "
                        "call, or first delete the layer that this rank does not need"
                    )
    return None
