"""Finds the tensors of a safetensors checkpoint. That format's own reader needs a framework for
bfloat16 and float8, and reads each tensor whole."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the names of the narrow floats)
import numpy as np

from shardinit import _rules
from shardinit._safetensors_dtypes import DTYPE_CODES
from shardinit._summary.reading import Block, Held

_INDEX = ".safetensors.index.json"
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
    indices = [path] if path.suffix == ".json" else sorted(path.glob(f"*{_INDEX}"))
    if len(indices) > 1:
        raise ValueError(f"{path} has {_rules.listed([i.name for i in indices])}: name one")
    listed = _weight_map(indices[0]) if indices else {}
    files = [indices[0].with_name(name) for name in sorted(set(listed.values()))] or _files_at(path)
    found = [held for file in files for held in _tensors_in(file)]

    names = Counter(held.name for held in found)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"several files in {path} have {_rules.listed(repeated, 3)}: name one")
    if missing := sorted(listed.keys() - names.keys()):
        raise ValueError(f"{indices[0]} lists {_rules.listed(missing, 3)}, which no file has")
    # Files are in the order of the alphabet, in which layer 10 comes before layer 2.
    return sorted(found, key=lambda held: re.sub(r"\d+", lambda n: n[0].zfill(9), held.name))


def _weight_map(index: Path) -> dict[str, str]:
    try:
        return dict(json.loads(index.read_bytes())["weight_map"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{index} is no index of a checkpoint, with a weight_map") from None


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(path.glob("[!.]*.safetensors"))
    if not files:
        raise ValueError(f"{path} has no .safetensors file")
    if any(re.search(r"-of-0*([2-9]|[1-9]\d+)\.", file.name) for file in files):
        raise ValueError(f"{path} has parts of a checkpoint but no *{_INDEX}: it is unfinished")
    return files


def _tensors_in(path: Path) -> Iterator[Held]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= _MOST_HEADER_BYTES else b""
    try:
        entries = json.loads(text).items()
        header = [_described(name, entry) for name, entry in entries if name != "__metadata__"]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not a safetensors file: it has no valid header") from None
    room = path.stat().st_size - 8 - length
    for name, code, shape, start, end in header:
        if code not in _DTYPES:
            raise TypeError(f"{name!r} in {path} has dtype {code}, which cannot be summarized")
        dtype, count = np.dtype(_DTYPES[code]), math.prod(shape)
        if not 0 <= start <= end <= room or end - start != count * dtype.itemsize:
            raise ValueError(f"{path} is cut short or damaged: it does not have all of {name!r}")
        stored = _Stored(path, dtype, 8 + length + start)
        yield Held(name, dtype.name, shape, [Block(stored, [range(count)], 0, [1])])


def _described(name: str, entry: Any) -> tuple[str, str, tuple[int, ...], int, int]:
    start, end = map(int, entry["data_offsets"])
    return name, str(entry["dtype"]), tuple(map(int, entry["shape"])), start, end
