"""The class of a deferred model's tensors, until they are materialized.

Their values are found through their storages, which `_published` ties to the tape. The class sees
to it that whatever is done to them afterwards reaches the tape too.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import torch

from shardinit.torch._compat import _aten, _modes, _tensors
from shardinit.torch._record import _identities
from shardinit.torch._record._too_early import UsedTooEarlyError
from shardinit.torch._sharding import _wrappers

_BASE, _IS_KEPT = "_shardinit_base", "_shardinit_is_kept"


def keep_gradient(grad: torch.Tensor) -> None:
    """Marks a gradient that the model's code has set. One from a pass on meta is dropped."""
    vars(grad)[_IS_KEPT] = True


def attached_to(parameter: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The recorded tensors that a recorded parameter has as attributes, its gradient included."""
    found: list[tuple[str, torch.Tensor]] = [
        (name, value)
        for name, value in vars(parameter).items()
        if isinstance(value, DeferredTensor) and name != _BASE
    ]
    grad = parameter.grad if parameter.is_leaf else None
    if grad is not None and _IS_KEPT in vars(grad):
        found.append(("grad", grad))
    return found


class Follower(Protocol):
    """Records one call that is made outside any session."""

    def function(self, func: Any, args: Any, kwargs: Any) -> Any: ...
    def operator(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any: ...


class DeferredTensor(torch.Tensor):
    """A meta tensor of a deferred model, or one that was computed from such tensors."""

    follower: ClassVar[Follower]
    """`_plain_code` sets it, since that needs the modes, which need this class."""

    own_class: ClassVar[type[torch.Tensor] | None] = None
    """The user's subclass of Tensor or Parameter that this class stands for, if any."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code such as accelerate's makes a new parameter as `type(old)(data, requires_grad)`."""
        kind: Any = cls.own_class or torch.nn.Parameter
        made = kind.__new__(kind, *args, **kwargs)
        if not isinstance(made, cls) and type(made) is kind:  # Otherwise Python calls `__init__`.
            made.__init__(*args, **kwargs)
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _modes.thread.follows:
            return cls.follower.function(func, args, kwargs or {})
        with _modes.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """DTensor reaches its local tensor only through here."""
        if not all(issubclass(kind, DeferredTensor) for kind in types):
            return NotImplemented
        if _modes.thread.follows:
            result = cls.follower.operator(func, types, args, kwargs or {})
            if func is _aten.aten.detach.default and (wanted := _class_being_made()):
                result.__class__ = _recorded_class(wanted)
            return result
        with _modes.without_dispatch_hooks(), _modes.without_function_hooks():
            return func(*args, **kwargs or {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _tensors.PARAMETER_FLAG and (wanted := _class_being_made()):
            self.__class__ = _recorded_class(wanted)
        super().__setattr__(name, value)

    def as_subclass(self, cls: Any) -> Any:
        alias = self[...]
        alias.__class__ = _recorded_class(cls)
        return alias

    def __copy__(self) -> Any:
        alias = self.detach().requires_grad_(self.requires_grad)
        vars(alias).update(vars(self))
        alias.__class__ = type(self)
        return alias

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsedTooEarlyError("its tensors are being saved or pickled")


_wrappers.PLAIN_CLASSES.add(DeferredTensor)


def _class_being_made() -> type[torch.Tensor] | None:
    """The subclass whose `__new__` has called our caller.

    PyTorch cannot make one around a tensor like ours, and would drop the class or raise.
    """
    frame = sys._getframe(2)
    code = frame.f_code
    if code.co_name != "__new__" or not code.co_argcount:
        return None
    wanted = frame.f_locals.get(code.co_varnames[0])
    is_plain = isinstance(wanted, type) and has_own_memory(wanted)
    return wanted if is_plain and wanted is not torch.nn.Parameter else None


def has_own_memory(kind: type[Any]) -> bool:
    """Whether it is a class of tensors that wrap no others."""
    if kind in _wrappers.PLAIN_CLASSES or issubclass(kind, DeferredTensor):
        return True
    return issubclass(kind, torch.Tensor) and (
        kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or _tensors.is_device_class(kind)
    )


@functools.cache
def _recorded_class(kind: Any) -> type[DeferredTensor]:
    if issubclass(kind, DeferredTensor):
        return kind  # type: ignore[no-any-return]
    if kind in (torch.Tensor, torch.nn.Parameter):
        return DeferredTensor
    made: type[DeferredTensor] = type(kind)(
        kind.__name__, (DeferredTensor, kind), {"own_class": kind}
    )
    return made


def plain_alias(tensor: torch.Tensor) -> torch.Tensor:
    with _modes.without_dispatch_hooks(), _modes.without_function_hooks():
        return tensor.detach()


def recorded_alias(tensor: torch.Tensor) -> DeferredTensor:
    alias: DeferredTensor = _tensors.make_subclass(
        DeferredTensor, plain_alias(tensor) if isinstance(tensor, DeferredTensor) else tensor
    )
    return alias


def follow(tensor: Any, data: torch.Tensor) -> torch.Tensor:
    """Makes a plain tensor a recorded one on the meta memory of `data`, which may be itself.

    Returns a tensor with what it had before. Call this with PyTorch's hooks off.
    """
    kind: Any = type(tensor)
    other: Any = recorded_alias(data)
    _tensors.become(tensor, other)
    tensor.__class__, other.__class__ = _recorded_class(kind), torch.Tensor
    if kind is torch.nn.Parameter:
        vars(tensor)[_tensors.PARAMETER_FLAG] = True
    return other  # type: ignore[no-any-return]


def follow_all(tensors: Sequence[torch.Tensor]) -> None:
    """Keeps what links them in autograd: a gradient, or a view's way back to its parameter."""
    gradients = []
    for tensor in tensors:
        if tensor.is_leaf and tensor.grad is not None:
            gradients.append((tensor, tensor.grad))
        elif (base := differentiable_base(tensor)) is not None and base.is_leaf:
            vars(tensor)[_BASE] = base
    for tensor in tensors:
        follow(tensor, tensor)
    for tensor, grad in gradients:
        keep_gradient(grad)
        tensor.grad = grad


def restore_class(tensor: Any) -> None:
    """For a tensor that has been given plain memory."""
    attributes = vars(tensor)
    if isinstance(tensor, DeferredTensor):
        is_parameter = _tensors.PARAMETER_FLAG in attributes
        tensor.__class__ = tensor.own_class or (
            torch.nn.Parameter if is_parameter else torch.Tensor
        )  # type: ignore[assignment]
    if issubclass(type(tensor), torch.nn.Parameter):
        attributes.pop(_tensors.PARAMETER_FLAG, None)
    for name in (_identities.ATTRIBUTE, _BASE, _IS_KEPT):
        attributes.pop(name, None)


def take_device_class(tensor: Any, real: torch.Tensor) -> None:
    """For a tensor that now has the memory of `real`, on a device with a class of its own."""
    kind = type(real)
    if kind is torch.Tensor or not _tensors.is_device_class(kind):
        return
    if isinstance(tensor, torch.nn.Parameter):
        vars(tensor)[_tensors.PARAMETER_FLAG] = True
    vars(tensor).update(vars(real))
    tensor.__class__ = kind


def differentiable_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this is a view of, if gradients flow back to it."""
    base: torch.Tensor | None = vars(tensor).get(_BASE)
    return base if base is not None or tensor.is_leaf else _tensors.base_of(tensor)
