"""Intercepts the few calls of PyTorch's that no mode or subclass sees.

The hooks are in place only while something is being recorded or is still deferred, and they change
nothing for other tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from shardinit.torch._compat import _aten, _modes, _modules, _tensors
from shardinit.torch._compat._process import Override, ProcessWide, Redirect, slower_collector
from shardinit.torch._fill import _init
from shardinit.torch._record import _edit_keys
from shardinit.torch._record._identities import RECORD
from shardinit.torch._record._operator_mode import OperatorMode
from shardinit.torch._record._plain_code import PlainOperators
from shardinit.torch._record._published import fake_address, published
from shardinit.torch._record._randomness import Reseeding
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._sharding import _wrappers
from shardinit.torch._tape import _steps
from shardinit.torch._tape._faults import Doubt, Fault
from shardinit.torch._tape._operators import tensors_in
from shardinit.torch._tape._steps import Fans, Unknown

Original = Callable[..., Any]

_SPARSE = Doubt("has zeros that sparse_ placed without the key: call it inside deferred", True)

ATTACHED_AT = "_shardinit_attached_at"
"""A storage's attribute: when a thread that does not record made it a parameter, while one did."""


def _trunc_normal(original: Original, tensor: torch.Tensor, *numbers: Any, **options: Any) -> Any:
    """PyTorch's is no operator, but a loop that looks at its values, and it skips meta tensors."""
    _refuse_opaque(tensor, "trunc_normal_")
    if (operators := _operators_for(tensor)) is None:
        return original(tensor, *numbers, **options)
    session = _modes.thread.session
    tensor.dim()  # A session's mode meets the tensor, which may come from an earlier recording.
    target = tensor if session is None else session.functions.in_place_of(tensor)

    generator = numbers[4] if numbers[4:] else options.get("generator")
    mean, std, a, b = map(float, numbers[:4])
    with _modes.without_modes():
        local = _wrappers.unwrap(target)
        if operators.takes_over(local, generator):
            view = operators.storages.view(local, is_write=True)
            operators.draw(view, lambda: _init.truncated_at(mean, std, a, b), generator)
            torch.autograd.graph.increment_version(local)
            return tensor
    if session is not None:
        return original(tensor, *numbers, **options)
    if not _mark_if_sharded(tensor):
        # The loop runs on a real tensor, which then has the generator's very numbers.
        values = torch.empty(local.shape, dtype=local.dtype, device="cpu")
        local.detach().copy_(original(values, *numbers, **options))
    return tensor


def _operators_for(tensor: torch.Tensor) -> OperatorMode | None:
    """The mode that records what is done to this tensor now, if any does."""
    if torch.compiler.is_compiling():
        return None
    if (session := _modes.thread.session) is not None:
        return session.operators  # type: ignore[no-any-return]
    return PlainOperators() if isinstance(_wrappers.unwrap(tensor), DeferredTensor) else None


def _mark_if_sharded(tensor: torch.Tensor) -> bool:
    """Gives a DTensor a fault, if plain code does a step to it that needs all of the tensor."""
    local = _wrappers.unwrap(tensor)
    is_sharded = _tensors.is_dtensor(tensor) and isinstance(local, DeferredTensor)
    if _modes.thread.session is not None or not is_sharded:
        return False
    with _modes.without_modes():
        _steps.append(Unknown(PlainOperators().storages.view(local), Fault.SHARD_EDITED))
    return True


def _refuse_opaque(tensor: torch.Tensor, function: str) -> None:
    if torch.compiler.is_compiling() or not _wrappers.is_wrapper(local := _wrappers.unwrap(tensor)):
        return
    with _modes.without_function_hooks():
        inner = [leaf for leaf in _wrappers.leaves(local) if leaf.is_meta]
    if any(_modes.thread.session or isinstance(leaf, DeferredTensor) for leaf in inner):
        raise NotImplementedError(
            f"{function} of a {type(local).__name__} cannot be recorded: initialize the tensor "
            "before it is converted"
        )


def _skipping_meta(original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """These return at once for a DTensor or a wrapper, which say that they are on meta."""
    if torch.compiler.is_compiling():
        return original(tensor, *args, **kwargs)
    _refuse_opaque(tensor, original.__name__)
    if _mark_if_sharded(tensor):
        # A later draw may replace the values, and its key depends on the draws before it.
        spare = _wrappers.unwrap(tensor).new_empty(tensor.shape)
        _edit_keys.note_weights([original(spare, *args, **kwargs)])
    elif _wrappers.is_wrapper(tensor) and isinstance(
        inner := _wrappers.unwrap(tensor), DeferredTensor
    ):
        original(inner, *args, **kwargs)
    else:
        original(tensor, *args, **kwargs)
    if original.__name__ == "sparse_" and isinstance(_operators_for(tensor), PlainOperators):
        published[_wrappers.unwrap(tensor).untyped_storage()].writes[-1].step.doubt = _SPARSE
    return tensor


def _both_fans(original: Original, tensor: torch.Tensor) -> Any:
    if (operators := _operators_for(tensor)) is None:
        return original(tensor)
    shape = tuple(tensor.shape)
    with _modes.without_function_hooks():
        memory = operators.storages.find(_wrappers.unwrap(tensor))
        _modes.thread.fans = memory and Fans(memory, shape, ("fan_in", "fan_out"))
        if type(tensor) in _wrappers.PLAIN_CLASSES and tensor.shape == shape:
            return original(tensor)  # It asks for each size, and no mode has another answer.
    return original(tensor)


def _one_fan(original: Original, tensor: torch.Tensor, mode: str) -> Any:
    fan = original(tensor, mode)
    if not torch.compiler.is_compiling() and (both := _modes.thread.fans) is not None:
        _modes.thread.fans = Fans(both.memory, both.shape, (mode.lower(),))
    return fan


def _get_rng_state(original: Original) -> Any:
    state = original()
    if (session := _modes.thread.session) is not None:
        session.reseeding.save(state)
    return state


def _set_generator(original: Original, *args: Any, **kwargs: Any) -> Any:
    Reseeding.seen_calls += 1
    session = _modes.thread.session
    if session is not None and not session.operators.ignores_generators:
        session.reseeding.set_to(next(iter([*args, *kwargs.values()]), None))
    return original(*args, **kwargs)


def _write_to_storage(original: Original, storage: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch makes a plain tensor on the storage for the write, and that has no hooks."""
    if not _modes.thread.follows or storage.untyped() not in published:
        return original(storage, *args, **kwargs)
    with _modes.NotFollowing(), PlainOperators() as operators:
        result = original(storage, *args, **kwargs)
    operators.finish()
    return result


def _storage_address(original: Original, storage: torch.UntypedStorage) -> Any:
    address = original(storage)
    is_recorded = not address and (_modes.thread.session is not None or storage in published)
    return fake_address(storage) if is_recorded and storage.device.type == "meta" else address


def _attach(original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
    """Sees the tensors and the layers that code puts in a module."""
    result = original(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        return result
    if (session := _modes.thread.session) is not None:
        session.on_attach(module)
    if not _modes.thread.follows:
        return result
    given = [*args, *kwargs.values()]
    for value in given if while_recording.holders else ():
        if type(value) is torch.nn.Parameter and value.layout == torch.strided:
            setattr(value.untyped_storage(), ATTACHED_AT, _steps.now())
    if RECORD in vars(module):
        layers = [
            layer for value in given if isinstance(value, Module) for layer in value.modules()
        ]
        stores = (_modules.parameters, _modules.buffers, vars)
        held = [value for layer in layers for store in stores for value in store(layer).values()]
        _edit_keys.note_weights(tensors_in(given + held))
    return result


def _data_of_parameter(parameter: torch.Tensor) -> torch.Tensor:
    """A write through `detach` raises autograd's count, by which a session sees another thread."""
    is_counted = _modes.thread.session is None and parameter.is_meta and not is_lazy(parameter)
    return parameter.detach() if is_counted else _DATA.__get__(parameter)


def _method(owner: type, name: str, hook: Original) -> Override:
    original = getattr(owner, name)
    return Override(owner, name, lambda *args, **kwargs: hook(original, *args, **kwargs))


_DATA: Any = torch.Tensor.data
_SKIPPING_META = (torch.nn.init.orthogonal_, torch.nn.init.dirac_, torch.nn.init.sparse_)
_SETTING_GENERATOR = (torch.random.manual_seed, torch.random.seed, torch.random.set_rng_state)
_ATTACHING = (
    Module.register_parameter, Module.register_buffer, Module.add_module,
    torch.nn.ModuleList.insert, torch.nn.Sequential.insert,
)  # fmt: skip
_STORAGE_WRITES = ("copy_", "fill_", "__setitem__")

while_deferred = ProcessWide(
    Redirect(_aten.TRUNC_NORMAL, _trunc_normal),
    Redirect(_aten.BOTH_FANS, _both_fans),
    Redirect(_aten.ONE_FAN, _one_fan),
    *(Redirect(function, _skipping_meta) for function in _SKIPPING_META),
    *(Redirect(function, _set_generator) for function in _SETTING_GENERATOR),
    Redirect(torch.random.get_rng_state, _get_rng_state),
    *(Redirect(function, _attach) for function in _ATTACHING),
    _method(Module, "__setattr__", _attach),
    *(_method(torch.UntypedStorage, name, _write_to_storage) for name in _STORAGE_WRITES),
    _method(torch.TypedStorage, _aten.SET_STORAGE_ITEMS, _write_to_storage),
    _method(torch.UntypedStorage, "data_ptr", _storage_address),
    is_still_needed=lambda: bool(published),
)
while_recording = ProcessWide(
    Override(torch.nn.Parameter, "data", property(_data_of_parameter, _DATA.__set__)),
    slower_collector,
)
