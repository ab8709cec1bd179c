"""The random steps of a recording: which come from our kernels, and whose generator decides."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from shardinit import Algorithm, Distribution, Key, Normal, Uniform, _rules
from shardinit.torch._compat import _aten, _modes
from shardinit.torch._fill import _init, _kernels
from shardinit.torch._record import _randomness
from shardinit.torch._record._places import CPU
from shardinit.torch._record._storages import Storages
from shardinit.torch._sharding import _shards, _wrappers
from shardinit.torch._tape import _operators
from shardinit.torch._tape._steps import (
    Draw,
    Fans,
    Foreign,
    Invocation,
    Numbering,
    Random,
    Seeded,
    View,
)


@functools.lru_cache(maxsize=256)
def distribution(family: type[Uniform | Normal], first: float, second: float) -> Distribution:
    """Cached, as a model has few. Adding 0.0 makes -0.0 the 0.0 that the cache takes it for."""
    return family(first + 0.0, second + 0.0)


class DrawMode(_modes.DispatchMode):
    """The base of `OperatorMode`, which sorts the operators and brings the random ones here."""

    def __init__(self, storages: Storages) -> None:
        super().__init__()
        self.storages = storages
        self.ignores_generators = False
        self.watch_draw: Callable[[Random], None] = lambda step: None
        """Called with each step that would use PyTorch's generator, unless that is ignored."""
        self.generators: dict[torch.Generator, torch.Tensor] = {}
        """The code's own, with the states that they first had."""

    def takes_over(self, tensor: torch.Tensor, generator: torch.Generator | None) -> bool:
        """Whether a random fill of this tensor comes from the kernels."""
        if tensor.dtype not in _kernels.DRAWN_DTYPES:
            return False
        if not self._is_own_generator(generator):
            return True
        memory = self.storages.find(tensor)
        return memory is not None and memory.name is not None  # A model's tensors take our keys.

    def _is_own_generator(self, generator: torch.Generator | None) -> bool:
        """Code that brings a generator may rely on its very numbers, as for a fixed projection."""
        if generator is None or self.ignores_generators:
            return False
        return generator.device == CPU and not _aten.is_default_generator(generator)

    def _is_ours(self, given: dict[str, Any], tensors: Sequence[torch.Tensor]) -> bool:
        out = given.get("out")
        dtype = given.get("dtype") or (tensors[0].dtype if tensors else torch.get_default_dtype())
        if dtype not in _kernels.DRAWN_DTYPES:
            return False
        if out is not None and any(tensor is not out for tensor in tensors):
            return False
        generator = given.get("generator")
        if not self._is_own_generator(generator):
            return True
        return "self" in given and "device" not in given and self.takes_over(tensors[0], generator)

    def draw(
        self, view: View, dist: Callable[[], Distribution], generator: torch.Generator | None
    ) -> None:
        try:
            if view.layout != view.layout.without_repeats():
                raise ValueError("a random fill of an expanded tensor: clone it first")
            step = Draw(view, dist())
        except (TypeError, ValueError):
            with _rules.naming(name) if (name := view.memory.name) else contextlib.nullcontext():
                raise
        if (fans := _modes.thread.fans) is not None:
            # What is drawn by another tensor's fans is a bias, and those follow fan_in.
            is_own = fans.memory is view.memory
            step.fans = fans if is_own else Fans(fans.memory, fans.shape, ("fan_in",))
            _modes.thread.fans = None
        self._commit_random(step, generator)

    def _commit_random(self, step: Random, generator: torch.Generator | None) -> None:
        if not self.ignores_generators:
            self.watch_draw(step)
            # In `init_fn`, a draw into a named tensor is meant to follow the key.
            if generator is not None and generator.device != CPU and not step.writes[0].memory.name:
                step.doubt = _randomness.GPU_GENERATOR
        self.storages.commit(step)

    def fill(
        self, tensor: torch.Tensor, key: Key, dist: Distribution, algorithm: Algorithm
    ) -> None:
        """Records `shardinit.torch.fill_`."""
        memory = self.storages.find(_wrappers.unwrap(tensor))
        is_whole = memory is not None and memory.name is not None  # as `init_fn` sees a model's
        shard = _init.checked_shard(tensor, dist, algorithm, is_whole)
        with _modes.without_modes():
            for piece, index in _shards.outputs(tensor, shard):
                view = self.storages.view(piece, is_write=True)
                step = Draw(view, dist)
                step.key, step.algorithm = key, algorithm
                step.numbering = Numbering(view.layout, index, shard.global_shape)
                self.storages.commit(step)
                increment_version(piece)

    def _random_call(
        self,
        invocation: Invocation,
        writes: Sequence[View],
        reads: Sequence[View],
        generator: torch.Generator | None,
    ) -> None:
        if generator is None or not self._is_own_generator(generator):
            self._commit_random(Foreign(invocation, writes, reads), generator)
            return

        def real(view: View) -> torch.Tensor:
            if view in reads:
                return self.storages.values(view)
            return torch.empty_strided(view.layout.shape, view.layout.strides, dtype=view.dtype)

        state = generator.get_state()
        self.generators.setdefault(generator, state)
        _operators.invoke(invocation, real, generator)  # Only running it advances the generator.
        self.storages.commit(Seeded(invocation, writes, reads, state))
