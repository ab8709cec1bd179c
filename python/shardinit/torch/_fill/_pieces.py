"""Fills a tensor on any device with values from the CPU, a bounded piece at a time."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Iterator

import torch

from shardinit import _arrays
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._shards import at, layout_of

Launch = Callable[[torch.Tensor, Layout], None]
"""Has the kernels write the values of some global indices into a tensor of that shape."""

_PIECE_BYTES = 8 * 2**20
_PIECES_IN_FLIGHT = 4
_CACHE_LINE = 64


def fill(out: torch.Tensor, index: Layout, launch: Launch) -> None:
    _arrays.check_dense(out)
    positions = layout_of(out)
    if not _layouts.is_nested(positions):
        raise ValueError(
            f"the output overlaps itself or interleaves its dimensions: shape {positions.shape} "
            f"with strides {positions.strides}; fill a tensor with memory for every element"
        )
    send = _pinned_buffers.send if _has_streams(out.device) else _send_and_wait
    for part, indices in _parts(out.detach(), index):
        send(part, indices, launch)


def upload(out: torch.Tensor, values: torch.Tensor) -> None:
    """From host memory of the same dtype, which may be changed or freed as soon as this returns.

    A blocking copy would wait for all that was launched before. One that does not block may read
    its source later, so it reads a pinned buffer of ours.
    """
    if out.is_cpu or not _has_streams(out.device):
        out.copy_(values)
        return

    def stage(piece: torch.Tensor, positions: Layout) -> None:
        piece.copy_(at(values, positions))

    values = values.expand(out.shape)
    for part, positions in _parts(out.detach(), layout_of(values)):
        _pinned_buffers.send(part, positions, stage)


def _parts(out: torch.Tensor, index: Layout) -> Iterator[tuple[torch.Tensor, Layout]]:
    """These are cut by `narrow`: a device such as XLA's cannot write through `as_strided`."""
    if out.nbytes <= _PIECE_BYTES:
        yield out, index
        return
    dim, size = next((dim, size) for dim, size in enumerate(out.shape) if size > 1)
    rows = max(1, _PIECE_BYTES // (out.nbytes // size))
    for start in range(0, size, rows):
        stop = min(start + rows, size)
        yield from _parts(out.narrow(dim, start, stop - start), index.narrow(dim, start, stop))


def _has_streams(device: torch.device) -> bool:
    module = getattr(torch, device.type, None)
    return hasattr(module, "current_stream") and hasattr(module, "Event")


def _send_and_wait(out: torch.Tensor, index: Layout, launch: Launch) -> None:
    piece = torch.empty(out.shape, dtype=out.dtype, device="cpu")
    launch(piece, index)
    out.copy_(piece)


@dataclasses.dataclass
class _Buffer:
    memory: torch.Tensor
    used: int = 0
    last_copies: dict[object, torch.Event] = dataclasses.field(default_factory=dict)
    """By stream, the event that follows its latest copy from this buffer."""


class PinnedBuffers:
    """The CPU fills one while the device copies from the others. Small pieces share a buffer,
    and the host waits only when every buffer is full and still being copied from.

    They are our own, because PyTorch's allocator would keep a set for each size of piece.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight: collections.deque[_Buffer] = collections.deque()

    def send(self, out: torch.Tensor, index: Layout, launch: Launch) -> None:
        module = torch.get_device_module(out.device)
        if getattr(module, "is_current_stream_capturing", bool)():
            raise RuntimeError(
                f"a graph cannot capture a fill on {out.device}, whose values come from the CPU: "
                "fill the tensor outside the graph"
            )
        with self._lock:
            buffer = self._buffer_with_room(out.nbytes)
            piece = buffer.memory.narrow(0, buffer.used, out.nbytes).view(out.dtype).view(out.shape)
            buffer.used += -(-out.nbytes // _CACHE_LINE) * _CACHE_LINE
            launch(piece, index)
            out.copy_(piece, non_blocking=True)
            stream, copied = module.current_stream(out.device), module.Event()
            copied.record(stream)
            buffer.last_copies[stream] = copied

    def _buffer_with_room(self, size: int) -> _Buffer:
        if self._in_flight and self._in_flight[-1].used + size <= _PIECE_BYTES:
            return self._in_flight[-1]
        if len(self._in_flight) < _PIECES_IN_FLIGHT:
            with torch.inference_mode(False):
                memory = torch.empty(_PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            for copied in self._in_flight[0].last_copies.values():
                copied.synchronize()
            memory = self._in_flight.popleft().memory
        self._in_flight.append(_Buffer(memory))
        return self._in_flight[-1]


_pinned_buffers = PinnedBuffers()
