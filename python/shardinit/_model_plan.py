"""What initializing a model would write: printable, and made without allocating."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shardinit._distributions import Distribution


@dataclass(frozen=True)
class TensorPlan:
    """One tensor of a `ModelPlan`.

    Attributes:
        name: The name that is folded into its key.
        global_shape: The shape of the whole tensor.
        local_shape: The shape of one device's shard.
        dtype: NumPy's name for its dtype.
        itemsize: The bytes of one element.
        distribution: None where the model's own code computes the values.
        peak_bytes: 0 if the shard is computed alone. Otherwise each rank computes the whole tensor
            on the CPU, and needs about that much memory for the while.
        device: Where a PyTorch tensor is, or would be allocated. None for JAX's arrays. Plans
            that differ in this alone are equal, as their values are.
    """

    name: str
    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    dtype: str
    itemsize: int
    distribution: Distribution | None
    peak_bytes: int = 0
    device: str | None = field(default=None, compare=False)

    @property
    def nbytes(self) -> int:
        """The bytes of one device's shard."""
        return math.prod(self.local_shape) * self.itemsize


def _describe(tensor: TensorPlan) -> str:
    if tensor.peak_bytes:
        return f"the model's own code, whole on the CPU in {tensor.peak_bytes:,} bytes"
    return str(tensor.distribution or "the model's own code")


class ModelPlan(tuple[TensorPlan, ...]):
    """A model's tensors in order. `print` shows them as a table."""

    @property
    def nbytes(self) -> int:
        """The bytes on one device."""
        return sum(tensor.nbytes for tensor in self)

    def __str__(self) -> str:
        rows = [
            [
                "name",
                "global shape",
                "local shape",
                "dtype",
                "device",
                "distribution",
                "local bytes",
            ]
        ]
        rows += [
            [
                tensor.name,
                str(tensor.global_shape),
                str(tensor.local_shape),
                tensor.dtype,
                tensor.device or "",
                _describe(tensor),
                f"{tensor.nbytes:,}",
            ]
            for tensor in self
        ]
        rows.append(["total", "", "", "", "", "", f"{self.nbytes:,}"])
        if not any(tensor.device for tensor in self):
            rows = [row[:4] + row[5:] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])])
            for row in rows
        )


@contextmanager
def progress_bar(total_bytes: int, enabled: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with the bytes just written."""
    if not enabled:
        yield lambda written: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm: pip install tqdm") from None
    with tqdm(
        total=total_bytes, desc="shardinit", unit="B", unit_scale=True, unit_divisor=1024
    ) as bar:
        yield bar.update
