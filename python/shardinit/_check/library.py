"""What the check needs from each array library, and the checks that all of them share."""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

import shardinit as si
from shardinit._check import finishes, golden
from shardinit._check.findings import MismatchError
from shardinit._fill import fill_block

CPU = "cpu"
ALGORITHMS: tuple[si.Algorithm, ...] = get_args(si.Algorithm)
DISTRIBUTIONS: dict[str, si.Distribution] = {
    "uniform": si.Uniform(),
    "normal": si.Normal(),
    "truncated": si.TruncatedNormal(),
}

Check = Callable[[], str]
"""Raises, or says what it has compared."""

ZEROING = "zeroing", "zero"
OURS: dict[si.Algorithm, str] = {algorithm: f"shardinit {algorithm}" for algorithm in ALGORITHMS}

Contenders = dict[tuple[str, str], Callable[[], object]]
"""By who draws and which distribution, a function that writes the timed array once."""


def gpu(ordinal: int) -> str:
    return f"cuda:{ordinal}"


def compare_digests(cases: Iterable[tuple[object, bytes, str]]) -> str:
    """Each case is a description, the bytes that were made, and their frozen digest."""
    found = [(what, golden.digest(data), frozen) for what, data, frozen in cases]
    wrong = [f"{what} gave {made}, not {frozen}" for what, made, frozen in found if made != frozen]
    if wrong:
        raise MismatchError(f"{len(wrong)} of {len(found)} digests differ: {wrong[0]}")
    return f"{len(found)} of {len(found)} digests match"


class Library(abc.ABC):
    version: str

    @abc.abstractmethod
    def devices(self) -> dict[str, str]:
        """The name of each device that the library can use, and its model if it is a GPU."""

    @abc.abstractmethod
    def checks(self, device: str) -> dict[str, Check]: ...

    @abc.abstractmethod
    def contenders(self, device: str, elements: int) -> Contenders: ...

    @abc.abstractmethod
    def wait(self, device: str, result: object) -> None:
        """Returns once the contender that gave `result` has finished."""


class InPlaceLibrary(Library):
    """A library whose arrays `shardinit.fill` writes."""

    rows: Sequence[golden.Row] = golden.ROWS

    @abc.abstractmethod
    def zeros(self, device: str, shape: tuple[int, ...], dtype: str) -> Any: ...

    @abc.abstractmethod
    def bytes_of(self, array: Any) -> bytes:
        """In row-major order."""

    def checks(self, device: str) -> dict[str, Check]:
        return {
            "formulas and dtypes": functools.partial(self._check_digests, device),
            "shards": functools.partial(self._check_shards, device),
            "steps after a draw": functools.partial(self._check_finishes, device),
        }

    def _check_digests(self, device: str) -> str:
        cases = []
        for row in self.rows:
            near = self.zeros(device, golden.SHAPE, row.dtype)
            si.fill(near, golden.KEY, row.dist, algorithm=row.algorithm)
            far = si.fill(
                self.zeros(device, (golden.FAR_COUNT,), row.dtype),
                golden.KEY,
                row.dist,
                global_shape=golden.FAR_GLOBAL_SHAPE,
                offset=golden.FAR_OFFSET,
                algorithm=row.algorithm,
            )
            cases += [(row, self.bytes_of(near), row.near), (row, self.bytes_of(far), row.far)]
        return compare_digests(cases)

    def _check_shards(self, device: str) -> str:
        """The frozen arrays are small and dense. These take several threads and other loops."""
        shape, dist = (1001, 1027), si.Normal(std=0.02)
        column_ranges = [(0, 8), (8, 520), (520, shape[1])]
        for algorithm, dtype in zip(ALGORITHMS, ("float16", "float32"), strict=True):
            whole = si.generate(golden.KEY, dist, shape, dtype, algorithm=algorithm, threads=1)
            layouts = {
                "row-major": self.zeros(device, shape, dtype),
                "transposed": self.zeros(device, shape[::-1], dtype).T,
            }
            for layout, array in layouts.items():
                for start, stop in column_ranges:
                    si.fill(
                        array[:, start:stop],
                        golden.KEY,
                        dist,
                        global_shape=shape,
                        offset=(0, start),
                        algorithm=algorithm,
                    )
                if self.bytes_of(array) != whole.tobytes():
                    raise MismatchError(
                        f"{layout} column shards of {algorithm} {dtype} {dist} differ from the "
                        "whole array, made on one CPU thread"
                    )
        return "by columns, also transposed"

    def _check_finishes(self, device: str) -> str:
        dtypes = {row.dtype for row in self.rows}
        shape, whole, made = finishes.SHAPE, [range(*finishes.SHAPE)], []
        for case in finishes.CASES:
            if case.finish.dtype in dtypes:
                out = self.zeros(device, shape, case.finish.dtype)
                fill_block(
                    out, golden.KEY, case.dist, shape, whole, case.algorithm, finish=case.finish
                )
                made.append((case, self.bytes_of(out)))
        return finishes.compare(made)

    def our_contenders(self, array: Any) -> Contenders:
        return {
            (OURS[algorithm], work): functools.partial(
                si.fill, array, golden.KEY, dist, algorithm=algorithm
            )
            for algorithm in ALGORITHMS
            for work, dist in DISTRIBUTIONS.items()
        }
