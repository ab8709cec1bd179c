"""The way from a tensor and its global indices to the kernels."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from shardinit import Algorithm, Constant, Distribution, Key, VarianceScaling, _arrays, _core
from shardinit._distributions import DefaultAxis, fields_of, integer_constant
from shardinit._finish import Finish
from shardinit.torch._fill import _devices
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout

DRAWN_DTYPES = frozenset(getattr(torch, name) for name in _core.float_dtypes)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_integer_constant(dist: Distribution, dtype: torch.dtype) -> bool:
    return isinstance(dist, Constant) and not dtype.is_floating_point


@functools.lru_cache(maxsize=1024)
def _resolve(fields: Any, shape: tuple[int, ...], dtype: torch.dtype, algorithm: Algorithm) -> Any:
    return _core.resolve(fields, shape, dtype_name(dtype), algorithm)


def check(
    dist: Distribution, shape: tuple[int, ...], dtype: torch.dtype, algorithm: Algorithm
) -> None:
    """Raises what a fill would. A rank whose shard is empty must fail with the others."""
    if not _is_integer_constant(dist, dtype):
        _resolve(fields_of(dist), shape, dtype, algorithm)
    elif isinstance(dist, Constant) and not dtype.is_complex:
        integer_constant(dist, dtype_name(dtype))


def check_fans(dist: Distribution, shape: tuple[int, ...]) -> None:
    """Raises if axes that were left out, and so are JAX's, give a weight other than its fans."""
    if not isinstance(dist, VarianceScaling) or len(shape) < 2:
        return
    ours: dict[str, Any] = {"in_axis": 1, "out_axis": 0}
    left_out = {name: at for name, at in ours.items() if type(getattr(dist, name)) is DefaultAxis}
    choices = (dist, dataclasses.replace(dist, **left_out))
    first, second = (_resolve(fields_of(one), shape, torch.float32, "philox") for one in choices)
    if first != second:
        raise ValueError(
            f"VarianceScaling's default axes suit a JAX kernel, and take the wrong fans of a "
            f"PyTorch weight of shape {shape}: pass in_axis=1, out_axis=0, or the axes that it has"
        )


def fill(
    out: torch.Tensor,
    index: Layout,
    shape: tuple[int, ...],
    key: Key,
    dist: Distribution,
    algorithm: Algorithm,
    finish: Finish | None = None,
) -> None:
    """Gives `out` the values at the row-major indices `index` of an array of `shape`."""
    if isinstance(dist, Constant) and _is_integer_constant(dist, out.dtype) and not out.is_meta:
        out.fill_(dist.value if out.is_complex() else integer_constant(dist, dtype_name(out.dtype)))
        return
    call = KernelCall(shape, key, dist, algorithm, finish)
    if out.is_cpu or out.is_meta:
        call.launch(out, index)
    elif out.numel():
        _devices.fill(out, index, call)


class KernelCall(NamedTuple):
    shape: tuple[int, ...]
    key: Key
    dist: Distribution
    algorithm: Algorithm
    finish: Finish | None

    def kernel_for(self, dtype: torch.dtype) -> Hashable:
        drawn = dtype if self.finish is None else getattr(torch, self.finish.drawn)
        resolved = _resolve(fields_of(self.dist), self.shape, drawn, self.algorithm)
        steps = None if self.finish is None else self.finish.text
        return _core.kernel_of(resolved, steps, dtype_name(dtype), self.algorithm)

    def enlarged(self, count: int) -> "KernelCall":
        first, *rest = self.shape or (1,)
        return self._replace(shape=(max(first, -(-count // math.prod(rest))), *rest))

    def launch(self, out: torch.Tensor, index: Layout) -> None:
        shape, key, dist, algorithm, finish = self
        is_flat = index.strides == _layouts.row_major(index.shape).strides
        place = shape, index.offset, None if is_flat else index.strides
        memory, stream = _arrays.export(out)
        steps = None if finish is None else finish.text
        _core.fill(memory, key.words, fields_of(dist), *place, algorithm, None, stream, steps)
