"""Tells code that uses a deferred model, and does not just edit it, to materialize it first."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from shardinit import _callers
from shardinit._warnings import UninitializedWarning, warn
from shardinit.torch import _compat
from shardinit.torch._record._recorded import Identity, Recorded

T: Any = torch.Tensor

_CURE = "call shardinit.torch.materialize(model, key) first"
_EXPORTS = frozenset([T.numpy, T.tolist, T.__array__, T.__dlpack__, T.apply_, T.map_, T.map2_])
_NEAREST_CALLERS = 16
_TRAINER_STEPS = ("training_step", "prediction_step")  # as Hugging Face's Trainer names them


class UsedTooEarlyError(RuntimeError):
    def __init__(self, use: str) -> None:
        super().__init__(f"{use}, but the model is still deferred and has no weights: {_CURE}")


def refuse_export(func: Any, args: Any) -> None:
    if func in _EXPORTS or (func is T.__format__ and args[1]):
        raise UsedTooEarlyError(f"{func.__name__} needs a tensor's values")
    if func in (T.to, T.cpu, T.data_ptr) and _compat.is_writing_a_checkpoint():
        raise UsedTooEarlyError("a checkpoint is being saved")


def refuse_training(operator_name: str) -> None:
    """What these keep for each parameter would stay on meta after `materialize`."""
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


def try_real_inputs(operator: Any, args: Any, kwargs: Any) -> None:
    """PyTorch lets some layers on meta take real inputs, and code may want only the shapes."""
    try:
        operator(*args, **kwargs)
    except RuntimeError:
        refuse_real_inputs(args, kwargs)
        raise
    if _meets_real_inputs(args, kwargs):
        if any(map(_callers.is_inside, _TRAINER_STEPS)):
            raise UsedTooEarlyError("a trainer is running a step")
        text = f"a deferred model is run on real inputs, and its outputs have no values: {_CURE}"
        warn(UninitializedWarning, text)


def refuse_real_inputs(args: Any, kwargs: Any) -> None:
    """For a call that has just failed."""
    if not isinstance(sys.exception(), UsedTooEarlyError) and _meets_real_inputs(args, kwargs):
        raise UsedTooEarlyError("a forward pass has real inputs")


def _meets_real_inputs(args: Any, kwargs: Any) -> bool:
    if not any(map(_is_real, _compat.tree_leaves((args, kwargs)))):
        return False
    # A pass on meta inputs may meet real constants, and is none of our business.
    inputs = _compat.inputs_of_forward_pass()
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    return bool(inputs) and all(each.dim() == 0 or _is_real(each) for each in tensors)


def _is_real(value: object) -> bool:
    with _compat.without_function_hooks():
        return isinstance(value, torch.Tensor) and not value.is_meta and value.dim() > 0


def warn_if_still_on_meta(identity: Identity, operands: Sequence[torch.Tensor]) -> None:
    """As an averaged model is, which was copied before `materialize` and is updated after it."""
    if identity.name not in identity.recording.materialized or _compat.is_in_a_forward_pass():
        return
    if any(each.dim() > 0 and not isinstance(each, Recorded) for each in operands):
        warn(
            UninitializedWarning,
            "code updates a copy of a deferred model's weights that is still on meta, though the "
            "model has been materialized: make the copy after shardinit.torch.materialize(model, "
            "key); or, if it is a module, materialize it too",
        )
