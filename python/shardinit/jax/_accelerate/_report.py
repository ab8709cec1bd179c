"""What `accelerate` did with each random operation that it found."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    """One operation in the traced program. A scan's body counts once.

    Attributes:
        operation: Its name, such as "normal" or "split".
        shape: The shape of its result.
        dtype: The dtype of its result.
        reason: Why it stays with JAX; None if it was replaced.
        nbytes: The size of the whole result, over all its shards; 0 if its shape is symbolic.
        cure: How to have it replaced.
        algorithm: Whose values a replaced draw has.
    """

    operation: str
    shape: tuple[int, ...]
    dtype: str
    reason: str | None = None
    nbytes: int = 0
    cure: str | None = None
    algorithm: str | None = None

    def __str__(self) -> str:
        details = ", ".join(filter(None, [f"{self.nbytes:,} bytes", self.algorithm]))
        reason = f": {self.reason}" if self.reason else ""
        return f"{self.operation} {self.dtype}{list(self.shape)} ({details}){reason}"


@dataclass(frozen=True)
class Report:
    """The random operations of one function. `print` shows them, counted.

    Attributes:
        replaced: Those that the kernels do.
        kept: Those that stay with JAX.
    """

    replaced: tuple[Call, ...]
    kept: tuple[Call, ...]

    def __str__(self) -> str:
        lines = []
        for title, calls in (("replaced", self.replaced), ("left with JAX", self.kept)):
            lines.append(f"{title}: {len(calls)}")
            lines += [f"  {count} x {call}" for call, count in Counter(calls).items()]
        return "\n".join(lines)


def call_of(operation: str, aval: Any, **fields: Any) -> Call:
    """The entry for an operation whose result has this type."""
    count = math.prod(aval.shape)
    nbytes = count * aval.dtype.itemsize if isinstance(count, int) else 0
    return Call(operation, aval.shape, str(aval.dtype), nbytes=nbytes, **fields)


def with_cures(calls: Iterable[Call], most: int = 8) -> str:
    """Draws that stay with JAX, for a message: the largest first, and then what to do."""
    counts = Counter(sorted(calls, key=lambda call: -call.nbytes))
    lines = [f"  {count} x {call}" for call, count in list(counts.items())[:most]]
    if len(counts) > most:
        lines.append(f"  and {len(counts) - most} more kinds, which report() lists")
    cures = dict.fromkeys((call.reason, call.cure) for call in counts)
    return "\n".join([*lines, *(f"Where {reason}: {cure}." for reason, cure in cures)])
