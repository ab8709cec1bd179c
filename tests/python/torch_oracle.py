"""Replays a recording with PyTorch's own generator, which must give the eager model exactly."""

import numpy as np
import torch

from shardinit.torch import _compat
from shardinit.torch._model import _slots
from shardinit.torch._model._deferred import Construction
from shardinit.torch._record._storages import recorded_view
from shardinit.torch._tape import _replay, _steps, _whole
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Draw, Foreign


def tensors(model):
    """Parameters, buffers and tensor attributes, under each of their names."""
    found = _slots.tensors(_slots.modules(model), search_all=True).values()
    return {slot.path: tensor for tensor, slots in found for slot in slots}


def record(build):
    """The deferred model, and a function that computes its tensors as PyTorch would."""
    construction = Construction()
    model = construction.run(build)
    construction.close()
    with _compat.without_modes():
        views = {name: recorded_view(each) for name, each in tensors(model).items() if each.is_meta}
    recipes = {name: Recipe(view, _steps.now()) for name, view in views.items() if view}
    # `materialize` lets go of the real values on the tape, and the replay may come after it.
    real = {
        step: step.values for ref in construction.session.storages.real_values if (step := ref())
    }

    def replay():
        for step, values in real.items():
            step.values = values
        return _replay_as_pytorch(recipes, construction.session.operators.random)

    return model, replay


def _replay_as_pytorch(recipes, random):
    # Only the steps of the recipes run, and the other draws, to keep the generator in step.
    steps = {step for recipe in recipes.values() for step in recipe.steps} | set(random)
    for step in random:
        steps.update(each for read in step.reads for each in Recipe(read, step.time).steps)
    steps = sorted(steps, key=lambda step: step.time)
    heap = _whole.Heap(steps, [recipe.view for recipe in recipes.values()])
    source = _replay.Replay(_replay.OWN_KEYS)
    with _compat.without_modes():
        for step in steps:
            if isinstance(step, Draw) and step.as_pytorch is not None:
                step.as_pytorch(heap.tensor(step.writes[0]))
                heap.release(step)
            elif isinstance(step, Foreign):
                heap.invoke(step.invocation)
            else:
                heap.run(step, source)
        return {name: heap.tensor(recipe.view) for name, recipe in recipes.items()}


def same_bits(first, second):
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    flat = (each.detach().resolve_conj().contiguous() for each in (first, second))
    return np.array_equal(
        *(each.as_strided([each.numel()], [1]).view(torch.uint8) for each in flat)
    )
