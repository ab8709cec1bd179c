"""Memory for a model's meta tensors, and its way into the model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from shardinit import _core
from shardinit.torch._compat import _modules, _tensors
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._record import _subclass
from shardinit.torch._record._published import published
from shardinit.torch._sharding import _wrappers
from shardinit.torch._sharding._shards import at, layout_of
from shardinit.torch._tape import _whole
from shardinit.torch._tape._recipe import Recipe

_ALIGNMENT = 16  # of the widest element
_HUGE_PAGES_BYTES = 2**22  # the least for which a kernel asks


class Allocator:
    """Tensors that overlap on meta get memory that overlaps in the same way."""

    def __init__(self, entries: Sequence[TensorEntry]) -> None:
        self.overlapping: dict[TensorEntry, torch.Tensor] = {}
        sharers = defaultdict(list)
        for entry in entries:
            if not entry.is_real and entry.local.numel():
                sharers[entry.local.untyped_storage(), entry.device].append(entry)
        for group in sharers.values():
            for cluster in _overlapping(group) if len(group) > 1 else ():
                self._allocate_together(cluster)

    def allocate(self, entry: TensorEntry) -> torch.Tensor:
        tensor = self._allocate(entry)
        if tensor.nbytes >= _HUGE_PAGES_BYTES and entry not in self.overlapping:
            _ask_for_huge_pages(tensor, entry.recipe)
        if entry.shard and sum(part.local.count for part in entry.shard.parts) < tensor.numel():
            tensor.zero_()  # for its padding
        return tensor.share_memory_() if entry.place.is_shared and tensor.is_cpu else tensor

    def _allocate(self, entry: TensorEntry) -> torch.Tensor:
        if entry in self.overlapping:
            return self.overlapping[entry]
        like, options = entry.local, _options(entry)
        if like.is_contiguous():
            return torch.empty_strided(like.shape, like.stride(), **options)
        distinct = layout_of(like).without_repeats().shape
        if distinct != like.shape and entry.recorded is not None and entry.rule is None:
            return torch.empty(distinct, **options).expand(like.shape)
        dense = torch.empty_like(like)
        return torch.empty_strided(dense.shape, dense.stride(), **options)

    def _allocate_together(self, cluster: list[TensorEntry]) -> None:
        start = min(_byte_range(entry).start for entry in cluster) // _ALIGNMENT * _ALIGNMENT
        stop = max(_byte_range(entry).stop for entry in cluster)
        widest = max(cluster, key=lambda entry: entry.local.itemsize)
        count = math.ceil((stop - start) / widest.local.itemsize)
        memory = torch.empty(count, **_options(widest))
        for entry in cluster:
            shape, strides, offset = layout_of(entry.local)
            dtype = entry.local.dtype
            typed = memory if dtype == memory.dtype else memory.view(dtype)
            view = typed.as_strided(shape, strides, offset - start // dtype.itemsize)
            view = view.conj() if entry.local.is_conj() else view
            view = _tensors.negated_view(view) if entry.local.is_neg() else view
            self.overlapping[entry] = view.data  # not a view for autograd


def _ask_for_huge_pages(fresh: torch.Tensor, recipe: Recipe | None) -> None:
    """Our kernels ask for them, and PyTorch's copies do not."""
    if fresh.is_cpu and fresh.is_contiguous() and recipe and _whole.largest_inexact_step(recipe):
        _core.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)


def _options(entry: TensorEntry) -> dict[str, Any]:
    """A machine without an accelerator has no pinned memory, and no use for it."""
    is_pinned = entry.place.is_pinned and torch.accelerator.is_available()
    return {"dtype": entry.local.dtype, "device": entry.device, "pin_memory": is_pinned}


def _byte_range(entry: TensorEntry) -> range:
    layout, size = layout_of(entry.local), entry.local.itemsize
    return range(layout.offset * size, (layout.last + 1) * size)


def _overlapping(group: list[TensorEntry]) -> list[list[TensorEntry]]:
    clusters: list[list[TensorEntry]] = []
    reach = 0
    for entry in sorted(group, key=lambda entry: _byte_range(entry).start):
        if _byte_range(entry).start >= reach:
            clusters.append([])
        clusters[-1].append(entry)
        reach = max(reach, _byte_range(entry).stop)
    return [cluster for cluster in clusters if len(cluster) > 1]


class Installation:
    """Gives each tensor its new memory. The objects stay, with their ties, attributes and hooks.

    After Ctrl-C, calling `finish` again completes it.
    """

    def __init__(self, made: dict[TensorEntry, torch.Tensor]) -> None:
        self._data: dict[int, tuple[torch.Tensor, torch.Tensor, torch.UntypedStorage]] = {}
        self._wrappers = [
            slot.wrapping.tensor for entry in made for slot in entry.slots if slot.wrapping
        ]
        users: dict[torch.UntypedStorage, float] = defaultdict(int)
        for entry, local in made.items():
            tensor, is_sharded = entry.tensor, False
            if type(tensor) not in _wrappers.PLAIN_CLASSES:
                is_sharded = _tensors.is_dtensor(tensor)
                if _wrappers.is_wrapper(_tensors.unwrap_dtensor(tensor)):
                    self._wrappers.append(tensor)
                    tensor = _wrappers.unwrap(tensor)
            self._data[id(tensor)] = tensor, local, local.untyped_storage()
            users[entry.local.untyped_storage()] += math.inf if is_sharded else 1
        # A meta storage stays published while other tensors use it, except FSDP's own views.
        self._replaced = [old for old in users if _tensors.holder_count(old) <= users[old]]
        self._gradients = []
        self._views = []
        for tensor, _, _ in self._data.values():
            if tensor.is_leaf and (grad := tensor.grad) is not None and id(grad) in self._data:
                self._gradients.append((tensor, grad))
            base = _subclass.differentiable_base(tensor)
            if base is not None and id(base) in self._data and not _tensors.is_dtensor(tensor):
                self._views.append((tensor, base))

    def finish(self) -> None:
        for tensor, local, storage in self._data.values():
            is_sharded = _tensors.is_dtensor(tensor)
            if tensor.is_meta or _tensors.unwrap_dtensor(tensor).untyped_storage() is not storage:
                _tensors.become(tensor, _tensors.with_local(tensor, local) if is_sharded else local)
            else:
                _tensors.attach_hooks(tensor)
            _subclass.restore_class(tensor)
            if not is_sharded:
                _subclass.take_device_class(tensor, local)
        for wrapper in self._wrappers:
            _wrappers.move_to_inner_device(wrapper)
        for storage in self._replaced:
            published.pop(storage, None)
        for tensor, grad in self._gradients:
            tensor.grad = grad
        for tensor, base in self._views:
            if tensor.is_leaf and tensor.untyped_storage() is base.untyped_storage():
                with torch.enable_grad():
                    _tensors.become(tensor, at(base, layout_of(tensor)))

    def refresh_fsdp_references(
        self, named: Sequence[tuple[str, Module]], entries: Sequence[TensorEntry]
    ) -> None:
        """FSDP2 and the RNNs keep their own references to the memory, which a conversion renews."""
        kinds = {type(module) for _, module in named}
        if self._data and any(map(_modules.watches_conversions, kinds)):
            # PyTorch swaps a DTensor's attributes and hooks away when it converts one.
            tensors = [*(entry.tensor for entry in entries), *self._wrappers]
            attributes = [(tensor, dict(vars(tensor))) for tensor in tensors]
            _modules.announce_conversion(named[0][1])
            for tensor, kept in attributes:
                vars(tensor).update(kept | vars(tensor))
                _tensors.attach_hooks(tensor)
