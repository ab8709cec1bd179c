"""PyTorch's modes and hooks on this thread, and our own state beside them."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch.utils import _device, _python_dispatch

from shardinit.torch._compat import UnsupportedPyTorchError

Function = TypeVar("Function", bound=Callable[..., Any])

without_subclass_functions: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
without_function_hooks: Callable[[], Any] = torch._C.DisableTorchFunction
without_dispatch_hooks: Callable[[], Any] = torch._C._DisableTorchDispatch
SET_GRAD_MODE = torch._C._set_grad_enabled
"""`no_grad` calls it twice, and function modes see that."""


class _Thread(threading.local):
    follows = True
    """Whether recorded tensors put what is done to them on the tape by themselves. They do not
    while a mode does it for them, or while this package works on them."""

    session: Any = None
    """The `Session` that is recording."""

    fans: Any = None
    """The `Fans` that were just computed, and so the scale of the next draw."""

    replaced: torch.Tensor | None = None
    """What a tensor was before its last `.data` assignment, which PyTorch may still be using."""


thread = _Thread()


class NotFollowing:
    def __enter__(self) -> None:
        self._before, thread.follows = thread.follows, False

    def __exit__(self, *error: object) -> None:
        thread.follows = self._before


class ThreadState:
    """What our context managers change. Ctrl-C can come inside one of them, and skip its exit."""

    def __init__(self) -> None:
        self._ours = thread.follows, thread.session
        self._has_grad = torch.is_grad_enabled()
        self._function_state = torch._C._get_torch_function_state()
        self._function_modes = torch.overrides._get_current_function_mode_stack()
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()

    def restore(self) -> None:
        thread.follows, thread.session = self._ours
        torch.set_grad_enabled(self._has_grad)
        torch._C._set_torch_function_state(self._function_state)
        if torch.overrides._get_current_function_mode_stack() != self._function_modes:
            while torch._C._len_torch_function_stack():
                torch.overrides._pop_mode()
            for function_mode in self._function_modes:
                torch.overrides._push_mode(function_mode)
        if _python_dispatch._get_current_dispatch_mode_stack() != self._dispatch_modes:
            while torch._C._len_torch_dispatch_stack():
                _python_dispatch._pop_mode()
            for dispatch_mode in self._dispatch_modes:
                _python_dispatch._push_mode(dispatch_mode)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """PyTorch's own `__enter__` sets flags that all threads share, which keep the others from
    compiling. Older releases need them, to know that they must not compile under a mode."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's way to keep the compiler out of a mode imports the compiler, which takes
        seconds. A subclass uses `never_compiled` instead."""
        return False

    if hasattr(_python_dispatch, "any_torch_dispatch_mode_on_stack"):

        def __enter__(self) -> Self:
            _python_dispatch._push_mode(self)
            return self

        def __exit__(self, *error: object) -> None:
            _python_dispatch._pop_mode()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """PyTorch with no recording, mode, default device, autocast, autograd or compiler."""
    compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        with (
            NotFollowing(),
            without_function_hooks(),
            _python_dispatch._disable_current_modes(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            yield
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(compiler)


is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled


def is_inside_autocast() -> bool:
    """Enabled or not, which cannot be told below the dispatcher, where DTensor's operators run."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


@functools.cache
def _threading_libraries() -> ctypes.PyDLL:
    """A symbol is also looked up in the libraries that this one links."""
    return ctypes.PyDLL(torch._C.__file__)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Sums, and the split between vector and scalar code, follow the number of threads.

    OpenMP and MKL are told directly, for this thread alone. `torch.set_num_threads` would also
    decide for any thread that runs its first operator meanwhile.
    """
    before, libraries = torch.get_num_threads(), _threading_libraries()
    if not hasattr(libraries, "omp_set_num_threads"):
        raise UnsupportedPyTorchError("operators do not run on OpenMP")
    set_mkl_threads = getattr(libraries, "MKL_Set_Num_Threads_Local", int)
    mkl_before = set_mkl_threads(1)
    try:
        libraries.omp_set_num_threads(1)
        yield
    finally:
        libraries.omp_set_num_threads(before)
        set_mkl_threads(mkl_before)


def is_faking() -> bool:
    """DTensor works shapes out on fake tensors, which are none of our business."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_only_mode(mode: DispatchMode) -> bool:
    """Whether a call would reach this mode, and no other of either kind."""
    return (
        torch._C._len_torch_dispatch_stack() == 1
        and torch._C._get_dispatch_stack_at(0) is mode
        and not torch._C._len_torch_function_stack()
        and not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    )


def factories() -> frozenset[Any]:
    """The functions that follow the default device."""
    return frozenset(_device._device_constructors())


def default_device() -> torch.device | None:
    """`torch.get_default_device` makes a tensor to find out, and a recording would answer."""
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, _device.DeviceContext):
            return mode.device
    return None


def never_compiled(function: Function) -> Function:
    """Has the compiler leave a function alone, and all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_while_compiling(function: Function) -> Function:
    """Marks a pure function, which the compiler then calls as it traces, and does not look into.

    This is `torch.compiler.assume_constant_result`, without the second that importing the compiler
    takes.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def traced_in_place_of(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """Has the compiler trace the decorated function where code calls `original`. Eager calls are
    not affected."""

    def mark(function: Function) -> Function:
        vars(original)["_torchdynamo_inline"] = function
        return function

    return mark
