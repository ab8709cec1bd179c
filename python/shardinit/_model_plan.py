"""What initializing a model would write: printable, and made without allocating."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from shardinit._distributions import Constant, Distribution
from shardinit._spread import Spread, spread_of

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
            an initializer or the model's own code computes the values. It is a description, and
            may not give the tensor again: rows such as an embedding's padding may have been
            overwritten, and a copy has its original's key. `shardinit.torch.initial_weights` gives
            the very values.
        peak_bytes: 0 if the shard is computed alone, or from fixed blocks. Otherwise each rank
            computes some steps whole on the CPU, and needs about that much memory while it does.
        device: Where a PyTorch tensor is, or would be allocated. None for JAX's arrays. Plans
            that differ in this alone are equal, as their values are.
        drawn_shape: The shape that the fans come from, such as one layer's of a stack. None stands
            for `global_shape`.
        initializer: The function that a rule gives a JAX array, if it has one.
        layer_names: For a JAX array, the name that keys each of its stacked layers, or its own.
    """

    name: str
    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    dtype: str
    itemsize: int
    distribution: Distribution | None
    peak_bytes: int = 0
    device: str | None = field(default=None, compare=False)
    drawn_shape: tuple[int, ...] | None = field(default=None, compare=False)
    initializer: Callable[..., Any] | None = None
    layer_names: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def std(self) -> float | None:
        """The distribution's standard deviation, with its fans and after any truncation.

        None without a distribution, and for `Bits`.
        """
        spread = self._spread()
        return spread and spread.std

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The distribution's lower and upper bound, which may be infinite. None where `std` is."""
        spread = self._spread()
        return spread and (spread.low, spread.high)

    def _spread(self) -> Spread | None:
        shape = self.global_shape if self.drawn_shape is None else self.drawn_shape
        return None if self.distribution is None else spread_of(self.distribution, shape)

    @property
    def nbytes(self) -> int:
        """The bytes of one device's shard."""
        return math.prod(self.local_shape) * self.itemsize


def _describe(tensor: TensorPlan) -> str:
    if tensor.peak_bytes:
        return f"the model's own code, whole on the CPU in {tensor.peak_bytes:,} bytes"
    if tensor.initializer is not None:
        return _name_of_function(tensor.initializer)
    return str(tensor.distribution or "the model's own code")


def _name_of_function(function: Callable[..., Any]) -> str:
    """An initializer is mostly a closure named `init`, so this has the names round it too."""
    while isinstance(function, functools.partial):
        function = function.func
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    return name.replace(".<locals>", "")


def _std_and_bounds(tensor: TensorPlan) -> list[str]:
    """Two cells of the table. A constant says it all itself."""
    std, bounds = tensor.std, tensor.bounds
    if std is None or bounds is None or isinstance(tensor.distribution, Constant):
        return ["", ""]
    return [f"{std:.4g}", f"[{bounds[0]:.4g}, {bounds[1]:.4g}]"]


def layer_numbers(name: str) -> list[int]:
    return list(map(int, _LAYER_NUMBER.findall(name)))


def without_layer_numbers(name: str) -> str:
    return _LAYER_NUMBER.sub("#", name)


def equal_layers(tensors: Iterable[TensorPlan]) -> list[list[TensorPlan]]:
    """Groups those that differ only in the numbers of their layers."""
    groups: dict[str, list[TensorPlan]] = {}
    for tensor in tensors:
        unnumbered = replace(tensor, name=without_layer_numbers(tensor.name))
        groups.setdefault(repr(unnumbered), []).append(tensor)
    return list(groups.values())


def name_of_layers(group: list[TensorPlan]) -> str:
    """Such as "layers.[0-3,8].weight x5"."""
    if len(group) == 1:
        return group[0].name
    return f"{folded_names(tensor.name for tensor in group)} x{len(group)}"


def folded_names(names: Iterable[str]) -> str:
    """Such as "layers.[0-3].gate, layers.[0-3].up"."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(without_layer_numbers(name), []).append(name)
    return ", ".join(map(_with_ranges, groups.values()))


def _with_ranges(names: list[str]) -> str:
    """One name for several that differ only in the numbers of their layers."""
    columns = zip(*map(layer_numbers, names), strict=True)
    texts = iter([_as_ranges(sorted(set(numbers))) for numbers in columns])
    return _LAYER_NUMBER.sub(lambda _: next(texts), names[0])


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
                "std",
                "bounds",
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
                    *_std_and_bounds(tensor),
                    f"{tensor.nbytes * len(group):,}",
                ]
            )
        peak = f"at the peak, {self.peak_bytes:,}" if self.peak_bytes > self.nbytes else ""
        rows.append(["total", "", "", "", "", peak, "", "", f"{self.nbytes:,}"])
        if not any(tensor.device for tensor in self):
            rows = [row[:4] + row[5:] for row in rows]
        return aligned(rows)


def aligned(rows: list[list[str]]) -> str:
    """A table whose last column is aligned to the right."""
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
