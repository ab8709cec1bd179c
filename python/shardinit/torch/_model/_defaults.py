"""What `reset_parameters=True` runs for tensors that were not recorded: each module's own reset,
and then a Hugging Face model's `_init_weights` over them all."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn import Module

from shardinit.torch._compat import _modules
from shardinit.torch._model import _hugging_face, _slots
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._hugging_face import InitWeights
from shardinit.torch._model._slots import Kind
from shardinit.torch._record._function_mode import FunctionMode
from shardinit.torch._tape._steps import View


def has_other_source(entry: TensorEntry) -> bool:
    """Whether something other than the defaults gives it its values."""
    return entry.is_decided or entry.recorded is not None


def awaits_defaults(entry: TensorEntry) -> bool:
    return not has_other_source(entry) and (entry.kind is Kind.PARAMETER or not entry.is_real)


def children_first(
    path: str, module: Module, init_weights: InitWeights | None = None
) -> Iterator[tuple[str, Module, InitWeights | None]]:
    """Each module, with the `_init_weights` of the nearest Hugging Face model round it."""
    init_weights = _hugging_face.init_weights_of(module) or init_weights
    for name, child in module.named_children():
        yield from children_first(_slots.child_path(path, name), child, init_weights)
    yield path, module, init_weights


def _reset(module: Module) -> None:
    if (reset := _modules.default_initializer(module)) is None:
        return
    try:
        inspect.signature(reset).bind()
    except TypeError:
        return  # An adapter's may need its name.
    try:
        reset()
    except (AttributeError, NotImplementedError, TypeError) as error:
        # As when a constructor has left something out, because it saw the meta device.
        raise ValueError(
            f"reset_parameters of {type(module).__name__} fails on this unrecorded model, with "
            f"{error!r}: build it with shardinit.torch.deferred"
        ) from error


@dataclass
class Defaults:
    named: Sequence[tuple[str, Module]]
    views: Mapping[TensorEntry, View]
    functions: FunctionMode
    call: Callable[[str, Module, InitWeights], None]

    def run(self, with_init_weights: bool) -> None:
        holders = {
            slot.module for one in self.views if not has_other_source(one) for slot in one.slots
        }
        wanted = _slots.with_ancestors(self.named, holders)
        modules = [found for found in children_first(*self.named[0]) if found[1] in wanted]
        with self._untied() as borrowers:
            for path, module, _ in modules:
                with self._sparing(borrowers.get(module, ())):
                    self.call(path, module, _reset)
            for path, module, init_weights in modules if with_init_weights else ():
                if init_weights is not None and module in wanted:
                    wanted.remove(module)
                    self.call(path, module, init_weights)

    @contextlib.contextmanager
    def _untied(self) -> Iterator[dict[Module, list[TensorEntry]]]:
        """Takes back the ties that a Hugging Face model makes after its initialization, and gives
        the modules that hold another's tensor all the same."""
        paths = _hugging_face.tied_afterwards(self.named)
        borrowers: dict[Module, list[TensorEntry]] = defaultdict(list)
        untied = []
        for entry in (entry for entry in self.views if len(entry.slots) > 1):
            late = _hugging_face.late_slots(entry.slots, paths)
            for slot in late:
                spare = torch.empty(entry.shape, dtype=entry.local.dtype)
                slot.store[slot.attribute] = torch.nn.Parameter(spare, requires_grad=False)
                untied.append((slot, entry))
            owners = dict.fromkeys(slot.module for slot in entry.slots if slot not in late)
            for module in list(owners)[1:]:
                borrowers[module].append(entry)
        yield borrowers
        for slot, entry in untied:
            spare, slot.store[slot.attribute] = slot.store[slot.attribute], entry.tensor
            # Some models reach a tied bias through its layer alone.
            if not self.views[entry].memory.writes:
                entry.tensor.copy_(spare)

    @contextlib.contextmanager
    def _sparing(self, borrowed: Sequence[TensorEntry]) -> Iterator[None]:
        """Stops a tied module's reset from overwriting the owner's weight."""
        stand_ins = self.functions.stand_ins
        spared = [entry.tensor for entry in borrowed if self.views[entry].memory.writes]
        before = {id(tensor): stand_ins[id(tensor)] for tensor in spared if id(tensor) in stand_ins}
        for tensor in spared:
            stand_ins[id(tensor)] = tensor, tensor.clone()
        yield
        for tensor in spared:
            stand_ins.pop(id(tensor), None)
        stand_ins.update(before)
