"""Where a model keeps its tensors, and what its modules remember of a recording."""

import copy
import enum
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from shardinit.torch._compat import FSDP, _modules, _tensors
from shardinit.torch._record._identities import RECORD, Identity, Recording
from shardinit.torch._record._subclass import DeferredTensor, attached_to
from shardinit.torch._sharding import _wrappers
from shardinit.torch._tape._steps import View

KEYS = "_shardinit_keys"
"""A module's attribute, which `_equal_keys` keeps."""

_DEEPEST = 5
_NOT_ATTRIBUTES = _modules.MODULE_FIELDS | {RECORD, KEYS}
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_SCALARS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device})


class SlotRecord(NamedTuple):
    """What a module keeps of a tensor's recording, for when the tensor itself is real."""

    identity: Identity
    view: View
    time: int | None = None  # when it was materialized
    is_marked: bool = False  # as a shard, which a tensor that replaces it must be too

    @property
    def is_materialized(self) -> bool:
        return self.time is not None


@dataclass(eq=False, slots=True)
class ModuleRecord:
    recording: Recording
    path: str
    tensors: dict[str, SlotRecord] = field(default_factory=dict)
    passed_in: frozenset[str] = frozenset()
    """The attributes that had real values before the model was first recorded."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleRecord":
        tensors = {
            name: kept._replace(identity=copy.deepcopy(kept.identity, memo))
            for name, kept in self.tensors.items()
        }
        return replace(self, tensors=tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only built-in types, so that loading a model does not need this package."""
        return type(None), ()


def record_of(module: Module) -> ModuleRecord | None:
    record = vars(module).get(RECORD)
    return record if isinstance(record, ModuleRecord) else None


def is_recorded(named: Sequence[tuple[str, Module]]) -> bool:
    """Whether any part of the model comes from `deferred`. A module that holds nothing, such as an
    activation, does not count: it may be a library's single instance, which every model shares."""
    return any(
        record.tensors or any(vars(module)[store] for store in _modules.MODULE_STORES)
        for _, module in named
        if (record := record_of(module)) is not None
    )


class Kind(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    ATTRIBUTE = enum.auto()


@dataclass(eq=False, frozen=True)
class Wrapping:
    """What a module holds in the place of an opaque wrapper's inner tensors."""

    tensor: torch.Tensor  # the wrapper, or a DTensor round it
    path: str


class Slot(NamedTuple):
    path: str  # of the tensor
    module: Module
    attribute: str  # with dots, for a tensor inside an attribute
    kind: Kind
    wrapping: Wrapping | None = None

    @property
    def store(self) -> dict[str, Any]:
        if self.kind is Kind.ATTRIBUTE:
            return vars(self.module)
        getter = _modules.parameters if self.kind is Kind.PARAMETER else _modules.buffers
        return getter(self.module)


def slot_record_of(slots: Sequence[Slot]) -> SlotRecord | None:
    for slot in slots:
        if (record := record_of(slot.module)) and slot.attribute in record.tensors:
            return record.tensors[slot.attribute]
    return None


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def child_path(path: str, name: str) -> str:
    """A wrapper is no part of a name, since it must not change the weights."""
    return path if name in _modules.WRAPPER_ATTRIBUTES else join(path, name)


def modules(
    model: Module, prefix: str = "", only_wrappers: bool = False
) -> list[tuple[str, Module]]:
    """Parents first. A module that has two paths comes twice."""
    root = ""
    for part in prefix.split("."):
        root = child_path(root, part)
    found, pending = [], [(root, model)]
    while pending:
        path, module = pending.pop()
        found.append((path, module))
        _modules.check_wrapper(module)
        for name, child in reversed(_modules.children(module).items()):
            if child is not None and (not only_wrappers or name in _modules.WRAPPER_ATTRIBUTES):
                pending.append((child_path(path, name), child))
    return found


def with_ancestors(named: Sequence[tuple[str, Module]], chosen: set[Module]) -> set[Module]:
    found = set(chosen)
    for _, module in reversed(named if chosen else ()):
        if not found.isdisjoint(_modules.children(module).values()):
            found.add(module)
    return found


class Held(NamedTuple):
    tensor: torch.Tensor
    slots: list[Slot]

    @property
    def outermost(self) -> torch.Tensor:
        wrapping = self.slots[0].wrapping
        return self.tensor if wrapping is None else wrapping.tensor


def tensors(named: Sequence[tuple[str, Module]], search_all: bool = False) -> dict[int, Held]:
    """By id, each tensor and the slots that hold it: parameters, then buffers, then attributes.

    Deeper than a module's own attributes, only what is on meta or was recorded counts, unless
    `search_all` is set. An opaque wrapper that is or was on meta gives way to its inner tensors.
    """
    found: dict[int, Held] = {}

    def add(tensor: torch.Tensor, path: str, module: Module, name: str, kind: Kind) -> None:
        slot = Slot(join(path, name), module, name, kind)
        is_plain = type(tensor) in _wrappers.PLAIN_CLASSES
        for part, its_slot in ((tensor, slot),) if is_plain else _opened(tensor, slot):
            found.setdefault(id(part), Held(part, [])).slots.append(its_slot)

    for kind, store in ((Kind.PARAMETER, _modules.parameters), (Kind.BUFFER, _modules.buffers)):
        for path, module in named:
            for name, tensor in store(module).items():
                if tensor is not None:
                    add(tensor, path, module, name, kind)

    seen = {id(module) for _, module in named}
    for path, module in named:
        record, attributes = record_of(module), vars(module)
        recorded = () if record is None else [name for name in record.tensors if "." in name]
        # An unrecorded model may keep layers in a plain list, which must not stay on meta unseen.
        entered = object if search_all or recorded else Module if record is None else None
        inner: list[tuple[str, torch.Tensor | None]] = []
        for name in sorted(attributes.keys() - _NOT_ATTRIBUTES):
            if type(value := attributes[name]) in _SCALARS or _is_tuple_of_scalars(value):
                continue
            if isinstance(value, torch.Tensor):
                add(value, path, module, name, Kind.ATTRIBUTE)
            else:
                for at, nested in _nested(value, name, seen, _DEEPEST, entered):
                    is_waiting = nested.is_meta if record is None else _is_recorded(nested)
                    is_wanted = search_all or at in recorded or is_waiting
                    if is_wanted and id(nested) not in found:
                        add(nested, path, module, at, Kind.ATTRIBUTE)
        for name, parameter in _modules.parameters(module).items():
            if search_all and parameter is not None and parameter.is_leaf:
                inner.append((f"{name}.grad", parameter.grad))
            if isinstance(parameter, DeferredTensor) and (attached := attached_to(parameter)):
                inner += [(f"{name}.{at}", tensor) for at, tensor in attached]
        for name, tensor in inner:
            if tensor is not None and id(tensor) not in found:
                add(tensor, path, module, name, Kind.ATTRIBUTE)
    return found


def _is_tuple_of_scalars(value: object) -> bool:
    """As a convolution's sizes and strides are."""
    return type(value) is tuple and _SCALARS.issuperset(map(type, value))


def _is_recorded(tensor: torch.Tensor) -> bool:
    inner = _wrappers.leaves(tensor) if _wrappers.is_wrapper(tensor) else [tensor]
    return any(isinstance(leaf, DeferredTensor) for leaf in inner)


def _opened(tensor: torch.Tensor, slot: Slot) -> list[tuple[torch.Tensor, Slot]]:
    if not _wrappers.is_wrapper(wrapper := _wrappers.unwrap(tensor)):
        return [(tensor, slot)]
    record = record_of(slot.module)
    remembered = () if record is None else record.tensors
    was_recorded = any(name.startswith(f"{slot.attribute}.") for name in remembered)
    is_waiting = any(leaf.is_meta for leaf in _wrappers.leaves(wrapper))
    if not (was_recorded or is_waiting or slot.wrapping):
        return [(tensor, slot)]
    wrapping = slot.wrapping or Wrapping(tensor, slot.path)
    found = []
    for name, inner in _wrappers.inner_tensors(wrapper).items():
        path, attribute = join(slot.path, name), join(slot.attribute, name)
        found += _opened(inner, Slot(path, slot.module, attribute, slot.kind, wrapping))
    return found


def _nested(
    value: Any, path: str, seen: set[int], depth: int, entered: type | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in containers, and in the attributes of objects of the class `entered`."""
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    if depth == 0 or id(value) in seen or isinstance(value, _OPAQUE):
        return
    seen.add(id(value))
    if isinstance(value, dict):
        items: Any = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif type(value).__module__.startswith(FSDP):
        items = ()  # FSDP renews its own references to the shards.
    elif entered is not None and isinstance(value, entered):
        items = getattr(value, "__dict__", {}).items()
    else:
        items = ()
    for name, item in list(items):
        if type(item) not in _SCALARS and not isinstance(item, ModuleRecord):
            yield from _nested(item, f"{path}.{name}", seen, depth - 1, entered)


class Snapshot:
    """What some modules hold, so that a plan or a failure can leave them as they were."""

    def __init__(self, named: Sequence[tuple[str, Module]]) -> None:
        self._stores: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for _, module in named:
            attributes = vars(module)
            for store in (attributes, *[attributes[name] for name in _modules.MODULE_STORES]):
                self._stores.append((store, dict(store)))
            for tensor in (
                *_modules.parameters(module).values(),
                *_modules.buffers(module).values(),
            ):
                wrapper = _tensors.unwrap_dtensor(tensor)
                if _wrappers.is_wrapper(wrapper):  # A write may give it other inner tensors.
                    self._stores.append((vars(wrapper), dict(vars(wrapper))))

    def has_changed(self) -> bool:
        return any(
            store.keys() != was.keys() or any(store[name] is not was[name] for name in was)
            for store, was in self._stores
        )

    def restore(self) -> None:
        for store, was in self._stores:
            store.clear()
            store.update(was)
