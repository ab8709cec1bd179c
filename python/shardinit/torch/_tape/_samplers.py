"""Random operators that make each element from one of our words, as docs/values.md defines.

A request that is not taken here, such as an invalid one, goes to PyTorch with a seeded generator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardinit import Key, _core
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._tape import _operators
from shardinit.torch._tape._steps import Draw, Foreign, Step, View

Sampler = Callable[[torch.Tensor, Callable[[View], torch.Tensor]], torch.Tensor]
"""From uint32 words, which it may overwrite, and a way to get the operands, to values that have
still to be cast."""

# Beyond this, one word would favour some integers more than PyTorch does, which then takes two.
_MOST_INTEGERS = 2**28


@dataclass(frozen=True)
class Integers:
    """The sampler of `randint`."""

    low: int
    high: int

    def __call__(self, words: torch.Tensor, _: object) -> torch.Tensor:
        fits_words = self.low >= -(2**31) and self.high <= 2**31
        _core.words_to_integers(words.numpy(), self.high - self.low, self.low if fits_words else 0)
        integers = words.view(torch.int32)
        return integers if fits_words else integers.long().add_(self.low)

    def fill(self, out: torch.Tensor, index: Layout, key: Key) -> bool:
        """Tries to write the values at these row-major indices in one pass. Says if it could."""
        is_plain = out.is_cpu and not out.is_floating_point() and not out.is_neg()
        is_one_run = out.is_contiguous() and index.strides == row_major(index.shape).strides
        if not (is_plain and is_one_run):
            return False
        # `numpy()` would leave the storage unable to resize, which offloading needs.
        memory = np.from_dlpack(out).view(f"u{out.itemsize}")
        _core.fill_integers(memory, key.words, self.low, self.high - self.low, index.offset)
        return True


def uses_our_words(step: Step) -> bool:
    return isinstance(step, Draw) or sampler_of(step) is not None


def sampler_of(step: Step) -> Sampler | None:
    if not isinstance(step, Foreign) or len(step.writes) != 1:
        return None
    operator, args, kwargs, _ = step.invocation
    described, dtype = _operators.describe(operator), step.writes[0].dtype
    if operator.namespace != "aten" or dtype.is_complex:
        return None
    given, name = described.arguments(args, kwargs), described.name.rstrip("_")
    if name == "bernoulli":
        return _bernoulli(given.get("p", given["self"]), step.writes[0].layout.shape)
    if name in ("randint", "randint_like"):
        return _integers(given.get("low", 0), given["high"], dtype)
    if name == "random":
        return _integers(given.get("from", 0), given.get("to"), dtype)
    quantile = _quantile(name, given) if dtype.is_floating_point else None
    return None if quantile is None else lambda words, _: quantile(_unit(words))


def _unit(words: torch.Tensor) -> torch.Tensor:
    """The middles of 2^32 equal parts of [0, 1], which float64 holds exactly."""
    return words.to(torch.float64).add_(0.5).mul_(2**-32)


def _bernoulli(p: float | View, shape: tuple[int, ...]) -> Sampler | None:
    if isinstance(p, View):
        sizes = zip(reversed(p.layout.shape), reversed(shape), strict=False)
        if len(p.layout.shape) > len(shape) or any(size not in (1, full) for size, full in sizes):
            return None
        return lambda words, tensor_of: _are_below(words, _thresholds(tensor_of(p)))
    if not 0 <= p <= 1:
        return None
    count = math.ceil(p * 2**32 - 0.5)
    return lambda words, _: _are_below(words, count)


def _thresholds(p: torch.Tensor) -> np.ndarray:
    """A word is below its threshold exactly if its unit is below its probability."""
    if not p.is_floating_point() or not ((p >= 0) & (p <= 1)).all():
        raise RuntimeError("bernoulli needs floating-point probabilities from 0 to 1")
    return p.to(torch.float64, copy=True).mul_(2**32).sub_(0.5).numpy()


def _are_below(words: torch.Tensor, threshold: int | np.ndarray) -> torch.Tensor:
    """NumPy compares several times as fast as PyTorch, and makes no wider copy of the words."""
    return torch.from_numpy(np.asarray(words.numpy() < threshold)).view(torch.uint8)


def _integers(low: int, high: Any, dtype: torch.dtype) -> Sampler | None:
    if not isinstance(high, int) or not 0 < high - low <= _MOST_INTEGERS:
        return None
    if dtype.is_floating_point:
        greatest = round(2 / torch.finfo(dtype).eps)  # up to which it holds every integer
        least = -greatest
    elif dtype == torch.bool:
        least, greatest = 0, 1
    else:
        least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if low < least or high - 1 > greatest:
        return None

    return Integers(low, high)


def _quantile(name: str, given: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if name == "exponential" and given["lambd"] > 0:
        return lambda u: u.neg_().log1p_().div_(-given["lambd"])
    if name == "geometric" and 0 < given["p"] < 1:
        return lambda u: u.neg_().log1p_().div_(math.log1p(-given["p"])).ceil_()
    if name == "cauchy" and given["sigma"] > 0:
        return lambda u: u.sub_(0.5).mul_(math.pi).tan_().mul_(given["sigma"]).add_(given["median"])
    if name == "log_normal" and given["std"] > 0:
        scale = given["std"] * math.sqrt(2)
        return lambda u: u.mul_(2).sub_(1).erfinv_().mul_(scale).add_(given["mean"]).exp_()
    return None
