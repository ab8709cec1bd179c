"""What `accelerate` did with each random operation that it found."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from jax.extend.core import Var

from shardinit.jax import _jaxprs

# They draw nothing. JAX's keys are the kernels' keys, so values are the same whoever does these.
KEY_OPERATIONS = frozenset({"fold_in", "split"})


@dataclass(frozen=True)
class Call:
    """One operation in the traced program.

    Attributes:
        operation: Its name, such as "normal" or "split".
        shape: The shape of its result.
        dtype: The dtype of its result.
        reason: Why it stays with JAX; None if it was replaced.
        nbytes: The size of the whole result, over all its shards and all its iterations; 0 if its
            shape is symbolic.
        cure: How to have it replaced.
        algorithm: Whose values a replaced draw has.
        iterations: How often the scans around it run it.
        depends_on_environment: Whether it stays with JAX because of a setting or the release of
            JAX, or its type of key. With "philox" that is an error.
        only_bits: Whether the kernels make only its random bits, from which JAX computes its own
            values. They do so on the CPU alone: for a GPU, XLA fuses JAX's bits with the steps
            after them and needs no buffer, so there the draw stays with JAX.
    """

    operation: str
    shape: tuple[int, ...]
    dtype: str
    reason: str | None = None
    nbytes: int = 0
    cure: str | None = None
    algorithm: str | None = None
    iterations: int = 1
    depends_on_environment: bool = False
    only_bits: bool = False

    def __str__(self) -> str:
        scanned = "" if self.iterations == 1 else f" in {self.iterations:,} iterations"
        details = ", ".join(filter(None, [f"{self.nbytes:,} bytes{scanned}", self.algorithm]))
        reason = f": {self.reason}" if self.reason else ""
        return f"{self.operation} {self.dtype}{list(self.shape)} ({details}){reason}"


@dataclass(frozen=True)
class Report:
    """The random operations of one function. `print` shows them, counted.

    Attributes:
        replaced: Those that the kernels do, whole or only their bits.
        kept: Those that stay with JAX.
        unfolded: The steps after a replaced draw that its kernel cannot do, and that XLA may not
            do in place. Each has the step's name, with the shape, dtype and bytes of the draw,
            which needs a temporary buffer until the step has read it.
    """

    replaced: tuple[Call, ...]
    kept: tuple[Call, ...]
    unfolded: tuple[Call, ...] = ()

    def __str__(self) -> str:
        lines = []
        sections = {"replaced": tuple(call for call in self.replaced if not call.only_bits)}
        if bits := tuple(call for call in self.replaced if call.only_bits):
            sections["bits replaced on a CPU; left with JAX on a GPU, which needs no buffer"] = bits
        sections["left with JAX"] = self.kept
        if self.unfolded:
            sections["steps that need a temporary buffer"] = self.unfolded
        for title, calls in sections.items():
            lines.append(f"{title}: {len(calls)}")
            lines += [f"  {count} x {call}" for call, count in Counter(calls).items()]
        return "\n".join(lines)


def in_a_scan(call: Call, length: int) -> Call:
    return dataclasses.replace(
        call, nbytes=call.nbytes * length, iterations=call.iterations * length
    )


def call_of(
    operation: str,
    result: Var,
    *,
    algorithm: str | None = None,
    reason: str | None = None,
    cure: str | None = None,
    depends_on_environment: bool = False,
    only_bits: bool = False,
) -> Call:
    aval, nbytes = _jaxprs.aval(result), _jaxprs.nbytes(result)
    return Call(
        operation,
        aval.shape,
        str(aval.dtype),
        reason,
        nbytes,
        cure,
        algorithm,
        depends_on_environment=depends_on_environment,
        only_bits=only_bits,
    )


def with_cures(calls: Iterable[Call], most: int = 8) -> str:
    """Draws that stay with JAX, for a message: the largest first, and then what to do."""
    counts = Counter(sorted(calls, key=lambda call: -call.nbytes))
    lines = [f"  {count} x {call}" for call, count in list(counts.items())[:most]]
    if len(counts) > most:
        lines.append(f"  and {len(counts) - most} more kinds, which report() lists")
    cures = dict.fromkeys((call.reason, call.cure) for call in counts)
    return "\n".join([*lines, *(f"Where {reason}: {cure}." for reason, cure in cures)])
