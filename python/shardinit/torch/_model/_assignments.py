"""Follows `init_fn`, or a module's defaults, where they put other tensors in the modules."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import Module

from shardinit.torch._compat import _tensors
from shardinit.torch._model import _slots
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._slots import Slot
from shardinit.torch._record._function_mode import FunctionMode
from shardinit.torch._sharding import _wrappers


def put_back(entry: TensorEntry, functions: FunctionMode) -> None:
    for slot in entry.slots:
        if "." not in slot.attribute:
            slot.store[slot.attribute] = entry.tensor
    if entry.shard is None:
        functions.stand_ins.pop(id(entry.tensor), None)


def follow(
    named: Sequence[tuple[str, Module]],
    entries: Sequence[TensorEntry],
    functions: FunctionMode,
    new_entry: Callable[[torch.Tensor, list[Slot], TensorEntry | None], TensorEntry],
) -> list[TensorEntry]:
    """The model's entries as they are now. `new_entry` is also given the one that it replaces."""
    known = {id(entry.tensor): entry for entry in entries}
    earlier = {}
    for entry in (entry for entry in entries if is_dense(entry.local)):
        earlier[entry.slots[0].module, entry.slots[0].attribute] = entry
        current, *others = (slot.store.get(slot.attribute, entry.tensor) for slot in entry.slots)
        is_sharded = entry.shard is not None
        if is_sharded and not entry.is_decided and any(other is not current for other in others):
            raise ValueError(
                f"the model's code undoes the tie of the sharded {entry.name!r}, which would "
                "give other weights than without sharding: untie it before sharding"
            )
        if current is entry.tensor:
            continue
        is_new = isinstance(current, torch.Tensor) and id(current) not in known
        if entry.is_decided:
            put_back(entry, functions)
        elif is_new and is_sharded and not _tensors.is_dtensor(current):
            if _wrappers.is_wrapper(current):
                raise ValueError(
                    f"the model's code makes a {type(current).__name__} of the sharded "
                    f"{entry.name!r}: do that before sharding"
                )
            functions.stand_ins[id(entry.tensor)] = entry.tensor, current
            put_back(entry, functions)

    root, model = named[0]
    return [
        known.get(id(tensor))
        or new_entry(tensor, slots, earlier.get((slots[0].module, slots[0].attribute)))
        for tensor, slots in _slots.tensors(_slots.modules(model, root)).values()
    ]
