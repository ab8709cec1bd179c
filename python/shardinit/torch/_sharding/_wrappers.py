"""Tensor subclasses that keep their values in other tensors, and list them by `__tensor_flatten__`.

A transparent wrapper has one inner tensor, whose values are its own: it only changes how they are
used, as by a cast before an all-gather. Any other wrapper is opaque, as a quantized weight is.
"""

from typing import Any

import torch

from shardinit.torch._compat import _modes, _tensors

PLAIN_CLASSES: set[type] = {torch.Tensor, torch.nn.Parameter}
"""Those known to wrap nothing and to describe no split. The class of recorded tensors joins."""

_known_transparency: dict[tuple[type, torch.dtype, int, str], bool] = {}


def is_wrapper(tensor: torch.Tensor) -> bool:
    """A DTensor does not count, since its inner tensor is only a part of it."""
    kind = type(tensor)
    if (
        kind in PLAIN_CLASSES
        or not hasattr(kind, "__tensor_flatten__")
        or _tensors.is_dtensor(tensor)
    ):
        return False
    with _modes.without_function_hooks():
        return tensor.layout == torch.strided and not _tensors.is_device_class(kind)


def has_inner_tensors(tensor: torch.Tensor) -> bool:
    return _tensors.is_dtensor(tensor) or is_wrapper(tensor)


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    names, _ = wrapper.__tensor_flatten__()
    found = {name: getattr(wrapper, name) for name in names}
    return {name: part for name, part in found.items() if isinstance(part, torch.Tensor)}


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside any DTensor and transparent wrappers, which has this rank's values."""
    while type(tensor) not in PLAIN_CLASSES:
        tensor = _tensors.unwrap_dtensor(tensor)
        if torch.compiler.is_compiling() or not is_wrapper(tensor) or not _is_transparent(tensor):
            break
        (tensor,) = inner_tensors(tensor).values()
    return tensor


def leaves(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that it consists of, through wrappers of any kind."""
    local = _tensors.unwrap_dtensor(tensor)
    if not is_wrapper(local):
        return [local]
    return [leaf for part in inner_tensors(local).values() for leaf in leaves(part)]


def _is_transparent(wrapper: Any) -> bool:
    with _modes.without_modes():
        names, context = wrapper.__tensor_flatten__()
        inner = getattr(wrapper, names[0]) if len(names) == 1 else None
        if not isinstance(inner, torch.Tensor) or _tensors.is_dtensor(inner):
            return False
        if (inner.shape, inner.dtype) != (wrapper.shape, wrapper.dtype):
            return False
        key = type(wrapper), wrapper.dtype, wrapper.dim(), repr(context)
        if key not in _known_transparency:
            _known_transparency[key] = _shows_a_sample_unchanged(wrapper)
        return _known_transparency[key]


def _shows_a_sample_unchanged(wrapper: Any) -> bool:
    """Wraps a sample and reads it back, in case the class scales or permutes its tensor."""
    (name,), context = wrapper.__tensor_flatten__()
    shape = (2,) * wrapper.dim()
    sample = (torch.arange(2 ** wrapper.dim()) * 1.25 - 3).reshape(shape).to(wrapper.dtype)
    try:
        made = type(wrapper).__tensor_unflatten__({name: sample}, context, shape, sample.stride())
        return torch.equal(torch.empty_like(sample).copy_(made), sample)
    except Exception:  # A class may refuse the sample in any way.
        return False


def move_to_inner_device(tensor: torch.Tensor) -> None:
    """Has a wrapper, and those within it, report the device that their inner tensors are on now.

    The objects stay. Call this with PyTorch's hooks off.
    """
    if type(tensor) in PLAIN_CLASSES:
        return
    local = _tensors.unwrap_dtensor(tensor)
    if is_wrapper(local):
        inner = list(inner_tensors(local).values())
        for leaf in inner:
            move_to_inner_device(leaf)
        devices = [part.device for part in inner] or [local.device]
        device = next((device for device in devices if device.type == "meta"), devices[0])
        if local.device != device:
            _tensors.become(local, _tensors.empty_wrapper_like(local, device))
    if tensor.device != local.device:
        _tensors.become(tensor, _tensors.with_local(tensor, local))
