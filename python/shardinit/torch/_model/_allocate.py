"""Memory for a model's meta tensors, and its way into the model."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.nn import Module

from shardinit.torch import _compat
from shardinit.torch._model import _slots
from shardinit.torch._model._inventory import TensorEntry
from shardinit.torch._record import _watch
from shardinit.torch._sharding._shards import layout_of

_ALIGNMENT = 16  # of the widest element


class Allocator:
    """Tensors that overlap on meta get memory that overlaps in the same way."""

    def __init__(self, entries: Sequence[TensorEntry], device: torch.device) -> None:
        self._device = device
        self._shared: dict[TensorEntry, torch.Tensor] = {}
        sharers = defaultdict(list)
        for entry in entries:
            if not entry.is_real and entry.local.numel():
                sharers[entry.local.untyped_storage()].append(entry)
        for group in sharers.values():
            for cluster in _overlapping(group) if len(group) > 1 else ():
                self._allocate_together(cluster)

    def allocate(self, entry: TensorEntry) -> torch.Tensor:
        if entry in self._shared:
            return self._shared[entry]
        like = entry.local
        if like.is_contiguous():
            return torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=self._device
            )
        distinct = layout_of(like).without_repeats().shape
        if distinct != like.shape and entry.binding is not None and entry.rule is None:
            return torch.empty(distinct, dtype=like.dtype, device=self._device).expand(like.shape)
        return torch.empty_like(like, device=self._device)

    def _allocate_together(self, cluster: list[TensorEntry]) -> None:
        start = min(_byte_range(each).start for each in cluster) // _ALIGNMENT * _ALIGNMENT
        stop = max(_byte_range(each).stop for each in cluster)
        storage = torch.empty(
            stop - start, dtype=torch.uint8, device=self._device
        ).untyped_storage()
        for entry in cluster:
            shape, strides, offset = layout_of(entry.local)
            tensor = torch.empty(0, dtype=entry.local.dtype, device=self._device)
            tensor.set_(storage, offset - start // tensor.itemsize, shape, strides)
            self._shared[entry] = tensor


def _byte_range(entry: TensorEntry) -> range:
    layout, size = layout_of(entry.local), entry.local.itemsize
    return range(layout.offset * size, (layout.last + 1) * size)


def _overlapping(group: list[TensorEntry]) -> list[list[TensorEntry]]:
    clusters: list[list[TensorEntry]] = []
    reach = 0
    for entry in sorted(group, key=lambda each: _byte_range(each).start):
        if _byte_range(entry).start >= reach:
            clusters.append([])
        clusters[-1].append(entry)
        reach = max(reach, _byte_range(entry).stop)
    return [cluster for cluster in clusters if len(cluster) > 1]


def install(named: Sequence[tuple[str, Module]], made: dict[TensorEntry, torch.Tensor]) -> None:
    """Gives each tensor its new memory. The objects stay, and so do their ties and attributes."""
    for entry, local in made.items():
        tensor = entry.tensor
        _watch.unwatch(tensor)
        _compat.become(
            tensor, _compat.with_local(tensor, local) if _compat.is_dtensor(tensor) else local
        )
    for _, module in named:
        if _slots.RECORD in vars(module):
            vars(module)[_slots.RECORD] = None


def refresh_fsdp_references(
    named: Sequence[tuple[str, Module]], entries: Sequence[TensorEntry]
) -> None:
    """Has FSDP2 and its like point their own records at the new memory."""
    if any(map(_compat.watches_conversions, {type(module) for _, module in named})):
        # PyTorch swaps a DTensor's attributes away when it converts one.
        attributes = [(each.tensor, dict(vars(each.tensor))) for each in entries]
        _compat.announce_conversion(named[0][1])
        for tensor, kept in attributes:
            vars(tensor).update(kept | vars(tensor))
