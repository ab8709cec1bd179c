"""The table of frozen digests, golden.txt, whose first lines say what each one covers."""

import functools
from importlib import resources
from typing import NamedTuple, cast

import shardinit as si

ROOT_KEY = si.key(2026)
NAME = "weight"
KEY = ROOT_KEY.fold_in(NAME)
SHAPE = (96, 200)

FAR_GLOBAL_SHAPE = (2**20, 2**20)
FAR_OFFSET = 2**34 - 2001
FAR_COUNT = 4096


class Row(NamedTuple):
    near: str
    far: str
    algorithm: si.Algorithm
    dtype: str
    dist: si.Distribution

    def __str__(self) -> str:
        return f"{self.algorithm} {self.dtype} {self.dist}"


def _parse(line: str) -> Row:
    near, far, algorithm, dtype, name, *words = line.split()
    arguments = [word if word[0].isalpha() and word != "inf" else float(word) for word in words]
    return Row(near, far, cast(si.Algorithm, algorithm), dtype, getattr(si, name)(*arguments))


_LINES = resources.files(__package__).joinpath("golden.txt").read_text("utf-8").splitlines()
ROWS = [_parse(line) for line in _LINES if not line.startswith("#")]

_ROWS_OF_VERSION_2 = 164  # Lines are only ever added.
if len(ROWS) < _ROWS_OF_VERSION_2:
    raise ImportError(f"golden.txt has only {len(ROWS)} digests: install shardinit again")


@functools.cache  # Every device should give the same bytes, and this loop is slow.
def digest(data: bytes) -> str:
    """FNV-1a-64."""
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return f"{state:016x}"
