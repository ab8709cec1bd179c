"""The function mode's handlers for the calls that name, report or change a tensor's device."""

import functools
from typing import Any

import torch

from shardinit import _callers
from shardinit.torch._compat import _aten, _frames, _modes, _tensors
from shardinit.torch._record import _identities, _places, _twins
from shardinit.torch._record._function_mode import FunctionMode, T, handles
from shardinit.torch._record._places import CPU, DEFAULT_CPU, META, Place
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._sharding import _wrappers
from shardinit.torch._tape import _operators

_DEVICE_TYPES = ("cpu", "cuda", "meta", "mps", "mtia", "xla", "xpu")
_PLACING_ARGUMENTS = ("device", "pin_memory", "requires_grad")


def handle_all_devices() -> None:
    """A package that adds a device gives tensors its methods, perhaps after our import."""
    for name in (*_DEVICE_TYPES, _tensors.plugged_in_backend()):
        if hasattr(T, f"is_{name}"):
            handles(getattr(T, f"is_{name}").__get__)(functools.partial(_is_on, name))
        if hasattr(T, name):
            handles(getattr(T, name), in_plain_code=True)(_convert)


def _is_on(device_type: str, self: FunctionMode, func: Any, args: Any, kwargs: Any) -> bool:
    if device_type == "cuda" and _frames.is_flattening_an_rnn():
        return False  # `materialize` has the layer do that once its weights are real.
    return self.device_of(args[0]).type == device_type


@handles(T.device.__get__)
def _device(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> torch.device:
    return self.device_of(args[0])


@handles(T.get_device, torch.get_device)
def _device_index(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> int:
    index = self.device_of(args[0]).index
    return -1 if index is None else index


@handles(torch.device, _aten.PARSE_TO)
def _pass_the_default_on(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Keeps `DEFAULT_CPU`'s identity: an equal copy would count as naming the CPU."""
    result, given = func(*args, **kwargs), [*args, *kwargs.values()]
    devices = [self.device_of(tensor) for tensor in _operators.tensors_in(given)]
    if func is _aten.PARSE_TO and devices:
        return devices[0], *result[1:]
    is_the_default = _callers.is_inside("torch", "get_default_device", within=6) and result == CPU
    if is_the_default or any(value is DEFAULT_CPU for value in given):
        return (DEFAULT_CPU, *result[1:]) if func is _aten.PARSE_TO else DEFAULT_CPU
    return result


@handles(T.is_pinned)
def _is_pinned(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    return self.place_of(args[0]).is_pinned if _is_on_meta(args[0]) else func(*args, **kwargs)


@handles(T.is_shared, in_plain_code=True)
def _is_shared(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    return self.place_of(args[0]).is_shared if _is_on_meta(args[0]) else func(*args)


@handles(T.pin_memory, in_plain_code=True)
def _pin(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    tensor, place = args[0], self.place_of(args[0])
    if place.reported != CPU:
        raise RuntimeError(f"cannot pin a tensor on {place.device}: only CPU tensors can be pinned")
    if _is_pinned(self, T.is_pinned, (tensor,), {}):
        return tensor
    pinned = tensor.to(CPU, copy=True)
    with _modes.without_function_hooks():
        for leaf in _wrappers.leaves(pinned):
            _places.set_place(leaf, Place(CPU, is_pinned=True))
    return pinned


@handles(T.share_memory_, in_plain_code=True)
def _share_memory(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    if not args[0].is_meta or self.storages.find(args[0]) is None:
        return func(*args)
    _places.set_place(args[0], _places.place_of(args[0])._replace(is_shared=True))
    return args[0]


@handles(T.type)
def _type(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    if any(value is not None for value in (*args[1:], *kwargs.values())):
        return _convert(self, func, args, kwargs)
    device = self.device_of(args[0])
    return func(*args).replace(".meta", "" if device == CPU else f".{device.type}")


@handles(T.to, T.type_as, in_plain_code=True)
def _convert(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch copies whatever leaves meta, but eagerly a move to the same device is no copy."""
    tensor, options = args[0], [*args[1:], *kwargs.values()]
    like = next(iter(_operators.tensors_in(options)), None)
    asked = CPU if func is T.cpu else kwargs.get("device", args[1] if args[1:] else None)
    if (
        func is T.to
        and isinstance(asked, torch.device)
        and asked == META
        and (followed := followed_place(asked)) is not None
    ):
        if followed.device not in (None, self.place_of(tensor).device):
            asked = followed.device
            args, kwargs = _operators.replace((args, kwargs), torch.device, lambda _: asked)
    elif like is not None and self.device_of(like) != self.device_of(tensor):
        # PyTorch would take that tensor's device to be meta.
        func, asked = T.to, self.device_of(like)
        args = tensor, asked, like.dtype, *args[2:]
        kwargs = {name: value for name, value in kwargs.items() if value is not like}
    result = func(*args, **kwargs)

    names_the_cpu = func is not T.type and self.names_the_cpu(asked)
    is_same = (
        result.dtype == tensor.dtype
        and self.device_of(result) == self.device_of(tensor)
        and (kwargs.get("memory_format") is None or result.stride() == tensor.stride())
    )
    if kwargs.get("copy") or (func is T.to and args[-1] is True and isinstance(args[-2], bool)):
        result = result.clone() if _has_twins(self, result) else result
    elif is_same and (_is_on_meta(result) == _is_on_meta(tensor) or _modes.thread.session):
        # `module.cpu()` names the CPU. `tensor.cpu()` does not: it mostly precedes a look.
        if names_the_cpu and _frames.is_converting_a_module():
            self.place_new(tensor, Place(CPU), ())
        return tensor
    elif (
        isinstance(tensor, DeferredTensor) and _has_twins(self, result) and not result.requires_grad
    ):
        result = self.as_recorded(result)
        if (identity := _identities.identity_of(tensor)) is not None:
            _identities.set_identity(result, identity)
    if names_the_cpu:
        self.place_new(result, Place(CPU), args)
    return result


def followed_place(meta: object) -> Place | None:
    """If plain code moves something to a recorded tensor's device: where that tensor is."""
    for value in (meta, *_frames.module_destinations()):
        place = (
            _places.place_of(value)
            if isinstance(value, DeferredTensor)
            else _places.stood_for(value)
        )
        if place is not None:
            return place
    return None


def _is_on_meta(tensor: torch.Tensor) -> bool:
    with _modes.without_function_hooks():
        return _wrappers.leaves(tensor)[0].is_meta


def _has_twins(self: FunctionMode, tensor: torch.Tensor) -> bool:
    with _modes.without_function_hooks():
        memory = self.storages.find(_wrappers.leaves(tensor)[0])
    return memory is not None and _twins.has_twins(memory)


@handles(torch.tensor, torch.as_tensor, torch.asarray)
def _from_data(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch reads the tensors in a list where no mode sees it."""
    if not args or not isinstance(args[0], torch.Tensor):
        args = _operators.replace(args, torch.Tensor, self.values)
        return _by_way_of_the_cpu(self, func, args, kwargs, _modes.default_device())
    return func(*args, **kwargs) if func is torch.tensor else _convert(self, func, args, kwargs)


@handles(T.new_tensor, T.new, in_plain_code=True)
def _from_data_like(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Called on a meta tensor, these would make a meta tensor and drop the data."""
    if args[1:] and isinstance(args[1], torch.Tensor | torch.Size | (int if func is T.new else T)):
        return func(*args, **kwargs)
    with _modes.without_modes():
        like = torch.empty(0, dtype=args[0].dtype)
    rest = _operators.replace(args[1:], torch.Tensor, self.values)
    return _by_way_of_the_cpu(self, func, (like, *rest), kwargs, self.place_of(args[0]).device)


def _by_way_of_the_cpu(
    self: FunctionMode, func: Any, args: Any, kwargs: Any, default: torch.device | None
) -> Any:
    """PyTorch would copy the data to a real device, where no mode sees it."""
    device = default if kwargs.get("device") is None else kwargs["device"]
    is_pinned = kwargs.get("pin_memory")
    if not is_pinned and (device is None or torch.device(device).type in ("cpu", "meta")):
        made = func(*args, **kwargs)
        self.note_if_on_the_cpu(made, device, ())
        return made
    rest = {name: value for name, value in kwargs.items() if name not in _PLACING_ARGUMENTS}
    made = func(*args, **rest, device=CPU)
    made = _pin(self, T.pin_memory, (made,), {}) if is_pinned else made.to(device)
    return made.requires_grad_(bool(kwargs.get("requires_grad")))
