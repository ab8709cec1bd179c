"""Where a recorded tensor would be, had the code run for real. Use it with PyTorch's hooks off."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from shardinit.torch._compat import _modes

CPU, META = torch.device("cpu"), torch.device("meta")

DEFAULT_CPU = torch.device("cpu")
"""What a tensor reports while no code has named its device. Code that passes this very object on,
as in `device=weight.device`, names none either."""

_PLACE = "_shardinit_place"  # an attribute of a meta storage


class Place(NamedTuple):
    device: torch.device | None = None
    """None if no code has named one, and `materialize` is to choose."""
    is_pinned: bool = False
    is_shared: bool = False  # between processes

    @property
    def reported(self) -> torch.device:
        return DEFAULT_CPU if self.device is None else self.device


UNNAMED = Place()


def place_of(tensor: torch.Tensor) -> Place:
    if not tensor.is_meta:
        return UNNAMED if tensor.is_cpu else Place(tensor.device)
    if tensor.layout != torch.strided:
        return UNNAMED
    return of_storage(tensor.untyped_storage())


def of_storage(storage: torch.UntypedStorage) -> Place:
    return getattr(storage, _PLACE, UNNAMED)


def set_place(tensor: torch.Tensor, place: Place) -> None:
    """For a meta tensor, and all others on its storage."""
    setattr(tensor.untyped_storage(), _PLACE, place)


_metas: dict[torch.device | None, torch.device] = {}


def meta_standing_for(place: Place) -> torch.device:
    """What a recorded tensor reports to plain code: an object that tells where it really is."""
    return _metas.setdefault(place.device, torch.device("meta"))


def stood_for(device: object) -> Place | None:
    return next((Place(real) for real, meta in _metas.items() if meta is device), None)


def with_index(device: torch.device) -> torch.device:
    """As a real tensor would report it: "cuda" means the GPU that is current now."""
    if device.type == "cpu":
        return CPU
    if device.index is not None or device.type == "meta":
        return device
    if (current := getattr(getattr(torch, device.type, None), "current_device", None)) is not None:
        return torch.device(device.type, current())
    with _modes.without_modes():
        return torch.empty(0, device=device).device


def of_result(operands: Iterable[tuple[torch.Tensor, Place]]) -> Place:
    """Any accelerator wins. The CPU stays named only if each operand but for scalars names it."""
    on_cpu: dict[bool, list[Place]] = {False: [], True: []}
    for tensor, place in operands:
        if place.reported != CPU:
            return Place(place.device)
        on_cpu[tensor.dim() == 0].append(place)
    deciding = on_cpu[False] or on_cpu[True]
    return Place(CPU) if deciding and all(place.device for place in deciding) else UNNAMED
