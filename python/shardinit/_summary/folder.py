"""Finds the tensors of a safetensors checkpoint. That format's own reader needs a framework for
bfloat16 and float8, and reads each tensor whole."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the names of the narrow floats)
import numpy as np

from shardinit import _rules
from shardinit._safetensors_dtypes import DTYPE_CODES
from shardinit._summary.reading import Block, Held

_INDEX = ".safetensors.index.json"
_NUMBERED_PART = re.compile(r"-of-0*([2-9]|[1-9]\d+)\.")
_DTYPES = {code: name for name, code in DTYPE_CODES.items()}
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit


class _Stored(NamedTuple):
    """A flattened tensor in a file. Only the slice that is being read is mapped."""

    path: Path
    dtype: np.dtype[Any]
    start: int

    def __getitem__(self, index: Any) -> Any:
        (taken,) = index
        offset = self.start + taken.start * self.dtype.itemsize
        return np.memmap(self.path, self.dtype, "r", offset, taken.stop - taken.start)


def tensors_at(path: Path) -> list[Held]:
    """`path` is a folder, its index, or one file."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    chosen = _only_checkpoint_in(path) if path.is_dir() else path
    if chosen.suffix != ".json":
        found = list(_tensors_in(chosen))
    else:
        listed = _weight_map(chosen)
        files = sorted(set(listed.values()))
        held_in = [(held, file) for file in files for held in _tensors_in(chosen.with_name(file))]
        if strays := {(held.name, file) for held, file in held_in} ^ listed.items():
            names = _rules.listed(sorted({name for name, _ in strays}), 3)
            raise ValueError(f"{chosen} and its files disagree on where {names} should be")
        found = [held for held, _ in held_in]
    # Files are in the order of the alphabet, in which layer 10 comes before layer 2.
    return sorted(found, key=lambda held: re.sub(r"\d+", lambda n: n[0].zfill(9), held.name))


def _weight_map(index: Path) -> dict[str, str]:
    try:
        return dict(json.loads(index.read_bytes())["weight_map"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{index} is no index of a checkpoint, with a weight_map") from None


def _only_checkpoint_in(folder: Path) -> Path:
    """An index, or a file that is no numbered part."""
    indices = sorted(folder.glob(f"*{_INDEX}"))
    parts = {file for index in indices for file in _weight_map(index).values()}
    others = [file for file in sorted(folder.glob("[!.]*.safetensors")) if file.name not in parts]
    whole = indices + [file for file in others if not _NUMBERED_PART.search(file.name)]
    if len(whole) > 1:
        raise ValueError(f"{folder} has {_rules.listed([file.name for file in whole])}: name one")
    if others and not whole:
        raise ValueError(f"{folder} has parts of a checkpoint but no *{_INDEX}: it is unfinished")
    if not whole:
        raise ValueError(f"{folder} has no .safetensors file")
    return whole[0]


def _tensors_in(path: Path) -> Iterator[Held]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= _MOST_HEADER_BYTES else b""
    try:
        entries = json.loads(text).items()
        header = [_described(name, entry) for name, entry in entries if name != "__metadata__"]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not a safetensors file: it has no valid header") from None
    starts, ends = (sorted(entry[field] for entry in header) for field in (3, 4))
    if [*starts, path.stat().st_size - 8 - length] != [0, *ends]:
        raise ValueError(f"{path} is cut short or damaged: its tensors do not fill it end to end")
    for name, code, shape, start, end in header:
        if code not in _DTYPES:
            raise TypeError(f"{name!r} in {path} has dtype {code}, which cannot be summarized")
        dtype, count = np.dtype(_DTYPES[code]), math.prod(shape)
        if min(shape, default=0) < 0 or end - start != count * dtype.itemsize:
            raise ValueError(f"{path} is damaged: the bytes of {name!r} do not fit its shape")
        stored = _Stored(path, dtype, 8 + length + start)
        yield Held(name, dtype.name, shape, [Block(stored, [range(count)], 0, [1])])


def _described(name: str, entry: Any) -> tuple[str, str, tuple[int, ...], int, int]:
    start, end = map(int, entry["data_offsets"])
    return name, str(entry["dtype"]), tuple(map(int, entry["shape"])), start, end
