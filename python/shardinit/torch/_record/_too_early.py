"""Tells code that uses a deferred model, and does not just edit it, to materialize it first."""

import itertools
import sys
from typing import Any

import torch

from shardinit import _callers
from shardinit.torch._compat import _aten, _frames, _modes
from shardinit.torch._tape import _replay
from shardinit.torch._tape._recipe import Recipe

T: Any = torch.Tensor

_CURE = "call shardinit.torch.materialize(model, key) first"
_EXPORTS = frozenset([T.numpy, T.tolist, T.__array__, T.__dlpack__, T.apply_, T.map_, T.map2_])
_NEAREST_CALLERS = 16


class UsedTooEarlyError(RuntimeError):
    def __init__(self, use: str) -> None:
        super().__init__(f"{use}, but the model is still deferred and has no weights: {_CURE}")


class NotMaterializedError(RuntimeError):
    """Code needs random values that have no key yet."""

    def __init__(self, recipe: Recipe) -> None:
        name = next((step.label.name for step in recipe.random if step.label), None)
        super().__init__(
            f"this needs the values of {repr(name) if name else 'a random tensor'} of a deferred "
            "model, which are not drawn until shardinit.torch.materialize(model, key): do this "
            "step after that call, or in its init_fn"
        )


def refuse_to_look(recipe: Recipe) -> _replay.Keys:
    if any(step.key is None for step in recipe.random):
        raise NotMaterializedError(recipe)
    return _replay.OWN_KEYS


def refuse_export(func: Any, args: Any) -> None:
    if func in _EXPORTS or (func is T.__format__ and args[1]):
        raise UsedTooEarlyError(f"{func.__name__} needs a tensor's values")
    if func in (T.to, T.cpu) and _frames.is_writing_a_checkpoint():
        raise UsedTooEarlyError("a checkpoint is being saved")


def refuse_training(operator_name: str) -> None:
    """An optimizer's state would stay on meta after `materialize`."""
    if operator_name.endswith("_like") and _is_called_by(torch.optim.Optimizer):
        raise UsedTooEarlyError("an optimizer is making its state")


def refuse_replication() -> None:
    if _is_called_by(torch.nn.parallel.DistributedDataParallel, only_in="__init__"):
        raise UsedTooEarlyError("DistributedDataParallel is wrapping the model")


def _is_called_by(kind: type, only_in: str | None = None) -> bool:
    for frame in itertools.islice(_callers.frames(), _NEAREST_CALLERS):
        code = frame.f_code
        is_method = code.co_varnames[:1] == ("self",) and only_in in (None, code.co_name)
        if is_method and isinstance(frame.f_locals.get("self"), kind):
            return True
    return False


def refuse_real_inputs(args: Any, kwargs: Any) -> None:
    """A forward pass may be run on meta inputs alone. Real ones would give garbage."""
    if not isinstance(sys.exception(), UsedTooEarlyError) and _meets_real_inputs(args, kwargs):
        raise UsedTooEarlyError("a forward pass has real inputs")


def _meets_real_inputs(args: Any, kwargs: Any) -> bool:
    if not any(map(_is_real, _aten.tree_leaves((args, kwargs)))):
        return False
    # A pass on meta inputs may meet real constants, and is none of our business.
    inputs = _frames.inputs_of_forward_pass()
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    return bool(inputs) and all(value.dim() == 0 or _is_real(value) for value in tensors)


def _is_real(value: object) -> bool:
    with _modes.without_function_hooks():
        return isinstance(value, torch.Tensor) and not value.is_meta and value.dim() > 0
