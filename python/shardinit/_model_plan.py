"""What initializing a model would write: printable, and made without allocating."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from shardinit._distributions import Distribution

_LAYER_NUMBER = re.compile(r"(?<![^._])\d+(?![^.])")  # as in "layers.3.bias" and "Dense_3.bias"


@dataclass(frozen=True)
class TensorPlan:
    """One tensor of a `ModelPlan`.

    Attributes:
        name: The name that is folded into its key.
        global_shape: The shape of the whole tensor.
        local_shape: The shape of one device's shard.
        dtype: NumPy's name for its dtype.
        itemsize: The bytes of one element.
        distribution: That of the draw or the constant that the tensor starts from, or None where
            the model's own code computes the values. It is a description, and may not give the
            tensor again: rows such as an embedding's padding may have been overwritten, and a
            copy has its original's key. `shardinit.torch.initial_weights` gives the very values.
        peak_bytes: 0 if the shard is computed alone, or from fixed blocks. Otherwise each rank
            computes some steps whole on the CPU, and needs about that much memory while it does.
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


def equal_layers(tensors: Iterable[TensorPlan]) -> list[list[TensorPlan]]:
    """Groups those that differ only in the numbers of their layers."""
    groups: dict[str, list[TensorPlan]] = {}
    for tensor in tensors:
        unnumbered = replace(tensor, name=_LAYER_NUMBER.sub("#", tensor.name))
        groups.setdefault(repr(unnumbered), []).append(tensor)
    return list(groups.values())


def name_of_layers(group: list[TensorPlan]) -> str:
    """Such as "layers.[0-3,8].weight x5"."""
    if len(group) == 1:
        return group[0].name
    columns = zip(*(_LAYER_NUMBER.findall(each.name) for each in group), strict=True)
    texts = iter([_as_ranges(sorted(set(map(int, numbers)))) for numbers in columns])
    return f"{_LAYER_NUMBER.sub(lambda _: next(texts), group[0].name)} x{len(group)}"


def _as_ranges(numbers: list[int]) -> str:
    runs = []
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"[{','.join(runs)}]" if len(numbers) > 1 else runs[0]


class ModelPlan(tuple[TensorPlan, ...]):
    """A model's tensors in order. `print` shows them as a table, with equal layers in one line."""

    @property
    def nbytes(self) -> int:
        """The bytes on one device."""
        return sum(tensor.nbytes for tensor in self)

    @property
    def peak_bytes(self) -> int:
        """`nbytes`, and the most that computing any one tensor needs on the CPU besides."""
        return self.nbytes + max((tensor.peak_bytes for tensor in self), default=0)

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
        for group in equal_layers(self):
            tensor = group[0]
            rows.append(
                [
                    name_of_layers(group),
                    str(tensor.global_shape),
                    str(tensor.local_shape),
                    tensor.dtype,
                    tensor.device or "",
                    _describe(tensor),
                    f"{tensor.nbytes * len(group):,}",
                ]
            )
        peak = f"at the peak, {self.peak_bytes:,}" if self.peak_bytes > self.nbytes else ""
        rows.append(["total", "", "", "", "", peak, f"{self.nbytes:,}"])
        if not any(tensor.device for tensor in self):
            rows = [row[:4] + row[5:] for row in rows]
        return aligned(rows)


def aligned(rows: list[list[str]]) -> str:
    """A table whose last column, of bytes, is aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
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
