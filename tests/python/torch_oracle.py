"""Replays a recording with PyTorch's own generator, which must give the eager model exactly."""

import functools
from unittest import mock

import numpy as np
import torch

from shardinit import Normal, Uniform
from shardinit.torch._compat import _modes
from shardinit.torch._fill import _init
from shardinit.torch._model import _slots
from shardinit.torch._model._deferred import Construction
from shardinit.torch._record import _inverse_cdf
from shardinit.torch._record._published import recorded_view
from shardinit.torch._tape import _arena, _operators, _replay, _steps
from shardinit.torch._tape._recipe import Recipe


class Draws:
    """Each step that would have advanced PyTorch's generator, and how PyTorch would have run it."""

    def __init__(self):
        self.runs = {}
        self._truncation = None

    def record(self, construction, build):
        operators = construction.session.operators
        operators.watch_draw = functools.partial(self._watch, operators.watch_draw)
        with (
            mock.patch.object(
                _init, "truncated_at", functools.partial(self._cut, _init.truncated_at)
            ),
            mock.patch.object(
                _inverse_cdf, "fuse", functools.partial(self._fuse, _inverse_cdf.fuse)
            ),
        ):
            return construction.run(build)

    def _cut(self, truncated_at, *numbers):
        self._truncation = numbers
        return truncated_at(*numbers)

    def _watch(self, watch, step):
        watch(step)
        dist, numbers = getattr(step, "dist", None), self._truncation

        def run(tensor_of):
            out = tensor_of(step.writes[0])
            if dist is None:
                _arena.invoke(step.invocation, tensor_of, None)
            elif isinstance(dist, Uniform):
                out.uniform_(dist.low, dist.high)
            elif isinstance(dist, Normal):
                out.normal_(dist.mean, dist.std)
            else:
                torch.nn.init.trunc_normal_(out, *numbers)

        self.runs[step] = [run]

    def _fuse(self, fuse, last):
        """The steps that become a part of a draw run right after it."""
        chain = [*(write.step for write in last.writes[0].memory.writes[-4:]), last]
        if is_fused := fuse(last):
            draw, *calls = chain
            self.runs[draw] += [functools.partial(_operators.invoke, c.invocation) for c in calls]
        return is_fused


def tensors(model):
    """Parameters, buffers and tensor attributes, under each of their names."""
    found = _slots.tensors(_slots.modules(model), search_all=True).values()
    return {slot.path: tensor for tensor, slots in found for slot in slots}


def record(build):
    """The deferred model, and a function that computes its tensors as PyTorch would."""
    construction, draws = Construction(), Draws()
    try:
        model = draws.record(construction, build)
    finally:
        construction.close()
    with _modes.without_modes():
        views = {name: recorded_view(each) for name, each in tensors(model).items() if each.is_meta}
    recipes = {name: Recipe(view, _steps.now()) for name, view in views.items() if view}
    # `materialize` lets go of the real values on the tape, and the replay may come after it.
    real = {
        step: step.values for ref in construction.session.storages.real_values if (step := ref())
    }

    def replay():
        for step, values in real.items():
            step.values = values
        return _replay_as_pytorch(recipes, draws.runs)

    return model, replay


def _replay_as_pytorch(recipes, random):
    # Only the steps of the recipes run, and the other draws, to keep the generator in step.
    steps = {step for recipe in recipes.values() for step in recipe.steps} | set(random)
    for step in random:
        steps.update(each for read in step.reads for each in Recipe(read, step.time).steps)
    steps = sorted(steps, key=lambda step: step.time)
    arena = _arena.Arena(steps, [recipe.view for recipe in recipes.values()])
    source = _replay.Replay(_replay.OWN_KEYS)
    with _modes.without_modes():
        for step in steps:
            if step in random:
                for run in random[step]:
                    run(arena.tensor)
                arena.release(step)
            else:
                arena.run(step, source)
        return {name: arena.tensor(recipe.view) for name, recipe in recipes.items()}


def same_bits(first, second):
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    flat = (each.detach().resolve_conj().contiguous() for each in (first, second))
    return np.array_equal(
        *(each.as_strided([each.numel()], [1]).view(torch.uint8) for each in flat)
    )
