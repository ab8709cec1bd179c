"""A move to another device, without a step on the tape.

Keys follow from the tape, and `.to("cpu")` leaves nothing on it. So that a model has the same bits
on every device, a moved tensor and its source are twins: two storages with one memory. When one is
written it keeps that memory, and the others get copies, which matter only if they are still used.
"""

import weakref

import torch

from shardinit._warnings import LostWriteWarning, warn
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._tape._steps import Copy, Memory, View, Write

_MAY_BE_AN_ALIAS = "_shardinit_may_be_an_alias"  # an attribute of a storage


class CopyBeforeWrite(Copy):
    """What a twin had when another was written. It does not count as a read of that one."""

    __slots__ = ()


def keeps_layout(tensor: torch.Tensor) -> bool:
    """Whether PyTorch's copy of it would have its strides and its bytes."""
    layout = layout_of(tensor)
    is_dense = _layouts.is_nested(layout) and layout.last - layout.offset + 1 == layout.count
    return is_dense and not tensor.is_conj() and not tensor.is_neg()


def join(memory: Memory, *storages: torch.UntypedStorage) -> None:
    if memory.twins is None:
        memory.twins = weakref.WeakSet()
    memory.twins.update(storages)


def mark_as_possible_alias(twin: torch.Tensor) -> None:
    """For a DTensor's move to its own device, which looks the same with `copy=True`."""
    setattr(twin.untyped_storage(), _MAY_BE_AN_ALIAS, True)


def part(
    memory: Memory, storage: torch.UntypedStorage, keeps_memory: bool
) -> list[tuple[torch.UntypedStorage, Memory]]:
    """The storages that leave the memory, each with its own copy."""
    assert memory.twins is not None
    others = [each for each in memory.twins if each is not storage]
    if others and getattr(storage, _MAY_BE_AN_ALIAS, False):
        name = repr(memory.named_after.name) if memory.named_after else "a deferred tensor"
        warn(
            LostWriteWarning,
            f"code writes to the result of moving the sharded {name} to the device that it is on, "
            "which counts as a copy here: write to the tensor itself, or to a clone",
        )
    if others and not keeps_memory:
        memory.twins.discard(storage)
        return [(storage, _copy_of(memory, storage))]
    memory.twins = None
    return [(each, _copy_of(memory, each)) for each in others]


def _copy_of(memory: Memory, storage: torch.UntypedStorage) -> Memory:
    copy = Memory(memory.dtype, memory.layout)
    copy.named_after, copy.expected_version = memory.named_after, memory.expected_version
    count = storage.nbytes() // memory.dtype.itemsize
    is_all = memory.layout.count == count and _layouts.is_nested(memory.layout)
    source = View(memory, memory.dtype, memory.layout if is_all else Layout((count,), (1,)))
    if memory.writes:
        view = source._replace(memory=copy)
        copy.add(Write(CopyBeforeWrite(view, source), view))
    return copy
