"""A move to another device, without a step on the tape.

Keys follow from the tape, and `.to("cpu")` leaves nothing on it. So that a model has the same bits
on every device, a moved tensor and its source are twins: two storages with one memory. When one is
written it keeps that memory, and the others get copies, which matter only if they are still used.
"""

import weakref
from dataclasses import dataclass, field

import torch

from shardinit.torch._record._edit_keys import Provenance, Source
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._tape._steps import Attachment, Copy, Memory, View, Write

_MAY_BE_AN_ALIAS = "_shardinit_may_be_an_alias"  # an attribute of a storage


class CopyBeforeWrite(Copy):
    """What a twin had when another was written. It does not count as a read of that one."""

    __slots__ = ()


@dataclass
class _Twins(Attachment):
    storages: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)


def has_twins(memory: Memory) -> bool:
    return _Twins in memory.attachments


def keeps_layout(tensor: torch.Tensor) -> bool:
    """Whether PyTorch's copy of it would have its strides and its bytes."""
    return _layouts.is_dense(layout_of(tensor)) and not tensor.is_conj() and not tensor.is_neg()


def join(memory: Memory, *storages: torch.UntypedStorage) -> None:
    _Twins.of(memory).storages.update(storages)


def mark_as_possible_alias(twin: torch.Tensor) -> None:
    """For a DTensor's move to its own device, which looks the same with `copy=True`."""
    setattr(twin.untyped_storage(), _MAY_BE_AN_ALIAS, True)


def part(
    memory: Memory, storage: torch.UntypedStorage, keeps_memory: bool
) -> list[tuple[torch.UntypedStorage, Memory]]:
    """The storages that leave the memory, each with its own copy."""
    twins = _Twins.of(memory).storages
    others = [twin for twin in twins if twin is not storage]
    if others and getattr(storage, _MAY_BE_AN_ALIAS, False):
        identity = Provenance.of(memory).identity
        name = repr(identity.name) if identity else "deferred tensor"
        raise ValueError(
            f"code writes to the result of moving the sharded {name} to the device that it is on, "
            "which may or may not be a copy: write to the tensor itself, or to a clone"
        )
    if others and not keeps_memory:
        twins.discard(storage)
        return [(storage, _copy_of(memory, storage))]
    del memory.attachments[_Twins]
    return [(twin, _copy_of(memory, twin)) for twin in others]


def _copy_of(memory: Memory, storage: torch.UntypedStorage) -> Memory:
    copy = Memory(memory.dtype, memory.layout)
    identity = Provenance.of(memory).identity
    copy.attachments[Provenance] = Provenance(identity, sources=[Source(memory)])
    count = storage.nbytes() // memory.dtype.itemsize
    is_all = memory.layout.count == count and _layouts.is_nested(memory.layout)
    source = View(memory, memory.dtype, memory.layout if is_all else Layout((count,), (1,)))
    if memory.writes:
        view = source._replace(memory=copy)
        copy.add(Write(CopyBeforeWrite(view, source), view))
    return copy
