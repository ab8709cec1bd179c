"""Common ways to write one weight, each beside the plain draw of its dtype, on one thread.

python bench/torch_recipes.py [RECIPE...]
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import timing
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st

ROUNDS = 9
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
    "linear_bfloat16": Recipe(lambda shape: linear(shape).bfloat16(), si.Uniform(-STD, STD)),
    "linear_float8": Recipe(
        lambda shape: linear(shape).to(torch.float8_e4m3fn), si.Uniform(-STD, STD)
    ),
    "truncated_bfloat16": Recipe(
        lambda shape: truncated(shape).bfloat16(), si.TruncatedNormal(std=STD)
    ),
    "scaled_in_bfloat16": Recipe(
        lambda shape: torch.empty(shape, dtype=torch.bfloat16).normal_().mul_(STD), si.Normal()
    ),
    "quotient": Recipe(lambda shape: torch.randn(shape) / math.sqrt(shape[1]), si.Normal()),
    "product_bfloat16": Recipe(lambda shape: (torch.randn(shape) * STD).bfloat16(), si.Normal()),
}


def contenders(recipe: Recipe, shape: Sequence[int]) -> Mapping[str, Callable[[], object]]:
    """Both write the same touched memory, so that page faults do not hide their difference."""
    model = st.deferred(lambda: nn.ParameterList([recipe.make(shape)]))
    weight = st.materialize(model, 0)[0].detach()
    return {
        "recorded": lambda: st.materialize(model, 0, only_missing=False),
        "plain": lambda: st.fill_(weight, 0, recipe.dist),
    }


def take_turns(names: Sequence[str], shape: Sequence[int], rounds: int) -> timing.Samples:
    samples: timing.Samples = {}
    for name in names:
        timed = timing.interleave(contenders(RECIPES[name], shape), rounds)
        samples |= {f"{name}/{contender}": each for contender, each in timed.items()}
    return samples


if __name__ == "__main__":
    timing.emit(take_turns(sys.argv[1:] or list(RECIPES), SHAPE, ROUNDS))
