"""The way from a tensor and its global indices to the kernels."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import increment_version
from torch.utils.dlpack import to_dlpack

import shardinit
from shardinit import (
    Algorithm,
    Constant,
    Distribution,
    Key,
    TruncatedNormal,
    VarianceScaling,
    _arrays,
    _core,
)
from shardinit._distributions import DefaultAxis, fields_of, integer_constant
from shardinit._finish import Finish
from shardinit.torch._fill import _devices
from shardinit.torch._sharding._layouts import Layout, row_major

DRAWN_DTYPES = frozenset(getattr(torch, name) for name in _core.float_dtypes)

# Ctrl-C and the progress bar act between batches.
_MOST_BATCH_BYTES = 2**26

# As a share of the std. Bounds of 2 sigma have a quarter of this in bfloat16.
_MOST_THREEFRY_ERROR = 0.1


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
        if algorithm == "threefry" and dtype.itemsize == 2:
            _check_threefry(dist, shape, dtype)
    elif isinstance(dist, Constant) and not dtype.is_complex:
        integer_constant(dist, dtype_name(dtype))


def _check_threefry(dist: Distribution, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """It computes in the dtype, as JAX does. In 16 bits a far bound then gets the weight of a whole
    tail, and a small variance becomes 0."""
    if isinstance(dist, TruncatedNormal) and dist.std:
        what = f"a normal that is cut at {dist.lower:g} and {dist.upper:g} sigma"
        error = _threefry_error(dist.lower, dist.upper, dtype)
    elif isinstance(dist, VarianceScaling):
        what = "so small a variance"
        *_, scale, _ = _resolve(fields_of(dist), shape, dtype, "threefry")
        *_, right, _ = _resolve(fields_of(dist), shape, torch.float32, "philox")
        error = abs(scale / right - 1) if right else 0
    else:
        return
    if not error <= _MOST_THREEFRY_ERROR:
        raise ValueError(
            f"threefry gives a wrong distribution in {dtype_name(dtype)} for {what}: use "
            'algorithm="philox", or draw in float32 and then cast'
        )


@functools.lru_cache(maxsize=256)
def _threefry_error(lower: float, upper: float, dtype: torch.dtype) -> float:
    """How far its quantiles are from the right ones: the root mean square, over the right std.
    It has at most 1024 values, so the sample holds them all."""
    dist, count = TruncatedNormal(0, 1, lower, upper), 2**16
    drawn = shardinit.generate(0, dist, (count,), dtype=dtype_name(dtype), algorithm="threefry")
    right = np.sort(shardinit.generate(0, dist, (count,)).astype(np.float64))
    error = np.sqrt(np.mean((np.sort(drawn.astype(np.float64)) - right) ** 2))
    return float(error / right.std()) if right.std() else math.inf


def check_fans(dist: Distribution, shape: tuple[int, ...]) -> None:
    """Raises if axes that were left out, and so are JAX's, give a weight other than its fans."""
    if not isinstance(dist, VarianceScaling) or len(shape) < 2:
        return
    ours: dict[str, Any] = {"in_axis": 1, "out_axis": 0}
    left_out = {name: at for name, at in ours.items() if type(getattr(dist, name)) is DefaultAxis}
    if not left_out:
        return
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
    batch: "Batch | None" = None,
) -> None:
    """Gives `out` the values at the row-major indices `index` of an array of `shape`."""
    if isinstance(dist, Constant) and _is_integer_constant(dist, out.dtype) and not out.is_meta:
        out.fill_(dist.value if out.is_complex() else integer_constant(dist, dtype_name(out.dtype)))
        return
    call = KernelCall(shape, key, dist, algorithm, finish)
    if batch is not None:
        batch.add(call, out, index)
    elif out.is_cpu or out.is_meta:
        call.launch(out, index)
    elif out.numel():
        _devices.fill(out, index, call)


def fill_whole(out: torch.Tensor, key: Key, dist: Distribution, algorithm: Algorithm) -> None:
    """For a plain tensor on the CPU that is all of its array."""
    _arrays.check_dense(out)
    _core.fill(to_dlpack(out), key.words, fields_of(dist), None, None, None, algorithm, None, 0)
    increment_version(out)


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
        memory, stream = _arrays.export(out)
        *request, steps = self.request(index)
        _core.fill(memory, *request, self.algorithm, None, stream, steps)  # type: ignore[call-arg]

    def request(self, index: Layout) -> tuple[Any, ...]:
        """As the extension takes them: the key, the distribution, the shard and the finish."""
        shape, key, dist, _, finish = self
        strides = None if index.strides == row_major(index.shape).strides else index.strides
        return key.words, fields_of(dist), shape, index.offset, strides, finish and finish.text


class Batch:
    """Collects draws, which C++ then does in one call whose threads share all the work.

    They are for new tensors on the CPU that overlap no others, and that nothing reads before `run`.
    """

    def __init__(self) -> None:
        self._fills: dict[Algorithm, list[tuple[Any, ...]]] = defaultdict(list)
        self._nbytes = 0

    def add(self, call: KernelCall, out: torch.Tensor, index: Layout) -> None:
        *request, steps = call.request(index)
        self._fills[call.algorithm].append((to_dlpack(out), *request, 0, steps))
        self._nbytes += out.nbytes
        if self._nbytes >= _MOST_BATCH_BYTES:
            self.run()

    def run(self) -> None:
        while self._fills:
            algorithm, fills = self._fills.popitem()
            _core.fill_batch(fills, algorithm, None)
        self._nbytes = 0
