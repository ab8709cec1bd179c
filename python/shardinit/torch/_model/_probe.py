"""Tries what we read off PyTorch's call stack, and what we intercept, for its effect.

A release that renames one of those functions is then an error, and never other weights.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch import nn

from shardinit import TruncatedNormal
from shardinit.torch._compat import UnsupportedPyTorchError, _frames, _modules
from shardinit.torch._record import _places
from shardinit.torch._record._published import published
from shardinit.torch._record._too_early import UsedTooEarlyError
from shardinit.torch._tape._steps import Step

Record = Callable[[Callable[[], nn.Module]], nn.Module]


def check_pytorch(record: Record) -> None:
    """For each call of `deferred`."""
    if not nn.init.constant_(torch.zeros(1, device="cpu"), 1).item():
        raise RuntimeError(
            "something makes torch.nn.init do nothing here, as Lightning's "
            "init_module(empty_init=True) and transformers' no_init_weights do: call deferred "
            "outside that context, since it allocates nothing anyway"
        )
    _frames.check_frames()
    _try_once(record)


@functools.cache
def _try_once(record: Record) -> None:
    """A new thread has none of the caller's modes, and none of its frames."""
    outcomes: list[list[str]] = []
    thread = threading.Thread(target=lambda: outcomes.append(list(_failures(record))))
    thread.start()
    thread.join()
    if failures := outcomes[0] if outcomes else ["its calls"]:
        raise UnsupportedPyTorchError(f"we no longer recognize {' and '.join(failures)}")


class _Layer(nn.Module):
    """It registers its tensor by hand, since a library may have patched the usual way."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        _modules.parameters(self)["weight"] = nn.Parameter(tensor)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs * self.get_parameter("weight")


def _build() -> nn.Module:
    table = torch.empty(1, device=torch.get_default_device())
    # Too narrow for `_inverse_cdf`, which would hide a missed hook by fusing PyTorch 2.10's steps.
    layer = _Layer(nn.init.trunc_normal_(table, a=0.0, b=1e-10))
    layer.inner = _Layer(nn.init.xavier_normal_(torch.empty(1, 1, 1))).cpu()
    return layer


def _steps_of(tensor: torch.Tensor) -> list[Step]:
    return [write.step for write in published[tensor.untyped_storage()].writes]


def _raises(kind: type[Exception], action: Callable[[], object]) -> bool:
    with contextlib.suppress(kind):
        action()
        return False
    return True


def _failures(record: Record) -> Iterator[str]:
    layer = record(_build)
    table, kernel = layer.get_parameter("weight"), layer.get_parameter("inner.weight")
    if not isinstance(getattr(_steps_of(table)[-1], "dist", None), TruncatedNormal):
        yield "nn.init.trunc_normal_"
    if not getattr(_steps_of(kernel)[0], "fans", None):
        yield "the fans of nn.init"
    if _places.place_of(table).device or not _places.place_of(kernel).device:
        yield "get_default_device or Module.cpu"
    if len(_steps_of(kernel)) == len(_steps_of(nn.init.dirac_(kernel))):
        yield "nn.init's tests for the meta device"
    if not _raises(UsedTooEarlyError, lambda: layer(torch.zeros(1))):
        yield "a forward pass"
    if not _raises(ValueError, lambda: _Layer(torch.zeros(1)).to(table.device)):
        yield "Module.to"
