"""A function mode under which recorded tensors pass for real ones.

PyTorch, timm and transformers all skip their initialization for a tensor that says it is on meta.
"""

import contextlib
import copy
import random
import threading
from collections.abc import Callable, Iterator
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from shardinit import _arrays
from shardinit.torch import _compat, _hugging_face
from shardinit.torch._compat import InitHook
from shardinit.torch._fill import _init
from shardinit.torch._record._operator_mode import OperatorMode
from shardinit.torch._record._storages import CPU, META
from shardinit.torch._record._watch import GET_DATA, SET_DATA, Watched
from shardinit.torch._tape import _operators
from shardinit.torch._tape._steps import Fans

T: Any = torch.Tensor
Handler = Callable[["FunctionMode", Any, tuple[Any, ...], dict[str, Any]], Any]

_FACTORIES = _compat.factories()
_handlers: dict[Any, Handler] = {}

# What concerns a tensor object and not its values is never passed on to a stand-in.
_OF_THE_OBJECT = frozenset(
    [T.requires_grad_, T.register_hook, T.is_leaf.__get__, T.grad_fn.__get__, T.__hash__]
    + [accessor for each in (T.requires_grad, T.grad) for accessor in (each.__get__, each.__set__)]
)
_CHANGE_GEOMETRY = frozenset(
    [T.resize_, T.resize_as_, T.t_, T.transpose_, T.squeeze_, T.unsqueeze_, T.as_strided_]
)

# No process has memory from here on.
_FAKE_ADDRESS_BASE = 1 << 62


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(functions, handler))
        return handler

    return register


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: OperatorMode, adopt: Callable[[Watched], None]) -> None:
        super().__init__()
        self.recorder, self.storages, self._adopt = recorder, recorder.storages, adopt
        self._probe: torch.Tensor | None = None  # made only to learn the default device
        self.protected: set[int] = set()
        """The tensors, by id, that the code must not reshape or point at other memory."""
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By id: a tensor, and the one that the code gets to work on in its place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if Watched not in types:
            return self._call(func, args, kwargs)
        with _compat.without_function_hooks():
            for tensor in _operators.tensors_in([*args, *kwargs.values()]):
                if isinstance(tensor, Watched):
                    self._adopt(tensor)
        with _compat.without_subclass_functions():
            return self._call(func, args, kwargs)

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func == SET_DATA:
            return self._set_data(args[0], self.in_place_of(args[1]))
        if self.protected and func in _CHANGE_GEOMETRY and id(args[0]) in self.protected:
            self.stand_ins[id(args[0])] = args[0], self.in_place_of(args[0]).detach()
        if not self.stand_ins or func in _OF_THE_OBJECT:
            return self._run(func, args, kwargs)

        tensors = _operators.tensors_in([*args, *kwargs.values()])
        dtensors = [each for each in tensors if _compat.is_dtensor(each)]
        if any(id(each) not in self.stand_ins for each in dtensors):
            return self._run(func, args, kwargs)  # DTensor does the work, on the local shards.
        if dtensors and func in (GET_DATA, T.detach):
            alias = func(*args)
            self.stand_ins[id(alias)] = alias, self.in_place_of(args[0])
            return alias
        result = self._run(
            func, *_operators.replace((args, kwargs), torch.Tensor, self.in_place_of)
        )
        return next((each for each in tensors if self.in_place_of(each) is result), result)

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _FACTORIES:
            return self._make(func, args, kwargs)
        handler = _handlers.get(func)
        return func(*args, **kwargs) if handler is None else handler(self, func, args, kwargs)

    def in_place_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.stand_ins.get(id(tensor), (tensor, tensor))[1]

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        if tensor is self._probe:
            return META
        with _compat.without_function_hooks():
            local = _compat.local_of(tensor)
            memory = self.storages.find(local)
            device = local.device if memory is None else memory.device
        return CPU if device == META else device

    def values(self, tensor: torch.Tensor) -> torch.Tensor:
        if _compat.is_dtensor(tensor):
            return tensor
        with _compat.without_modes():
            real = self.storages.real_behind(tensor)
            return self.storages.values(self.storages.view(tensor)) if real is None else real

    def _set_data(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """PyTorch refuses to give a meta tensor real data, or the other way round."""
        with _compat.without_function_hooks():
            if id(tensor) in self.protected and _compat.is_dtensor(value):
                _compat.local_of(tensor).detach().copy_(_compat.local_of(value))
            elif id(tensor) in self.protected:
                is_recorded = value.is_meta or self.storages.find(value) is not None
                self.stand_ins[id(tensor)] = (
                    tensor,
                    value.detach() if is_recorded else value.clone(),
                )
            elif tensor.is_meta == value.is_meta:
                tensor.data = value
            elif tensor.is_meta:
                tensor.data = value.detach().clone()
            else:
                with _compat.without_modes():
                    _compat.become(tensor, value.detach())
            if (memory := self.storages.find(tensor)) is not None:
                memory.expected_version += _compat.version(
                    tensor
                )  # The tensor brings its count along.

    def _make(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = kwargs.get("device")
        asks_for_meta = (
            _compat.default_device() if device is None else torch.device(device)
        ) == META
        if asks_for_meta and _is_probe(args) and _hugging_face.is_loading():
            self._probe = func(*args, **kwargs)
            return self._probe
        if asks_for_meta:
            kwargs = kwargs | {"device": CPU}
        handler = _handlers.get(func)
        result = func(*args, **kwargs) if handler is None else handler(self, func, args, kwargs)
        if asks_for_meta and (memory := self.storages.find(result)) is not None:
            memory.asked_for_meta = True
        return result


def _is_probe(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and isinstance(args[0], list) and not args[0]


@_handles(T.device.__get__)
def _device(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> torch.device:
    return self.device_of(args[0])


@_handles(T.is_meta.__get__, T.is_cpu.__get__, T.is_cuda.__get__)
def _is_on(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> bool:
    return bool(func.__self__.__name__ == f"is_{self.device_of(args[0]).type}")


@_handles(T.data_ptr)
def _address(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> int:
    """Code compares addresses to find ties, and on meta they are all 0."""
    address: int = func(*args)
    memory = self.storages.find(args[0]) if args[0].is_meta else None
    return address if memory is None else _FAKE_ADDRESS_BASE + (id(memory) << 12) + address


@_handles(
    T.tolist, T.item, T.__bool__, T.__int__, T.__float__, T.__complex__, T.__index__,
    T.__repr__, T.__format__, T.__reduce_ex__,
)  # fmt: skip
def _look(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    values = self.values(args[0])
    if values is args[0] and _compat.is_dtensor(values):
        return func(*args, **kwargs)
    with _compat.without_modes():
        return func(values, *args[1:], **kwargs)


@_handles(T.numpy, T.__array__, T.__dlpack__, T.__dlpack_device__, _arrays.export_own_memory)
def _lend(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    with _compat.without_modes():
        return func(self.storages.lend(args[0]), *args[1:], **kwargs)


@_handles(T.untyped_storage)
def _storage(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Most callers only compare storages, but one that is being saved needs its bytes."""
    return _lend(self, func, args, kwargs) if _compat.is_saving_a_tensor() else func(*args)


@_handles(T.apply_, T.map_)
def _run_python(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    _lend(self, func, (args[0], *_operators.replace(args[1:], torch.Tensor, self.values)), kwargs)
    return args[0]


@_handles(_init.fill_now)
def _fill(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> None:
    self.recorder.fill(*args)


@_handles(T.to, T.cpu, T.cuda, T.type, T.type_as)
def _convert(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Leaving meta is always a copy, but a tensor that is on that device already is not copied."""
    tensor, result = args[0], func(*args, **kwargs)
    if isinstance(result, str):
        return result.replace(".meta", "" if self.device_of(tensor) == CPU else ".cuda")
    if kwargs.get("copy") or (func is T.to and args[-1] is True and isinstance(args[-2], bool)):
        return result
    is_same = (
        result.dtype == tensor.dtype
        and self.device_of(result) == self.device_of(tensor)
        and (kwargs.get("memory_format") is None or result.stride() == tensor.stride())
    )
    return tensor if is_same else result


@_handles(torch.tensor, torch.as_tensor, torch.asarray)
def _from_data(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch reads the tensors in a list where no mode sees it."""
    if args and isinstance(args[0], torch.Tensor):
        return func(*args, **kwargs) if func is torch.tensor else _convert(self, func, args, kwargs)
    return func(*_operators.replace(args, torch.Tensor, self.values), **kwargs)


@_handles(T.new_tensor, T.new)
def _from_data_like(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """A meta tensor would make another, and drop the data."""
    if args[1:] and isinstance(args[1], torch.Tensor | torch.Size):
        return func(*args, **kwargs)
    with _compat.without_modes():
        like = torch.empty(0, dtype=args[0].dtype)
    return func(like, *_operators.replace(args[1:], torch.Tensor, self.values), **kwargs)


@_handles(T.__getitem__, T.__setitem__)
def _subscript(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """A list of indices would go to meta with the tensor, and lose its values."""

    def as_tensor(entry: Any) -> Any:
        if not isinstance(entry, list | range | tuple | np.ndarray):
            return entry
        indices = torch.tensor(_operators.replace(entry, torch.Tensor, self.values), device=CPU)
        return indices if indices.dtype in (torch.bool, torch.uint8) else indices.long()

    index = args[1]
    # PyTorch reads a short list that has such entries as a tuple.
    spans_dimensions = (slice, list, tuple, torch.Tensor, EllipsisType, NoneType)
    if isinstance(index, list) and len(index) < 32:
        index = tuple(index) if any(isinstance(each, spans_dimensions) for each in index) else index
    index = tuple(map(as_tensor, index)) if isinstance(index, tuple) else as_tensor(index)
    return func(args[0], index, *args[2:])


@_handles(T.__deepcopy__)
def _deepcopy(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch copies a real tensor through its storage, which no mode sees."""
    tensor, memo = args
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or not tensor.is_leaf:
        return func(*args)
    made = tensor.detach().clone()
    vars(made).update(copy.deepcopy(vars(tensor), memo))
    return made.requires_grad_(tensor.requires_grad)


_thread = threading.local()


def active() -> FunctionMode | None:
    """That of this thread's recording."""
    disguise: FunctionMode | None = getattr(_thread, "disguise", None)
    return disguise


def _trunc_normal(tensor: torch.Tensor, *numbers: Any, **options: Any) -> Any:
    """PyTorch's is no operator, but a loop that looks at its values."""
    original, disguise = _TRUNC_NORMAL.original, active()
    if disguise is None:
        return original(tensor, *numbers, **options)
    generator = numbers[4] if numbers[4:] else options.get("generator")
    mean, std, a, b = map(float, numbers[:4])
    tensor.dim()  # The mode meets the tensor, which may come from an earlier recording.
    with _compat.without_function_hooks():
        local = _compat.local_of(disguise.in_place_of(tensor))
        if disguise.recorder.takes_over(local, generator):
            with _compat.without_modes():
                disguise.recorder.draw(
                    disguise.storages.view(local, is_write=True),
                    lambda: _init.truncated_at(mean, std, a, b),
                    lambda real: original(real, mean, std, a, b),
                )
            return tensor
    return original(tensor, *numbers, **options)


def _both_fans(tensor: torch.Tensor) -> Any:
    if (disguise := active()) is not None:
        with _compat.without_function_hooks():
            memory = disguise.storages.find(_compat.local_of(tensor))
        disguise.recorder.fans = None if memory is None else Fans(memory, ("fan_in", "fan_out"))
    return _BOTH_FANS.original(tensor)


def _one_fan(tensor: torch.Tensor, mode: str) -> Any:
    fan = _ONE_FAN.original(tensor, mode)
    if (disguise := active()) is not None and (both := disguise.recorder.fans) is not None:
        disguise.recorder.fans = Fans(both.memory, (mode.lower(),))
    return fan


_TRUNC_NORMAL = InitHook(InitHook.TRUNC_NORMAL, _trunc_normal)
_BOTH_FANS = InitHook(InitHook.BOTH_FANS, _both_fans)
_ONE_FAN = InitHook(InitHook.ONE_FAN, _one_fan)


def _host_generators() -> dict[str, object]:
    _, words, *position = np.random.get_state()
    return {"NumPy's": (np.asarray(words).tobytes(), position), "Python's": random.getstate()}


@contextlib.contextmanager
def recording(disguise: FunctionMode, device: torch.device) -> Iterator[list[str]]:
    """Records this thread, with `device` as the default. Afterwards the list has a warning if the
    code drew from a global generator that is not PyTorch's."""
    notes: list[str] = []
    before, outer = _host_generators(), active()
    default = contextlib.nullcontext() if torch.get_default_device() == device else device
    _thread.disguise = disguise
    try:
        with _TRUNC_NORMAL, _BOTH_FANS, _ONE_FAN, default, disguise, disguise.recorder:
            yield notes
    finally:
        _thread.disguise = outer
        with _compat.without_modes():
            disguise.storages.close()
    if used := [name for name, state in _host_generators().items() if state != before[name]]:
        notes.append(
            f"the model's code drew from {' and '.join(used)} global generator, which the key does "
            "not control: seed it alike on every rank, or the ranks may get different weights"
        )
