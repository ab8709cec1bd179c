"""Common ways to write one weight, each beside the plain draw of its dtype, for interfaces.py."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

import shardinit as si
import shardinit.torch as st

SHAPE = (4096, 14336)
STD = 0.02


class Recipe(NamedTuple):
    make: Callable[[Sequence[int]], torch.Tensor]
    dist: si.Distribution  # of the plain draw


def linear(shape: Sequence[int]) -> torch.Tensor:
    return nn.Linear(shape[1], shape[0], bias=False).weight.detach()


def truncated(shape: Sequence[int]) -> torch.Tensor:
    return nn.init.trunc_normal_(torch.empty(shape), std=STD, a=-2 * STD, b=2 * STD)


RECIPES = {
    "nn.Linear's default, cast to bfloat16": Recipe(
        lambda shape: linear(shape).bfloat16(), si.Uniform(-STD, STD)
    ),
    "nn.Linear's default, cast to float8": Recipe(
        lambda shape: linear(shape).to(torch.float8_e4m3fn), si.Uniform(-STD, STD)
    ),
    "trunc_normal_, cast to bfloat16": Recipe(
        lambda shape: truncated(shape).bfloat16(), si.TruncatedNormal(std=STD)
    ),
    "normal_().mul_(c) in bfloat16": Recipe(
        lambda shape: torch.empty(shape, dtype=torch.bfloat16).normal_().mul_(STD), si.Normal()
    ),
    "randn(...) / c": Recipe(lambda shape: torch.randn(shape) / math.sqrt(shape[1]), si.Normal()),
    "randn(...) * c, cast to bfloat16": Recipe(
        lambda shape: (torch.randn(shape) * STD).bfloat16(), si.Normal()
    ),
}


def contenders(recipe: Recipe) -> tuple[Callable[[], object], Callable[[], object]]:
    """Both write the same touched memory, so that page faults do not hide their difference."""
    model = st.deferred(lambda: nn.ParameterList([recipe.make(SHAPE)]))
    weight = st.materialize(model, 0)[0].detach()
    return (
        lambda: st.materialize(model, 0, only_missing=False),
        lambda: st.fill_(weight, 0, recipe.dist),
    )


CASES = {
    f"materialize, {label} / our plain draw": functools.partial(contenders, recipe)
    for label, recipe in RECIPES.items()
}
