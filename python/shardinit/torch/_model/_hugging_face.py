"""What the constructor of a transformers model does after its modules' defaults."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn import Module

from shardinit import _callers
from shardinit.torch._model._slots import Slot, join

Scheme = Callable[[Module], object]

_INITIALIZED = "_is_hf_initialized"


def scheme_of(module: Module) -> Scheme | None:
    """The function that a model applies to each of its modules."""
    if any(each.__name__ == "PreTrainedModel" for each in type(module).__mro__):
        return getattr(module, "_init_weights", None)
    return None


def is_part_of_a_model(module: Module) -> bool:
    """Whether it is a layer that gets its initialization from the model round it."""
    return type(module).__module__.startswith("transformers.") and scheme_of(module) is None


def is_loading() -> bool:
    """Whether we are inside `from_pretrained`, which builds on meta so as to initialize later."""
    return _callers.is_inside("from_pretrained")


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


class Visit:
    """Stands where a constructor marks a module as initialized, and notes if a scheme asks.

    It answers no, so that nothing is skipped. The constructor is told yes, and may do less.
    """

    def __init__(self, module: Module) -> None:
        self.was_asked_about = False
        vars(module)[_INITIALIZED] = self

    def __bool__(self) -> bool:
        self.was_asked_about = True
        return False


@contextlib.contextmanager
def as_in_the_constructor(
    modules: Sequence[Module], tensors: Sequence[torch.Tensor]
) -> Iterator[None]:
    """With nothing marked as initialized; afterwards the marks are as they were.

    A scheme skips what has the mark. Those of `from_pretrained` would leave PyTorch's defaults.
    """
    earlier = [each for each in (*modules, *tensors) if vars(each).pop(_INITIALIZED, False)]
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop(_INITIALIZED, None)
        for each in earlier:
            setattr(each, _INITIALIZED, True)
