"""A function mode under which recorded tensors pass for real ones.

PyTorch, timm and transformers all skip their initialization for a tensor that says it is on meta.
The calls that need more than passing on have handlers, in `_device_functions`, `_memory_functions`
and `_value_functions`.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardinit import _callers
from shardinit.torch._compat import _modes, _tensors
from shardinit.torch._fill import _kernels
from shardinit.torch._record import _places, _subclass
from shardinit.torch._record._identities import Identity, identity_of, set_identity
from shardinit.torch._record._operator_mode import OperatorMode
from shardinit.torch._record._places import CPU, DEFAULT_CPU, META, Place
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._record._write_counts import Writes
from shardinit.torch._sharding import _wrappers
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._tape import _operators
from shardinit.torch._tape._steps import Fill, Memory

T: Any = torch.Tensor
GET_DATA, SET_DATA = T.data.__get__, T.data.__set__
Handler = Callable[["FunctionMode", Any, tuple[Any, ...], dict[str, Any]], Any]

_FACTORIES = _modes.factories()
_FIRST_VALUES: dict[Any, int | None] = {torch.empty: None, torch.zeros: 0, torch.ones: 1}
_handlers: dict[Any, Handler] = {}

needed_in_plain_code: set[Any] = set()
"""The functions whose handlers plain code needs too. The others only make a tensor look real."""

# These concern the tensor object and not its values, so they never go to a stand-in.
_OF_THE_OBJECT = frozenset(
    [T.requires_grad_, T.register_hook, T.is_leaf.__get__, T.grad_fn.__get__, T.__hash__]
    + [T.__deepcopy__]
    + [
        accessor
        for field in (T.requires_grad, T.grad)
        for accessor in (field.__get__, field.__set__)
    ]
)
_STOCK_CLASSES = frozenset([torch.Tensor, torch.nn.Parameter])
# Most of a constructor's calls ask these, which are true of a recorded tensor as it is.
_DESCRIPTIONS = frozenset([T.dim, T.size, T.numel, T.shape.__get__, T.grad_fn.__get__])
_CHANGE_GEOMETRY = frozenset(
    [T.resize_, T.resize_as_, T.t_, T.transpose_, T.squeeze_, T.unsqueeze_, T.as_strided_]
)


def handles(*functions: Any, in_plain_code: bool = False) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(functions, handler))
        needed_in_plain_code.update(functions if in_plain_code else ())
        return handler

    return register


class FunctionMode(TorchFunctionMode):
    def __init__(self, operators: OperatorMode) -> None:
        super().__init__()
        self.operators, self.storages = operators, operators.storages
        self._probe: torch.Tensor | None = None  # made only to learn the default device
        self.asked_for_meta: set[Memory] = set()
        self.default_at_start: torch.device | None = None
        """If this is the CPU, a tensor that is made by default names no device."""
        self.is_loading: Callable[[], bool] = lambda: False
        """Whether a library is loading a checkpoint, and builds on meta for that reason."""
        self.carries_over = False
        """Whether to take up each tensor of an earlier recording as the code first meets it."""
        self.protected: set[int] = set()
        """The tensors, by id, that the code must not reshape or point at other memory."""
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By id: a tensor, and the one that the code gets to work on in its place."""
        self.dtensors: dict[tuple[Memory | None, Layout, tuple[int, ...]], torch.Tensor] = {}
        """Those with stand-ins, by their local memory and layout and their global shape."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) in _STOCK_CLASSES:
            if func in _DESCRIPTIONS and not self.stand_ins:
                return func(*args, **kwargs)
        elif func is _modes.SET_GRAD_MODE:
            return func(*args, **kwargs)
        elif args and _wrappers.is_wrapper(args[0]):
            self._move_to_meta(args[0])
        is_stock = _STOCK_CLASSES.issuperset(types)
        if is_stock or not any(issubclass(kind, DeferredTensor) for kind in types):
            return self._call(func, args, kwargs)
        with _modes.without_function_hooks():
            for tensor in (
                _operators.tensors_in([*args, *kwargs.values()]) if self.carries_over else ()
            ):
                if (identity := identity_of(tensor)) and identity.shape == tensor.shape:
                    self.storages.carry_over(tensor)
        with _modes.without_subclass_functions():
            result = self._call(func, args, kwargs)
        # `nn.Parameter` insists that this keeps a tensor's class.
        return self.as_recorded(result) if func is T.detach and result.is_meta else result

    def _move_to_meta(self, wrapper: torch.Tensor) -> None:
        """A wrapper is made on the device that its inner tensors claim, but its own code makes its
        views on meta, where they are. PyTorch 2.10 and 2.11 refuse a view on another device."""
        with _modes.without_modes():
            try:
                leaves = _wrappers.leaves(wrapper)
            except Exception:  # Its `__init__` is calling a method before it has set them.
                return
            if not wrapper.is_meta and any(leaf.is_meta for leaf in leaves):
                _wrappers.move_to_inner_device(wrapper)
                self.storages.wrappers_on_meta.append(weakref.ref(wrapper))

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func == SET_DATA:
            return self.set_data(args[0], self.in_place_of(args[1]))
        if self.protected and func in _CHANGE_GEOMETRY and id(args[0]) in self.protected:
            self.stand_ins[id(args[0])] = args[0], self.in_place_of(args[0]).detach()
        if not self.stand_ins or func in _OF_THE_OBJECT:
            return self.run(func, args, kwargs)

        tensors = _operators.tensors_in([*args, *kwargs.values()])
        dtensors = [tensor for tensor in tensors if _tensors.is_dtensor(tensor)]
        if not all(map(self._has_stand_in, dtensors)):
            return self.run(func, args, kwargs)  # DTensor does the work, on the local shards.
        is_shallow_copy = func is T.__reduce_ex__ and _callers.is_inside("copy", "copy", within=5)
        if dtensors and (func in (GET_DATA, T.detach) or is_shallow_copy):
            return func(*args)
        result = self.run(func, *_operators.replace((args, kwargs), torch.Tensor, self.in_place_of))
        return next((tensor for tensor in tensors if self.in_place_of(tensor) is result), result)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _FACTORIES:
            return self._make(func, args, kwargs)
        handler = _handlers.get(func)
        self.operators.has_lost_a_device = False
        self.operators.is_autocasting = _modes.is_autocasting()
        result = func(*args, **kwargs) if handler is None else handler(self, func, args, kwargs)
        if kwargs.get("device") is not None:
            self.note_if_on_the_cpu(result, kwargs["device"], args)
        elif self.operators.has_lost_a_device:
            self.place_as_operands(result, args, kwargs)
        return result

    def place_as_operands(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        operands = _operators.tensors_in([*args, *kwargs.values()])
        self.place_new(result, _places.of_result((t, self.place_of(t)) for t in operands), args)

    def note_if_on_the_cpu(self, result: Any, asked: Any, args: tuple[Any, ...]) -> None:
        """Only a function mode can tell a CPU that the code names from the default one."""
        if self.names_the_cpu(asked):
            self.place_new(result, Place(CPU), args)

    def names_the_cpu(self, asked: Any) -> bool:
        is_default = asked is None or asked is DEFAULT_CPU or asked is self.default_at_start
        if is_default or not isinstance(asked, str | torch.device):
            return False
        return str(asked).partition(":")[0] == "cpu"

    def place_new(self, result: Any, place: Place, args: tuple[Any, ...]) -> None:
        """Places the results that have no device yet, unless they are views of the arguments."""
        if place.device is None:
            return
        with _modes.without_function_hooks():
            given, made = (
                [leaf for t in _operators.tensors_in(values) for leaf in _wrappers.leaves(t)]
                for values in (args, result)
            )
            old = [tensor.untyped_storage() for tensor in given if tensor.layout == torch.strided]
            for tensor in made:
                is_new = self.storages.find(tensor) and tensor.untyped_storage() not in old
                if is_new and tensor.is_meta and self.storages.place_of(tensor).device is None:
                    _places.set_place(tensor, place)

    def _has_stand_in(self, dtensor: torch.Tensor) -> bool:
        """An alias of a DTensor, however it was made, shares that one's stand-in."""
        if id(dtensor) in self.stand_ins:
            return True
        with _modes.without_function_hooks():
            local = _wrappers.unwrap(dtensor)
            memory = self.storages.find(local) if _subclass.has_own_memory(type(local)) else None
            known = self.dtensors.get((memory, layout_of(local), tuple(dtensor.shape)))
        if known is None or id(known) not in self.stand_ins:
            return False
        self.stand_ins[id(dtensor)] = dtensor, self.in_place_of(known)
        return True

    def in_place_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.dtensors and _tensors.is_dtensor(tensor):
            self._has_stand_in(tensor)
        return self.stand_ins.get(id(tensor), (tensor, tensor))[1]

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        return META if tensor is self._probe else self.place_of(tensor).reported

    def place_of(self, tensor: torch.Tensor) -> Place:
        with _modes.without_function_hooks():
            return self.storages.place_of(_wrappers.leaves(tensor)[0])

    def values(self, tensor: torch.Tensor) -> torch.Tensor:
        if _wrappers.has_inner_tensors(tensor):
            return tensor
        with _modes.without_modes():
            real = self.storages.real_behind(tensor)
            return self.storages.values(self.storages.view(tensor)) if real is None else real

    def as_recorded(self, tensor: torch.Tensor) -> torch.Tensor:
        """An alias of a tensor on the tape, which goes on being recorded after the session."""
        if isinstance(tensor, DeferredTensor):
            return tensor
        with _modes.without_modes():
            self.storages.publish(tensor)
            return _subclass.recorded_alias(tensor)

    def set_data(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """PyTorch refuses to give a meta tensor real data, or the other way round."""
        with _modes.without_function_hooks():
            is_protected = id(tensor) in self.protected or self.in_place_of(tensor) is not tensor
            if is_protected and _tensors.is_dtensor(value):
                _wrappers.unwrap(tensor).detach().copy_(_tensors.unwrap_dtensor(value))
            elif is_protected:
                is_recorded = value.is_meta or self.storages.find(value) is not None
                stand_in = value.detach() if is_recorded else value.clone()
                self.stand_ins[id(tensor)] = tensor, stand_in
            elif not all(_subclass.has_own_memory(type(arg)) for arg in (tensor, value)):
                tensor.data = value
            else:
                is_lifted, old = tensor.is_meta and not value.is_meta, self.storages.find(tensor)
                self._swap_in(tensor, self._on_tape(value) if is_lifted else value)
                if (memory := self.storages.find(tensor)) is not None:
                    Writes.of(memory).admit(tensor, old)

    def _on_tape(self, real: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(real, device=META).copy_(real.detach())

    def _swap_in(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        with _modes.without_modes():
            if not tensor.is_meta and not value.is_meta:
                tensor.data = value
                return
            alias = _subclass.plain_alias(value)
            if isinstance(tensor, DeferredTensor):
                tensor.data = self.as_recorded(alias)
                identity = identity_of(tensor)
                if identity is not None and identity.shape != tensor.shape:
                    reshaped = Identity(identity.recording, identity.name, tuple(tensor.shape))
                    set_identity(tensor, reshaped)
            elif tensor.is_meta:
                tensor.data = alias
            else:
                _tensors.become(tensor, alias)

    def _make(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = kwargs.get("device")
        if device is None and func in _FIRST_VALUES and self._is_plain_request(args, kwargs):
            # The commonest calls by far. The dispatch mode would do the same, in thrice the time.
            with _modes.without_dispatch_hooks():
                result = torch.empty(*args, dtype=kwargs.get("dtype"), device=META)
            view = self.storages.add(result)
            if (value := _FIRST_VALUES[func]) is not None:
                self.storages.commit(Fill(view, value))
            return result
        asked = _modes.default_device() if device is None else device
        if (out := kwargs.get("out")) is not None:
            # PyTorch checks the device that is asked for against the one that `out` is really on.
            if asked is None or torch.device(asked).type == self.device_of(out).type:
                with _modes.without_function_hooks():
                    kwargs = kwargs | {"device": out.device}
            return func(*args, **kwargs)
        asks_for_meta = asked is not None and torch.device(asked) == META
        is_probe = len(args) == 1 and isinstance(args[0], list) and not args[0]
        if asks_for_meta and is_probe and self.is_loading():
            self._probe = func(*args, **kwargs)
            return self._probe
        if asks_for_meta:
            kwargs = kwargs | {"device": DEFAULT_CPU}
        handler = _handlers.get(func)
        result = func(*args, **kwargs) if handler is None else handler(self, func, args, kwargs)
        if asks_for_meta and (memory := self.storages.find(result)) is not None:
            self.asked_for_meta.add(memory)
        self.note_if_on_the_cpu(result, asked, args)
        return result

    def _is_plain_request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether it gives sizes and at most a floating-point dtype, and no other mode looks on."""
        sizes = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
        dtype = kwargs.get("dtype")
        return (
            kwargs.keys() <= {"device", "dtype"}
            and (dtype is None or dtype in _kernels.DRAWN_DTYPES)
            and {*map(type, sizes)} <= {int}
            and _modes.is_only_mode(self.operators)
        )
