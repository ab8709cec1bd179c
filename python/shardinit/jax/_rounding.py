"""Refuses a rule whose values would be lost when they are rounded to the leaf's dtype."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from shardinit.jax._primitive._fill_spec import Family, FillSpec


def check_constant(values: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> None:
    """As for a `Constant`: a float may be rounded, and an integer must be exact."""
    with np.errstate(all="ignore"):
        held = values.astype(dtype)
    if jnp.issubdtype(dtype, np.inexact):
        lost = np.isfinite(values) & ~np.isfinite(held) if held.any() else values != 0
    else:
        lost = held.astype(np.float64) != values.astype(np.float64)
    if lost.any():
        raise ValueError(
            f"{dtype} cannot hold the constant {values[lost].flat[0]} of its initializer, which "
            f"would become {held[lost].flat[0]}: give a value that it holds, or another dtype"
        )


def check_fill(spec: FillSpec) -> None:
    """Raises if all that lies within two sigma, 95% of a normal's values, would round to zero."""
    family, lower, upper, scale, shift = spec.resolved
    if family == Family.BITS:
        return
    reach = np.abs(shift + scale * np.clip([-2, 2], lower, upper)).max()
    smallest = float(jnp.finfo(spec.dtype).smallest_subnormal)
    if 0 < reach <= smallest / 2:
        raise ValueError(
            f"its values, of up to about {reach:.2g}, would round to zero in {spec.dtype}, whose "
            f"smallest is {smallest:.2g}: give a larger scale, a wider dtype, or Constant(0)"
        )
