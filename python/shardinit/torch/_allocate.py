"""Memory for a model's meta tensors, and its way into the model."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.nn import Module

from shardinit.torch import _compat, _slots, _watch
from shardinit.torch._shards import layout_of
from shardinit.torch._targets import Target

_ALIGNMENT = 16  # of the widest element


class Allocator:
    """Tensors that overlap on meta get memory that overlaps in the same way."""

    def __init__(self, targets: Sequence[Target], device: torch.device) -> None:
        self._device = device
        self._shared: dict[Target, torch.Tensor] = {}
        sharers = defaultdict(list)
        for target in targets:
            if not target.is_real and target.local.numel():
                sharers[target.local.untyped_storage()].append(target)
        for group in sharers.values():
            for cluster in _overlapping(group) if len(group) > 1 else ():
                self._allocate_together(cluster)

    def allocate(self, target: Target) -> torch.Tensor:
        if target in self._shared:
            return self._shared[target]
        like = target.local
        if like.is_contiguous():
            return torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=self._device
            )
        distinct = layout_of(like).without_repeats().shape
        if distinct != like.shape and target.binding is not None and target.rule is None:
            return torch.empty(distinct, dtype=like.dtype, device=self._device).expand(like.shape)
        return torch.empty_like(like, device=self._device)

    def _allocate_together(self, cluster: list[Target]) -> None:
        start = min(_byte_range(each).start for each in cluster) // _ALIGNMENT * _ALIGNMENT
        stop = max(_byte_range(each).stop for each in cluster)
        storage = torch.empty(
            stop - start, dtype=torch.uint8, device=self._device
        ).untyped_storage()
        for target in cluster:
            shape, strides, offset = layout_of(target.local)
            tensor = torch.empty(0, dtype=target.local.dtype, device=self._device)
            tensor.set_(storage, offset - start // tensor.itemsize, shape, strides)
            self._shared[target] = tensor


def _byte_range(target: Target) -> range:
    layout, size = layout_of(target.local), target.local.itemsize
    return range(layout.offset * size, (layout.last + 1) * size)


def _overlapping(group: list[Target]) -> list[list[Target]]:
    clusters: list[list[Target]] = []
    reach = 0
    for target in sorted(group, key=lambda each: _byte_range(each).start):
        if _byte_range(target).start >= reach:
            clusters.append([])
        clusters[-1].append(target)
        reach = max(reach, _byte_range(target).stop)
    return [cluster for cluster in clusters if len(cluster) > 1]


def install(named: Sequence[tuple[str, Module]], made: dict[Target, torch.Tensor]) -> None:
    """Gives each tensor its new memory. The objects stay, and so do their ties and attributes."""
    for target, local in made.items():
        tensor = target.tensor
        _watch.unwatch(tensor)
        _compat.become(
            tensor, _compat.with_local(tensor, local) if _compat.is_dtensor(tensor) else local
        )
    for _, module in named:
        if _slots.RECORD in vars(module):
            vars(module)[_slots.RECORD] = None


def announce(named: Sequence[tuple[str, Module]], targets: Sequence[Target]) -> None:
    """Has FSDP2 and its like point their own records at the new memory."""
    if any(map(_compat.watches_conversions, {type(module) for _, module in named})):
        # PyTorch swaps a DTensor's attributes away when it converts one.
        attributes = [(each.tensor, dict(vars(each.tensor))) for each in targets]
        _compat.announce_conversion(named[0][1])
        for tensor, kept in attributes:
            vars(tensor).update(kept | vars(tensor))
