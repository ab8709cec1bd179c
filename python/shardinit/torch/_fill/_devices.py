"""Decides for each device whether our kernels run on it, or the CPU sends it the values."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Protocol

import torch

from shardinit import _core
from shardinit._warnings import KernelMismatchWarning, NoKernelsWarning, warn
from shardinit.torch._fill import _pieces
from shardinit.torch._fill._pieces import Launch
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._sharding._shards import at, layout_of

# One element of a normal in 500 takes another path, so a few thousand meet both.
_WINDOW = 2048

_are_checking = contextvars.ContextVar("shardinit spot checks", default=False)
_without_kernels: set[torch.device] = set()
_trusted: set[tuple[torch.device, Hashable]] = set()


class Call(Protocol):
    def launch(self, out: torch.Tensor, index: Layout) -> None: ...

    def kernel_for(self, dtype: torch.dtype) -> Hashable:
        """Equal for two calls that run the same code."""

    def enlarged(self, count: int) -> "Call":
        """The same kind of draw, of an array with at least so many elements."""


@contextlib.contextmanager
def spot_checks() -> Iterator[None]:
    """Compares each kernel's first use on each GPU with the CPU, which waits for that GPU."""
    token = _are_checking.set(True)
    try:
        yield
    finally:
        _are_checking.reset(token)


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # ROCm calls itself CUDA too.


def fill(out: torch.Tensor, index: Layout, call: Call) -> None:
    device, launch = out.device, call.launch
    if not is_nvidia(device) or device in _without_kernels:
        _pieces.fill(out, index, launch)
    elif problem := _try_launch(out, index, launch):
        _pieces.fill(out, index, launch)
        is_first = not _without_kernels
        _without_kernels.add(device)
        if is_first:
            warn(
                NoKernelsWarning,
                f"shardinit's kernels cannot run on {device}, so its weights are drawn on the CPU "
                f"and copied there, which gives the same bits more slowly. The reason: {problem}",
            )
    elif _are_checking.get() and (use := (device, call.kernel_for(out.dtype))) not in _trusted:
        if _agrees_with_the_cpu(out, index, call):
            _trusted.add(use)
        else:
            _without_kernels.add(device)
            _pieces.fill(out, index, launch)
            warn(
                KernelMismatchWarning,
                f"a kernel of shardinit's gave other values on {device} than on the CPU, so this "
                "process now draws that GPU's weights on the CPU and copies them there, and they "
                "are right. Please run `shardinit check` on this machine, and report its output",
            )


def _try_launch(out: torch.Tensor, index: Layout, launch: Launch) -> str:
    """Why the kernels cannot run, with the cure; or nothing if they have been launched."""
    if problem := _core.why_no_cuda_devices():
        return problem
    try:
        launch(out, index)
    except RuntimeError as error:  # Bad arguments are a ValueError or a TypeError.
        return str(error)
    return ""


def _agrees_with_the_cpu(out: torch.Tensor, index: Layout, call: Call) -> bool:
    """Gathers samples on the GPU, so that reading them all back is one wait."""
    samples = [
        (at(out.detach(), positions), indices, call)
        for positions, indices in _windows(layout_of(out), index)
    ]
    if out.numel() < _WINDOW:  # So small a fill may not have reached the kernel's main loop.
        larger, indices = call.enlarged(_WINDOW), row_major((_WINDOW,))
        spare = torch.empty(_WINDOW, dtype=out.dtype, device=out.device)
        larger.launch(spare, indices)
        samples.append((spare, indices, larger))

    sizes = [values.numel() for values, _, _ in samples]
    found, expected = (
        torch.empty(sum(sizes), dtype=out.dtype, device=device) for device in (out.device, "cpu")
    )
    parts = zip(samples, found.split(sizes), expected.split(sizes), strict=True)
    for (values, indices, source), on_gpu, on_cpu in parts:
        on_gpu.view(values.shape).copy_(values)
        source.launch(on_cpu.view(values.shape), indices)
    found = torch.empty_like(expected).copy_(found)
    return torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


def _windows(positions: Layout, index: Layout) -> set[tuple[Layout, Layout]]:
    """Small blocks at the start, in the middle and at the end of a fill."""
    found = set()
    for halves in range(3):
        window, room = (positions, index), _WINDOW
        for dim, size in reversed(list(enumerate(positions.shape))):
            length = min(size, room)
            start, room = (size - length) * halves // 2, room // length
            first, second = (layout.narrow(dim, start, start + length) for layout in window)
            window = first, second
        found.add(window)
    return found
