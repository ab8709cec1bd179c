"""What a tensor of a deferred model remembers, and how it notices being changed afterwards.

A write to a meta tensor does nothing, and one through `.data` leaves no trace. So until it is
materialized, a recorded tensor belongs to a subclass that sees what is done with it.
"""

import copy
import re
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from shardinit.torch import _compat
from shardinit.torch._tape._operators import tensors_in
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Random

_BINDING, _IS_WHOLE = "_shardinit_binding", "_shardinit_is_whole"

T: Any = torch.Tensor
GET_DATA, SET_DATA = T.data.__get__, T.data.__set__
_CONVERSIONS = frozenset({
    GET_DATA, T.detach, T.contiguous, T.to, T.type, T.type_as,
    T.float, T.double, T.half, T.bfloat16,
})  # fmt: skip
_NOT_WRITES = frozenset(["requires_grad_", "share_memory_", "detach_"])
_DUNDER_WRITES = re.compile(r"__(setitem|i(add|sub|mul|\w*div|mod|pow|and|or|xor|[lr]shift))__")


@dataclass(eq=False)
class Recording:
    """One call of `deferred`."""

    draws: dict[str, list[Random]] = field(default_factory=dict)  # by the name that keys them

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recording":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Recording, ()


@dataclass(eq=False, slots=True)
class Binding:
    """A tensor's place on the tape."""

    recording: Recording
    name: str
    recipe: Recipe | None  # None after pickling
    is_watched: bool = False
    version: int = 0
    change: str | None = None  # what was done to the tensor since, that the recipe lacks
    was_read: bool = False  # as sharding does, and replacing it does not
    was_emptied: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Binding":
        return self.copy()

    def copy(self) -> "Binding":
        return Binding(
            self.recording, self.name, self.recipe, self.is_watched, self.version, self.change
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.recording, self.name, None)


def binding_of(tensor: torch.Tensor) -> Binding | None:
    """That of a recorded tensor, or of a cast or an alias of all of it."""
    attributes = vars(tensor)
    binding: Binding | None = attributes[_BINDING] if attributes.get(_IS_WHOLE) else None
    return binding


def watch(tensor: torch.Tensor, binding: Binding) -> None:
    """A tensor of a class of the user's keeps that, and only autograd's count shows its writes."""
    vars(tensor).update({_BINDING: binding, _IS_WHOLE: True})
    binding.version = _compat.version(tensor)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        _compat.flag_as_parameter(tensor, type(tensor) is torch.nn.Parameter)
        tensor.__class__ = Watched
    binding.is_watched = isinstance(tensor, Watched)


def unwatch(tensor: torch.Tensor) -> None:
    attributes = vars(tensor)
    if attributes.pop(_BINDING, None) is not None:
        del attributes[_IS_WHOLE]
    if isinstance(tensor, Watched):
        is_parameter = _compat.is_flagged_as_parameter(tensor)
        _compat.flag_as_parameter(tensor, False)
        tensor.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor  # type: ignore[assignment]


class Watched(torch.Tensor):
    """A meta tensor of a deferred model, or a view of one."""

    @property
    def binding(self) -> Binding:
        binding: Binding = vars(self)[_BINDING]
        return binding

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _compat.without_subclass_functions():
            result = func(*args, **kwargs)
            if func == SET_DATA:
                _note_new_data(*args)
            elif func == T.is_meta.__get__:
                # Some of torch.nn.init's functions return as soon as they see meta.
                caller = sys._getframe(1)
                if caller.f_globals.get("__name__") == "torch.nn.init":
                    args[0].binding.change = f"written by {caller.f_code.co_name.lstrip('_')}"
            elif tensors_in(result) or result is None:
                _note_call(func, args, kwargs, result)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "Watched":
        made: Any = self.detach().clone().requires_grad_(self.requires_grad)
        vars(made).update(copy.deepcopy(vars(self), memo))
        made.__class__ = Watched
        return made  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A tape cannot be pickled, so what comes back is a plain meta tensor."""
        with _compat.without_function_hooks():
            plain = self.detach().requires_grad_(self.requires_grad)
            if _compat.is_flagged_as_parameter(self):
                plain = torch.nn.Parameter(plain, self.requires_grad)
            return plain.__reduce_ex__(protocol)


def _note_new_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if not isinstance(tensor, Watched):
        return
    if (binding := binding_of(data)) is None:
        tensor.binding.change = "given other data"
    elif binding is not tensor.binding:
        # A write through either now changes both, and its old recipe is void.
        tensor.binding.change = "given another tensor's data"
        vars(tensor)[_BINDING] = binding


def _note_call(func: Any, args: Any, kwargs: Any, result: Any) -> None:
    name = getattr(func, "__name__", "")
    operands = tensors_in([*args, *kwargs.values()])
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES
    written = tensors_in(kwargs.get("out"))
    if is_in_place or _DUNDER_WRITES.fullmatch(name):
        written = tensors_in(args[0] if args else kwargs.get("tensor"))
    for tensor in written:
        if isinstance(tensor, Watched):
            tensor.binding.change = f"written by {name}"

    results = [each for each in tensors_in(result) if type(each) is torch.Tensor]
    if not results:
        return
    for tensor in operands:
        if not isinstance(tensor, Watched):
            continue
        binding, is_whole = tensor.binding, vars(tensor)[_IS_WHOLE]
        binding.was_read = True
        binding.was_emptied |= func is torch.empty_like and not results[0].is_meta
        for made in results:
            if type(made) is not torch.Tensor or not made.is_meta or made.layout != torch.strided:
                continue
            if tensor is operands[0] and is_whole and (func in _CONVERSIONS or func is T.clone):
                _derive(made, binding.copy() if func is T.clone else binding, is_whole=True)
            elif made.untyped_storage() is tensor.untyped_storage():
                _derive(made, binding, is_whole=False)


def _derive(tensor: torch.Tensor, binding: Binding, is_whole: bool) -> None:
    vars(tensor).update({_BINDING: binding, _IS_WHOLE: is_whole})
    tensor.__class__ = Watched
