"""Finds the tensor objects on some storages, wherever code has put them."""

import gc
from collections.abc import Collection

import torch

from shardinit.torch import _compat
from shardinit.torch._record import _recorded


def _tensor_classes(kind: type[torch.Tensor]) -> set[type]:
    found: set[type] = {kind} if _recorded.has_own_memory(kind) else set()
    return found.union(*map(_tensor_classes, type.__subclasses__(kind)))


def tensors_on(
    storages: Collection[torch.UntypedStorage],
) -> dict[torch.UntypedStorage, list[torch.Tensor]]:
    """Searches Python's heap, the youngest objects first. Call it with PyTorch's hooks off."""
    found: dict[torch.UntypedStorage, list[torch.Tensor]] = {each: [] for each in storages}
    kinds, seen = _tensor_classes(torch.Tensor), set()
    for generation in range(3):
        if all(len(tensors) >= _compat.holder_count(each) for each, tensors in found.items()):
            break
        for each in gc.get_objects(generation):
            if type(each) in kinds and id(each) not in seen and _has_meta_storage(each):
                seen.add(id(each))
                found.get(each.untyped_storage(), []).append(each)
    return found


def _has_meta_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and tensor.layout == torch.strided
