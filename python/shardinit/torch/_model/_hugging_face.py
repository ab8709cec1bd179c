"""What a transformers model does after its modules' defaults, and when its vocabulary grows."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module

from shardinit import _callers
from shardinit.torch._model._slots import Slot, join
from shardinit.torch._record import _session
from shardinit.torch._record._subclass import DeferredTensor

InitWeights = Callable[[Module], object]
Record = Callable[[Callable[[], Module]], object]

_RESIZE = "resize_token_embeddings"
_INITIALIZED = "_is_hf_initialized"

_resized_inside_deferred: set[type] = set()


def init_weights_of(module: Module) -> InitWeights | None:
    """The function that a model applies to each of its modules."""
    return getattr(module, "_init_weights", None) if _is_a_model(type(module)) else None


def _is_a_model(kind: type) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in kind.__mro__)


def is_part_of_a_model(module: Module) -> bool:
    """Whether it is a layer that gets its initialization from the model round it."""
    return type(module).__module__.startswith("transformers.") and init_weights_of(module) is None


def is_loading() -> bool:
    """Whether we are inside `from_pretrained`, which builds on meta so as to initialize later."""
    return _callers.is_inside("transformers", "from_pretrained")


def refuse_resizing_by_the_mean() -> None:
    """For a look at random values."""
    if _callers.is_inside("transformers", _RESIZE):
        raise RuntimeError(
            "resize_token_embeddings would take the new rows from statistics of the old ones, "
            "which are random and not drawn yet: pass mean_resizing=False"
        )


def record_resizing(modules: Iterable[Module], deferred: Record) -> None:
    """From now on, these models' classes run `resize_token_embeddings` inside `deferred` if the
    table is deferred. It makes a new layer on meta, whose draws plain code cannot see."""
    for kind in set(map(type, modules)):
        if hasattr(kind, _RESIZE) and _is_a_model(kind):
            owner: Any = next(base for base in kind.__mro__ if _RESIZE in vars(base))
            if owner not in _resized_inside_deferred:
                setattr(owner, _RESIZE, _inside(deferred, getattr(owner, _RESIZE)))
                _resized_inside_deferred.add(owner)


def _inside(deferred: Record, resize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(resize)
    def run(model: Module, *args: Any, **kwargs: Any) -> Any:
        if _session.is_recording() or not _has_a_deferred_table(model):
            return resize(model, *args, **kwargs)
        results = []

        def edit() -> Module:
            results.append(resize(model, *args, **kwargs))
            return model

        deferred(edit)
        return results[0]

    return run


def _has_a_deferred_table(model: Any) -> bool:
    if not any(isinstance(weight, DeferredTensor) for weight in model.parameters()):
        return False
    return isinstance(getattr(model.get_input_embeddings(), "weight", None), DeferredTensor)


def tied_afterwards(named: Sequence[tuple[str, Module]]) -> set[str]:
    """The paths that are given another's tensor only after theirs has been initialized."""
    return {
        join(path, name)
        for path, module in named
        for name in vars(module).get("all_tied_weights_keys") or ()
    }


def late_slots(slots: Sequence[Slot], paths: set[str]) -> list[Slot]:
    """Those of a tensor's slots, provided that the tensor's first home is here too."""
    early = {(id(slot.module), slot.attribute) for slot in slots if slot.path not in paths}
    return [slot for slot in slots if early and (id(slot.module), slot.attribute) not in early]


@contextlib.contextmanager
def as_in_the_constructor(
    modules: Sequence[Module], tensors: Sequence[torch.Tensor]
) -> Iterator[None]:
    """With nothing marked as initialized; afterwards the marks are as they were.

    `_init_weights` skips what has the mark. `from_pretrained`'s would leave PyTorch's defaults.
    """
    earlier = [holder for holder in (*modules, *tensors) if vars(holder).pop(_INITIALIZED, False)]
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop(_INITIALIZED, None)
        for holder in earlier:
            setattr(holder, _INITIALIZED, True)
