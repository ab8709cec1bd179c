"""A model's initial weights, behind the interface of a safetensors file."""

import difflib
import threading
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch.nn import Module

import shardinit
from shardinit import Algorithm, _index, _rules
from shardinit._key import KeyLike
from shardinit.torch._checkpoint import _recipes, _safetensors
from shardinit.torch._checkpoint._recipes import Reader, Unreadable, Weight
from shardinit.torch._model._job import Patterns, Request
from shardinit.torch._model._reinit import InitFn
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._tape import _whole
from shardinit.torch._tape._recipe import Recipe


class _Readers:
    """Keeps the whole steps of the tensor that was last read in part, for its other parts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: tuple[Recipe, Reader] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Readers, ()  # A lock cannot be copied.

    def read(self, name: str, recipe: Recipe, index: Layout) -> torch.Tensor:
        is_last = (last := self._last) is not None and last[0] is recipe
        if not is_last and (
            index.count == recipe.view.layout.count or not _whole.peak_bytes(recipe)
        ):
            return Reader([recipe]).read(name, recipe, index)
        with self._lock:
            last, self._last = self._last, None  # After an error, it begins anew.
            last = last if last is not None and last[0] is recipe else (recipe, Reader([recipe]))
            values = last[1].read(name, recipe, index)
            self._last = last
        return values

    def forget(self) -> None:
        self._last = None


class Slice:
    """One tensor, of which indexing computes a part."""

    def __init__(self, name: str, recipe: Recipe, readers: _Readers) -> None:
        self._name, self._recipe, self._readers = name, recipe, readers

    def get_shape(self) -> list[int]:
        """The global shape."""
        return list(self._recipe.view.layout.shape)

    def get_dtype(self) -> str:
        """The dtype as safetensors spells it, such as "BF16"."""
        return _safetensors.dtype_code(self._name, self._recipe.view.dtype)

    def __getitem__(self, index: _index.Index) -> torch.Tensor:
        shape = self._recipe.view.layout.shape
        with _rules.naming(self._name):
            selection = _index.select(index, shape)
        falling = [dim for dim, taken in enumerate(selection.ranges) if taken.step < 0]
        rising = [taken[::-1] if taken.step < 0 else taken for taken in selection.ranges]
        values = self._readers.read(self._name, self._recipe, _layouts.block(shape, rising))
        return (values.flip(falling) if falling else values).view(selection.shape)


class InitialWeights:
    """What `initial_weights` returns. Each read computes a new tensor on the CPU."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._recipes = {slot.path: recipe for slots, recipe in weights for slot in slots}
        self._readers = _Readers()
        self._keys = [
            slot.path for slots, _ in weights for slot in slots if _recipes.is_in_state_dict(slot)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Frees what was kept for reading further slices."""
        self._readers.forget()

    def keys(self) -> list[str]:
        """The names of the parameters and persistent buffers, sorted. Each name of a tie is one."""
        return sorted(self._keys)

    def offset_keys(self) -> list[str]:
        """The same names, in the model's order."""
        return list(self._keys)

    def metadata(self) -> dict[str, str]:
        """What a PyTorch checkpoint's header has."""
        return {"format": "pt"}

    def get_slice(self, name: str) -> Slice:
        """A tensor that computes only what is indexed. Other buffers and attributes count too."""
        if name not in self._recipes:
            nearest = difflib.get_close_matches(name, self._recipes)
            hint = f"the nearest are {_rules.listed(nearest)}" if nearest else "see keys()"
            raise KeyError(f"the model has no tensor {name!r}: {hint}")
        recipe = self._recipes[name]
        if isinstance(recipe, Unreadable):
            raise ValueError(f"{name!r} {recipe.reason}")
        return Slice(name, recipe, self._readers)

    def get_tensor(self, name: str) -> torch.Tensor:
        """All of a tensor."""
        return self.get_slice(name)[...]


def initial_weights(
    model: Module,
    key: KeyLike,
    rules: _rules.Rules | None = None,
    *,
    init_fn: InitFn | None = None,
    prefix: str = "",
    aliases: Mapping[str, str] | None = None,
    only_missing: bool | None = None,
    reset_parameters: bool = False,
    unkeyed: Patterns = (),
    algorithm: Algorithm = "philox",
) -> InitialWeights:
    """The weights that `materialize` gives a model, computed on demand.

    The model is left as it is. It may be sharded, and it may have been materialized and trained.
    Later changes to it do not reach the result: tensors that `materialize` would keep are copied.
    With `only_missing=True` they are instead read from the model's own memory, as they are then.

    The arguments and errors are those of `materialize`, without `device` and `progress`, and with
    these differences.

    Args:
        init_fn: It is called once on each module, by this call.
        prefix: It selects values, and is no part of the names to read by.
        only_missing: By default, what an earlier `materialize` has drawn is drawn again, and
            the other tensors of such a model cannot be read, since they may have been trained.

    Returns:
        An object with the interface of `safetensors.safe_open`: `keys()`, `get_tensor(name)` and
        `get_slice(name)[index]`. Tensors have global shapes, and are on the CPU.

    Examples:
        >>> from shardinit.torch import deferred
        >>> weights = initial_weights(deferred(torch.nn.Linear, 10**6, 10**6), 42)
        >>> weights.get_slice("weight")[-2:, :3].shape
        torch.Size([2, 3])
    """
    options = rules, init_fn, prefix, aliases, only_missing, reset_parameters, unkeyed
    request = Request(shardinit.key(key), *options, algorithm, redraws=True)
    return _recipes.with_weights(model, request, InitialWeights)
