"""The table of frozen digests, tests/golden.txt, as `shardinit check` reads it."""

from bitwise import as_numpy
from shardinit._check import golden
from shardinit._check.golden import KEY, NAME, ROOT_KEY, ROWS, SHAPE

__all__ = ["KEY", "NAME", "ROOT_KEY", "ROWS", "SHAPE", "digest"]


def digest(array):
    return golden.digest(as_numpy(array).tobytes())
