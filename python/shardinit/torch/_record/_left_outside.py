"""Tensors that recorded code has left outside the model, as in a cache.

They would stay on meta for ever. Call these functions with `_holders.lock` held.
"""

import gc
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import torch

from shardinit.torch._compat import _tensors
from shardinit.torch._record import _holders, _places, _subclass
from shardinit.torch._record._storages import Storages
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._sharding import _wrappers
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._shards import at, layout_of
from shardinit.torch._tape import _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import SMALL_BYTES, Memory, View


def is_small_constant(recipe: Recipe) -> bool:
    view = recipe.view
    return view.layout.count * view.dtype.itemsize <= SMALL_BYTES and not recipe.random


def make_real(
    storages: Storages, owned: Collection[Memory], is_wanted: Callable[[Recipe], bool]
) -> list[torch.Tensor]:
    """Gives values to those that are wanted, and returns those that stay on meta."""
    # A small tensor is cheaper to compute than to prove dead.
    if any(
        storage.nbytes() > SMALL_BYTES or not is_wanted(recipe)
        for storage, recipe in _recipes(storages, owned).items()
    ):
        gc.collect()
    recipes, left = _recipes(storages, owned), []
    for storage, tensors in _holders.tensors_on(recipes).items():
        recipe = recipes[storage]
        if not tensors or any(isinstance(tensor, DeferredTensor) for tensor in tensors):
            continue  # It belongs to another deferred model.
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            continue  # It has no values to get, and its first forward pass is to stay on meta.
        if not is_wanted(recipe) or recipe.fault:
            left += [tensor for tensor in tensors if not _tensors.is_held_by_pytorch(tensor)]
            continue
        values = storages.compute(recipe).to(_places.of_storage(storage).reported)
        for tensor in tensors:
            real = at(values.view(tensor.dtype), layout_of(tensor)).data
            _tensors.become(tensor, real)
            _subclass.take_device_class(tensor, real)
    for reference in storages.wrappers_on_meta:
        if (wrapper := reference()) is not None:
            _wrappers.move_to_inner_device(wrapper)
    return left


def aliases_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The views of a model's tensors that the code keeps elsewhere, as in a closure."""
    counts = Counter(tensor.untyped_storage() for tensor in tensors)
    if not any(_tensors.holder_count(storage) > count for storage, count in counts.items()):
        return []
    gc.collect()
    found = itertools.chain.from_iterable(_holders.tensors_on(counts).values())
    plain = (alias for alias in found if not isinstance(alias, DeferredTensor))
    return [alias for alias in plain if not _tensors.is_held_by_pytorch(alias)]


def _recipes(storages: Storages, owned: Collection[Memory]) -> dict[torch.UntypedStorage, Recipe]:
    found = {}
    for storage, memory in storages.made():
        if memory not in owned:
            everything = Layout((storage.nbytes() // memory.dtype.itemsize,), (1,))
            found[storage] = Recipe(View(memory, memory.dtype, everything), _steps.now())
    return found
