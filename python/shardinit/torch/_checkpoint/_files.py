"""Divides a checkpoint's contents among files, whose bytes depend on nothing else."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from shardinit.torch._checkpoint import _replaced
from shardinit.torch._checkpoint._contents import Contents
from shardinit.torch._checkpoint._recipes import Reader
from shardinit.torch._checkpoint._safetensors import Stream, WeightsFile
from shardinit.torch._checkpoint._values import Values
from shardinit.torch._compat import _modes
from shardinit.torch._tape import _detach

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}


class Checkpoint(NamedTuple):
    fingerprint: str
    """Of the values, the config and the options. Each file of weights has it in its header."""
    weights: list[WeightsFile]
    small_files: dict[str, bytes]
    index_files: dict[str, bytes]
    """The index by its name, or nothing if the weights are one file."""

    @property
    def nbytes(self) -> int:
        small = [*self.small_files.values(), *self.index_files.values()]
        return sum(file.nbytes for file in self.weights) + sum(map(len, small))


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([A-Z]*)\s*", str(size).upper())
    count = int(Decimal(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if count <= 0:
        raise ValueError(
            "the largest size of a file must be a positive number of bytes, or a text such as "
            f"'5GB' or '512MiB', not {size!r}"
        )
    return count


def describe_size(count: int) -> str:
    unit = next((unit for unit in ("TB", "GB", "MB", "KB") if count >= _UNITS[unit]), None)
    return f"{count} bytes" if unit is None else f"{count / _UNITS[unit]:.2f} {unit}"


def lay_out(contents: Contents, most_bytes: int, copied: Mapping[str, bytes]) -> Checkpoint:
    """`copied` has more small files, such as a tokenizer's. A tensor is never split."""
    recipes = [tensor.recipe for tensor in contents.tensors]
    reader = Reader(recipes)
    recipe_of = {tensor.name: tensor.recipe for tensor in contents.tensors}
    values = Values(lambda name: reader.in_parts(name, recipe_of[name]))
    shards: list[list[Stream]] = [[]]
    size = 0
    for tensor in contents.tensors:
        stored = tensor.encoding.stored(tensor.unencoded)
        stream = Stream(stored, functools.partial(tensor.encoding.tasks, tensor.unencoded, values))
        if shards[-1] and size + stream.nbytes > most_bytes:
            shards.append([])
            size = 0
        shards[-1].append(stream)
        size += stream.nbytes

    with _modes.without_modes():
        decisive = (
            _detach.digest(recipes),
            [(tensor.name, tensor.encoding) for tensor in contents.tensors],
            [len(shard) for shard in shards],
            contents.config_files.get("config.json"),
        )
    fingerprint = hashlib.sha256(repr(decisive).encode()).hexdigest()[:32]
    small_files = {**contents.config_files, **copied}
    metadata = {"format": "pt", "shardinit": fingerprint, **_replaced.header_entry(small_files)}
    weights = []
    for number, streams in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        weights.append(WeightsFile(f"{contents.stem}{suffix}.safetensors", streams, metadata))
        if len(weights[-1].header) > _replaced.LONGEST_HEADER:
            raise ValueError(
                f"a file of {describe_size(most_bytes)} would have {len(weights[-1].tensors):,} "
                "tensors, more than safetensors can open: lower the largest size of a file "
                "(--max-shard-size)"
            )
    return Checkpoint(fingerprint, weights, small_files, _index(contents, weights))


def _index(contents: Contents, weights: list[WeightsFile]) -> dict[str, bytes]:
    if len(weights) == 1:
        return {}
    total = sum(tensor.nbytes for file in weights for tensor in file.tensors)
    index = {
        "metadata": {**contents.index_metadata, "total_size": total},
        "weight_map": {tensor.name: file.name for file in weights for tensor in file.tensors},
    }
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    return {f"{contents.stem}.safetensors.index.json": text.encode()}
