"""Wrappers for a few functions of `torch.nn.init`. They change nothing for other tensors."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from shardinit.torch import _compat
from shardinit.torch._compat import InitHook
from shardinit.torch._fill import _init
from shardinit.torch._record._operator_mode import OperatorMode
from shardinit.torch._record._plain_code import PlainOperators
from shardinit.torch._record._recorded import Recorded
from shardinit.torch._sharding import _wrappers
from shardinit.torch._tape import _steps
from shardinit.torch._tape._steps import Fans, Fault, Unknown


def _trunc_normal(tensor: torch.Tensor, *numbers: Any, **options: Any) -> Any:
    """PyTorch's is no operator, but a loop that looks at its values, and it skips meta tensors."""
    original = _TRUNC_NORMAL.original
    _refuse_opaque(tensor, "trunc_normal_")
    if (operators := _operators_for(tensor)) is None:
        return original(tensor, *numbers, **options)
    session = _compat.thread.session
    tensor.dim()  # A session's mode meets the tensor, which may come from an earlier recording.
    target = tensor if session is None else session.functions.in_place_of(tensor)

    generator = numbers[4] if numbers[4:] else options.get("generator")
    mean, std, a, b = map(float, numbers[:4])
    with _compat.without_modes():
        local = _wrappers.unwrap(target)
        if operators.takes_over(local, generator):
            operators.draw(
                operators.storages.view(local, is_write=True),
                lambda: _init.truncated_at(mean, std, a, b),
                lambda real: original(real, mean, std, a, b),
            )
            return tensor
    if session is not None:
        return original(tensor, *numbers, **options)
    if not _is_refused(tensor):
        # The loop runs on a real tensor, which then has the generator's very numbers.
        values = torch.empty(local.shape, dtype=local.dtype, device="cpu")
        local.detach().copy_(original(values, *numbers, **options))
    return tensor


def _operators_for(tensor: torch.Tensor) -> OperatorMode | None:
    """The mode that records what is done to this tensor now, if any does."""
    if torch.compiler.is_compiling():
        return None
    if (session := _compat.thread.session) is not None:
        return session.operators  # type: ignore[no-any-return]
    return PlainOperators() if isinstance(_wrappers.unwrap(tensor), Recorded) else None


def _is_refused(tensor: torch.Tensor) -> bool:
    """Plain code cannot do to a DTensor's shard what needs all of the tensor."""
    local = _wrappers.unwrap(tensor)
    is_sharded = _compat.is_dtensor(tensor) and isinstance(local, Recorded)
    if _compat.thread.session is not None or not is_sharded:
        return False
    with _compat.without_modes():
        _steps.append(Unknown(PlainOperators().storages.view(local), Fault.SHARD_EDITED))
    return True


def _refuse_opaque(tensor: torch.Tensor, function: str) -> None:
    if torch.compiler.is_compiling() or not _wrappers.is_wrapper(local := _wrappers.unwrap(tensor)):
        return
    with _compat.without_function_hooks():
        inner = [each for each in _wrappers.leaves(local) if each.is_meta]
    if any(_compat.thread.session or isinstance(each, Recorded) for each in inner):
        raise NotImplementedError(
            f"{function} of a {type(local).__name__} cannot be recorded: initialize the tensor "
            "before it is converted"
        )


def _refusing_dtensors(name: str) -> InitHook:
    def run(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return hook.original(tensor, *args, **kwargs)
        _refuse_opaque(tensor, name)
        if _is_refused(tensor):
            # A later draw may replace the values, and its key depends on the draws before it.
            hook.original(_wrappers.unwrap(tensor).new_empty(tensor.shape), *args, **kwargs)
            return tensor
        if _wrappers.is_wrapper(tensor) and isinstance(inner := _wrappers.unwrap(tensor), Recorded):
            hook.original(inner, *args, **kwargs)  # The wrapper would say that it is on meta.
            return tensor
        return hook.original(tensor, *args, **kwargs)

    hook = InitHook(name, run)
    return hook


def _both_fans(tensor: torch.Tensor) -> Any:
    if (operators := _operators_for(tensor)) is not None:
        with _compat.without_function_hooks():
            memory = operators.storages.find(_wrappers.unwrap(tensor))
        _compat.thread.fans = None if memory is None else Fans(memory, ("fan_in", "fan_out"))
    return _BOTH_FANS.original(tensor)


def _one_fan(tensor: torch.Tensor, mode: str) -> Any:
    fan = _ONE_FAN.original(tensor, mode)
    if not torch.compiler.is_compiling() and (both := _compat.thread.fans) is not None:
        _compat.thread.fans = Fans(both.memory, (mode.lower(),))
    return fan


_TRUNC_NORMAL = InitHook(InitHook.TRUNC_NORMAL, _trunc_normal)
_BOTH_FANS = InitHook(InitHook.BOTH_FANS, _both_fans)
_ONE_FAN = InitHook(InitHook.ONE_FAN, _one_fan)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    _compat.thread.fans = None
    try:
        with _TRUNC_NORMAL, _BOTH_FANS, _ONE_FAN:
            yield
    finally:
        _compat.thread.fans = None


@functools.cache
def keep_installed() -> None:
    """For plain code, from the first recording on: nothing else sees these functions skip a DTensor
    that is on meta."""
    skipping = map(_refusing_dtensors, InitHook.SKIPPING_META)
    for hook in (_TRUNC_NORMAL, _BOTH_FANS, _ONE_FAN, *skipping):
        hook.__enter__()
