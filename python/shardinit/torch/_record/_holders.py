"""Finds the tensor objects on some storages, wherever code has put them."""

import gc
import itertools
from collections.abc import Collection

import torch

from shardinit.torch._compat import _tensors
from shardinit.torch._compat._process import Lock
from shardinit.torch._record import _subclass

lock = Lock()
"""A search keeps every thread's tensors alive for a moment. Hold this for one, and for as long as
it matters that a tensor is dead."""


def _tensor_classes(kind: type[torch.Tensor]) -> set[type]:
    found: set[type] = {kind} if _subclass.has_own_memory(kind) else set()
    return found.union(*map(_tensor_classes, type.__subclasses__(kind)))


def tensors_on(
    storages: Collection[torch.UntypedStorage],
) -> dict[torch.UntypedStorage, list[torch.Tensor]]:
    """Searches Python's heap, the youngest objects first. Call it with PyTorch's hooks off."""
    return lock.run(lambda: _search(storages))


def _search(
    storages: Collection[torch.UntypedStorage],
) -> dict[torch.UntypedStorage, list[torch.Tensor]]:
    found: dict[torch.UntypedStorage, list[torch.Tensor]] = {storage: [] for storage in storages}
    kinds, seen = _tensor_classes(torch.Tensor), set()
    for generation in range(3):
        if all(len(found[storage]) >= _tensors.holder_count(storage) for storage in found):
            break
        for tensor in _instances(kinds, generation):
            if id(tensor) not in seen and tensor.is_meta and tensor.layout == torch.strided:
                seen.add(id(tensor))
                found.get(tensor.untyped_storage(), []).append(tensor)
    return found


def _instances(kinds: set[type], generation: int) -> list[torch.Tensor]:
    """It runs no Python code while it holds the other objects. Another thread would otherwise
    resume, and fail on a tuple that it is still building."""
    objects, again = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [generation])))
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, again))))
