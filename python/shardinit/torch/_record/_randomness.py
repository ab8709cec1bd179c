"""Notices where a session's weights would follow something other than the key.

It only casts doubt on steps. `materialize` refuses a tensor that depends on such a step, so code
that draws or reseeds for another purpose does no harm.
"""

import functools
from collections.abc import Iterable
from typing import ClassVar

import torch

from shardinit import Distribution, _callers
from shardinit.torch._compat._modules import RESET_METHODS
from shardinit.torch._record._host_generators import HostGenerators
from shardinit.torch._tape._faults import Doubt
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Copy, Draw, Fill, Random, Step

# The most calls between a stock layer's reset and our notice of its step.
_STOCK_DEPTH = 34

_TO_IGNORE = (
    "If that is no loss, put the code inside `with shardinit.torch.ignore_generators():`. If its "
    "very numbers matter, pass the draw a CPU generator of its own"
)
GPU_GENERATOR = Doubt(f"was drawn with a GPU's generator, which has no effect here. {_TO_IGNORE}")
_RESEEDED = Doubt(
    "was drawn after the model's code called torch.manual_seed, fork_rng or set_rng_state, which "
    f"have no effect here: the key and the name decide. {_TO_IGNORE}"
)


@functools.lru_cache(maxsize=256)
def _has_short_numbers(dist: Distribution) -> bool:
    numbers = (getattr(dist, name, 0) for name in ("mean", "std", "low", "high"))
    return all(round(number, 6) == number for number in numbers)


def _is_everyday(step: Step) -> bool:
    """Whether it gives all of a tensor an everyday value: another whole tensor, zeros, ones, or a
    draw whose numbers are short decimals, as no random float is."""
    for view in (*step.writes, *step.reads):
        if view.layout != view.memory.layout:
            return False
    if isinstance(step, Draw):
        return _has_short_numbers(step.dist)
    return isinstance(step, Copy) or (isinstance(step, Fill) and step.value in (0, 1))


def _is_from_a_stock_layer(step: Step) -> bool:
    """Their draws follow from their shapes. A constant may be an argument, as `PReLU`'s is."""
    if (
        isinstance(step, Fill)
        and isinstance(step.value, float)
        and round(step.value, 6) != step.value
    ):
        return False
    return any(_callers.is_inside("torch", name, _STOCK_DEPTH) for name in RESET_METHODS)


class OutsideNumbers:
    """Random numbers that the code has in hand: from a global generator, or from a look at a draw
    before the key is known. No recording can follow them, so any later step may have them."""

    def __init__(self) -> None:
        self._generators = HostGenerators()
        self.doubt: Doubt | None = None

    def watch(self, step: Step) -> None:
        if step.doubt is not None or _is_everyday(step):
            return
        owner = None if self.doubt else self._generators.used()
        if not (self.doubt or owner) or _is_from_a_stock_layer(step):
            return
        self.doubt = self.doubt or Doubt(
            f"may have values from {owner} global generator, which the model's code or another "
            "thread used before it, and which may differ between ranks: draw with PyTorch, move "
            "an unrelated use to the end",
            is_unkeyed=True,
        )
        step.doubt = self.doubt


class Reseeding:
    """Follows PyTorch's default generator as it would move, had the recorded draws advanced it."""

    seen_calls: ClassVar[int] = 0
    """How often any thread has set that generator through `torch.random`."""

    def __init__(self) -> None:
        self._at_start = torch.default_generator.initial_seed(), Reseeding.seen_calls
        self._is_seeded = False
        self._draws: list[Random] = []  # those that continue the stream that the session began with
        self._saved: dict[int, tuple[torch.Tensor, bool, int]] = {}
        self._rewinds: list[slice] = []  # the draws whose numbers the later ones would repeat

    def watch(self, step: Random) -> None:
        seed, calls = self._at_start
        was_set_directly = torch.default_generator.initial_seed() != seed
        if self._is_seeded or (was_set_directly and calls == Reseeding.seen_calls):
            step.doubt = _RESEEDED
        else:
            self._draws.append(step)

    def save(self, state: torch.Tensor) -> None:
        self._saved[id(state)] = state, self._is_seeded, len(self._draws)

    def set_to(self, state: object) -> None:
        """To a seed, or to a state."""
        _, self._is_seeded, count = self._saved.get(id(state), (state, True, len(self._draws)))
        if count < len(self._draws):
            self._rewinds.append(slice(count, len(self._draws)))

    def settle(self, recipes: Iterable[Recipe]) -> None:
        """Repeating a draw's numbers decides a weight only if that draw is in the model too."""
        live = {step for recipe in recipes for step in recipe.random} if self._rewinds else set()
        for repeated in self._rewinds:
            if not live.isdisjoint(self._draws[repeated]):
                for step in self._draws[repeated.stop :]:
                    step.doubt = _RESEEDED
