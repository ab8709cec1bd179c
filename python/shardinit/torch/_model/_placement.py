"""Which device each of a model's meta tensors is allocated on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from shardinit.torch._compat import _modes, _modules, _tensors
from shardinit.torch._model import _recordings
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._slots import Kind
from shardinit.torch._record import _places
from shardinit.torch._record._places import CPU, META, Place


def default_device(
    entries: Sequence[TensorEntry], asked: torch.device | str | int | None
) -> torch.device:
    """For the tensors whose device no code has named."""
    if asked is None:
        tensors: Any = filter(_tensors.is_dtensor, map(_outermost, entries))
        meshes = (tensor.device_mesh for tensor in tensors)
        asked = next((mesh.device_type for mesh in meshes), _modes.default_device() or CPU)
        asked = CPU if torch.device(asked) == META else asked
    if (device := torch.device(asked)).type == "meta":
        raise ValueError("device must be one with memory, such as cpu or cuda, not meta")
    return _places.with_index(device)


def _outermost(entry: TensorEntry) -> torch.Tensor:
    wrapping = entry.slots[0].wrapping
    return entry.tensor if wrapping is None else wrapping.tensor


def place_all(
    named: Sequence[tuple[str, Module]],
    entries: Sequence[TensorEntry],
    default: torch.device,
    overrides: bool,
) -> None:
    """Sets each entry's place. With `overrides`, the default holds for all but offloaded shards,
    which FSDP2 would refuse anywhere else."""
    offloaded = {
        id(shard): is_pinned
        for _, module in named
        for shard, is_pinned in _modules.offloaded_shards(module)
    }
    unplaced, is_cpu = [], default == CPU
    for entry in entries:
        place = _places.place_of(entry.local)
        if entry.is_real:
            place = Place(entry.local.device)
        elif offloaded and id(_outermost(entry)) in offloaded:
            place = Place(CPU, is_pinned=offloaded[id(_outermost(entry))])
        elif overrides or place.device is None:
            if place.device is None:
                unplaced.append(entry)
            place = Place(CPU, place.is_pinned, place.is_shared) if is_cpu else Place(default)
        entry.place = place
    if is_cpu and not overrides and any(entry.place.device != CPU for entry in entries):
        unsharded = [entry for entry in unplaced if not _tensors.is_dtensor(_outermost(entry))]
        _put_beside_neighbours(entries, unsharded)


def _put_beside_neighbours(entries: Sequence[TensorEntry], unplaced: list[TensorEntry]) -> None:
    """An adapter that was built on meta joins its base. A recorded one would eagerly be on the CPU,
    and joins only weights that have been loaded in the place of recorded ones."""
    placed = {entry for entry in entries if entry.kind is Kind.PARAMETER}.difference(unplaced)
    in_order = [entry for entry in entries if entry in placed]
    of_any = _devices_by_module(in_order)
    of_loaded = _devices_by_module(list(filter(_recordings.was_loaded, in_order)))
    for entry in unplaced:
        devices = of_loaded if entry.is_on_tape else of_any
        nearest = next((devices[path] for path in _enclosing(entry) if path in devices), CPU)
        if nearest != CPU:
            entry.place = Place(nearest)


def _devices_by_module(entries: Sequence[TensorEntry]) -> dict[str, torch.device]:
    """By a module's path, the device of the first of these tensors within it."""
    return {path: entry.device for entry in reversed(entries) for path in _enclosing(entry)}


def _enclosing(entry: TensorEntry) -> list[str]:
    """The paths of the modules around a tensor, the nearest first."""
    parts = entry.slots[0].path.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]
