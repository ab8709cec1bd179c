"""Refuses, before any is computed, a draw that float16's narrow range would lose."""

import torch

from shardinit._distributions import Constant, Distribution, Normal, TruncatedNormal, Uniform
from shardinit.torch._checkpoint._encodings import Encoding, Quantized, WithConstants
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Draw

_RANGE = torch.finfo(torch.float16)
_LEAST_SUBNORMAL = _RANGE.smallest_normal * _RANGE.eps
_REACH_OF_NORMAL = 6.4  # in sigmas


def check_weights(name: str, recipe: Recipe) -> None:
    """A file would get infinities, or mostly zeros."""
    if (dist := _float16_draw(recipe)) is None:
        return
    typical, greatest = _magnitudes(dist)
    if greatest > _RANGE.max or 0 < typical < _LEAST_SUBNORMAL:
        fault, cure = ("overflows", "smaller") if greatest > 1 else ("underflows", "larger")
        raise ValueError(
            f"{name!r} is drawn from {dist}, which {fault} float16: choose bfloat16, or a {cure} "
            "initializer_range or rule"
        )


def check_scales(name: str, recipe: Recipe, encoding: Encoding) -> None:
    """Scales are never subnormal, so int4 would round smaller weights to 0. FP8 is spared that by
    the exponent of its elements."""
    inner = encoding.inner if isinstance(encoding, WithConstants) else encoding
    if not isinstance(inner, Quantized) or inner.format.element != "int4":
        return
    if (dist := _float16_draw(recipe)) and 0 < _magnitudes(dist)[0] < _RANGE.smallest_normal:
        raise ValueError(
            f"{name!r} is drawn from {dist}, so its scales in int4 underflow float16: choose "
            "bfloat16, or a larger initializer_range or rule"
        )


def _float16_draw(recipe: Recipe) -> Distribution | None:
    last = recipe.origin[-1] if recipe.origin else None
    return last.dist if recipe.view.dtype == torch.float16 and isinstance(last, Draw) else None


def _magnitudes(dist: Distribution) -> tuple[float, float]:
    """A typical one and the greatest, or 0 for what is not known or is checked by the fill."""
    if isinstance(dist, Constant):
        return abs(dist.value), 0
    if isinstance(dist, Uniform):
        return max(-dist.low, dist.high) / 2, max(-dist.low, dist.high)
    if isinstance(dist, Normal | TruncatedNormal):
        sigmas = _REACH_OF_NORMAL
        if isinstance(dist, TruncatedNormal):
            sigmas = min(max(-dist.lower, dist.upper), sigmas)
        return abs(dist.mean) + dist.std * min(sigmas, 1), abs(dist.mean) + dist.std * sigmas
    return 0, 0
