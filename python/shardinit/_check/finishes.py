"""A draw and a finish for each kernel that carries one out, and what NumPy makes of their steps."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

import shardinit as si
from shardinit import _core
from shardinit._check import golden
from shardinit._check.findings import MismatchError
from shardinit._finish import Finish

SHAPE = (1283,)
"""Long enough for the CPU's fastest loops, and with a ragged end."""

# One for each formula.
_DRAWS: list[tuple[si.Algorithm, si.Distribution]] = [
    ("philox", si.Uniform(-1, 3)),
    ("philox", si.Uniform(95.1, 97.3)),
    ("philox", si.Normal()),
    ("philox", si.TruncatedNormal()),
    ("philox", si.TruncatedNormal(0, 1, -1, math.inf)),
    ("threefry", si.Uniform(-1, 3)),
    ("threefry", si.Normal()),
]

_STEPS = {"times": [-0.37], "divided_by": [1.7], "plus": [0.11], "clamped": [-21, 0.2]}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "times": np.multiply,
    "divided_by": np.divide,
    "plus": np.add,
    "clamped": np.clip,
}


class Case(NamedTuple):
    algorithm: si.Algorithm
    dist: si.Distribution
    finish: Finish

    def __str__(self) -> str:
        return f"{self.algorithm} {self.dist} from {self.finish.drawn} to {self.finish.dtype}"


def _longest_finish(drawn: str, stored: str) -> Finish:
    """With as many of the steps as fit before the cast."""
    finish = Finish(drawn)
    for name, constants in _STEPS.items():
        longer = getattr(finish, name)(*constants)
        if longer is not None and longer.cast(stored) is not None:
            finish = longer
    return finish.cast(stored) or finish


CASES = [
    Case(algorithm, dist, _longest_finish(drawn, stored))
    for algorithm, dist in _DRAWS
    for drawn in ("float32", "bfloat16", "float16")
    for stored in _core.float_dtypes
]


@functools.cache
def _in_steps(case: Case) -> bytes:
    values = si.generate(golden.KEY, case.dist, SHAPE, case.finish.drawn, algorithm=case.algorithm)
    for step in case.finish.steps:
        single = values.astype(np.float32)
        if step.name == "cast":
            values = single.astype(step.operands[0])
        else:
            values = _OPERATIONS[step.name](single, *step.constants).astype(values.dtype)
    return values.tobytes()


def compare(made: Iterable[tuple[Case, bytes]]) -> str:
    with np.errstate(under="ignore"):
        matches = [(case, data == _in_steps(case)) for case, data in made]
    if wrong := [case for case, is_equal in matches if not is_equal]:
        raise MismatchError(
            f"{len(wrong)} of {len(matches)} differ from separate steps: {wrong[0]}"
        )
    return f"{len(matches)} of {len(matches)} equal separate steps"
