"""The first step of a tensor that is there before a recording begins."""

import torch

from shardinit import Distribution, Key
from shardinit.torch import _compat
from shardinit.torch._record._watch import Binding
from shardinit.torch._sharding._layouts import row_major
from shardinit.torch._tape import _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Copy, Draw, Memory, Numbering, Unknown, View

_CURE = "do that inside the function that deferred calls, or give it a rule or an init_fn"


def changed_since(change: str) -> str:
    return f"was {change} after deferred returned, which is not recorded: {_CURE}"


def fault_of(binding: Binding, tensor: torch.Tensor, *shapes: tuple[int, ...]) -> str | None:
    """Why the binding's recipe is not this tensor's, which may have any of these shapes."""
    if binding.recipe is None:
        return (
            "lost its recording when the model was pickled: call deferred in the process that "
            "materializes, or give it a rule or an init_fn"
        )
    recorded, shapes = binding.recipe.view.layout.shape, shapes or (tuple(tensor.shape),)
    if recorded not in shapes:
        return changed_since(f"reshaped from {recorded} to {shapes[0]}")
    if binding.change is not None:
        how_to_load = " (load a checkpoint with assign=True)" if "copy_" in binding.change else ""
        return changed_since(binding.change) + how_to_load
    if _compat.is_dtensor(tensor):
        is_written = _compat.version(tensor) > (0 if binding.is_watched else binding.version)
    else:
        is_written = not binding.is_watched and _compat.version(tensor) > binding.version
    return changed_since("written") if is_written and _compat.local_of(tensor).is_meta else None


def continue_recording(view: View, binding: Binding, fault: str | None) -> None:
    if fault is not None or binding.recipe is None:
        _steps.append(Unknown(view, fault or ""))
        return
    recorded = binding.recipe.view
    if recorded.layout == view.layout:
        view.memory.home = recorded.memory.home or recorded.memory
    _steps.append(Copy(view, recorded))


def rule(view: View, key: Key, dist: Distribution) -> None:
    distinct = view.layout.without_repeats()
    step = Draw(view._replace(layout=distinct), dist)
    step.key, step.numbering = key, Numbering.of(distinct)
    _steps.append(step)


def recipe_of_rule(
    shape: tuple[int, ...], dtype: torch.dtype, key: Key, dist: Distribution
) -> Recipe:
    layout = row_major(shape)
    view = View(Memory(dtype, layout, torch.device("cpu")), dtype, layout)
    rule(view, key, dist)
    return Recipe(view, _steps.now())
