"""Where a model keeps its tensors, and what its modules remember of a recording."""

import enum
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from shardinit.torch import _compat
from shardinit.torch._record._watch import Binding, Recording

RECORD = "_shardinit"
"""A module's attribute: its `ModuleRecord`, or None once it has been materialized."""

_DEEPEST = 5
_NOT_ATTRIBUTES = _compat.MODULE_FIELDS | {RECORD}
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_SCALARS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device})


@dataclass(eq=False, slots=True)
class ModuleRecord:
    """Sharding replaces a module's tensor objects, but keeps the module and their names in it."""

    recording: Recording
    path: str
    bindings: dict[str, Binding] = field(default_factory=dict)
    was_seen: bool = True  # as it was constructed
    has_nested: bool = False  # Some recorded tensor lies inside a list or another object.


def record_of(module: Module) -> ModuleRecord | None:
    record: ModuleRecord | None = vars(module).get(RECORD)
    return record


class Kind(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    ATTRIBUTE = enum.auto()


class Slot(NamedTuple):
    path: str  # of the tensor
    module: Module
    attribute: str  # with dots, for a tensor inside an attribute
    kind: Kind

    @property
    def store(self) -> dict[str, Any]:
        if self.kind is Kind.ATTRIBUTE:
            return vars(self.module)
        getter = _compat.parameters if self.kind is Kind.PARAMETER else _compat.buffers
        return getter(self.module)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def child_path(path: str, name: str) -> str:
    """A wrapper is no part of a name, since it must not change the weights."""
    return path if name in _compat.WRAPPER_ATTRIBUTES else join(path, name)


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
        for name, child in reversed(_compat.children(module).items()):
            if child is not None and (not only_wrappers or name in _compat.WRAPPER_ATTRIBUTES):
                pending.append((child_path(path, name), child))
    return found


def with_ancestors(named: Sequence[tuple[str, Module]], chosen: set[Module]) -> set[Module]:
    found = set(chosen)
    for _, module in reversed(named if chosen else ()):
        if not found.isdisjoint(_compat.children(module).values()):
            found.add(module)
    return found


def tensors(
    named: Sequence[tuple[str, Module]], search_all: bool = False
) -> dict[int, tuple[torch.Tensor, list[Slot]]]:
    """By id, each tensor and the slots that hold it: parameters, then buffers, then attributes."""
    found: dict[int, tuple[torch.Tensor, list[Slot]]] = {}

    def add(tensor: torch.Tensor, path: str, module: Module, name: str, kind: Kind) -> None:
        slots = found.setdefault(id(tensor), (tensor, []))[1]
        slots.append(Slot(join(path, name), module, name, kind))

    for kind, store in ((Kind.PARAMETER, _compat.parameters), (Kind.BUFFER, _compat.buffers)):
        for path, module in named:
            for name, tensor in store(module).items():
                if tensor is not None:
                    add(tensor, path, module, name, kind)

    seen = {id(module) for _, module in named}
    for path, module in named:
        record, attributes = record_of(module), vars(module)
        for name in sorted(attributes.keys() - _NOT_ATTRIBUTES):
            value = attributes[name]
            if isinstance(value, torch.Tensor):
                add(value, path, module, name, Kind.ATTRIBUTE)
            elif type(value) not in _SCALARS and (
                search_all or record is None or record.has_nested
            ):
                enters_objects = search_all or record is not None
                for inner, tensor in _nested(value, name, seen, _DEEPEST, enters_objects):
                    is_wanted = tensor.is_meta if record is None else inner in record.bindings
                    if id(tensor) not in found and (search_all or is_wanted):
                        add(tensor, path, module, inner, Kind.ATTRIBUTE)
    return found


def _nested(
    value: Any, path: str, seen: set[int], depth: int, enters_objects: bool
) -> Iterator[tuple[str, torch.Tensor]]:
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
    else:
        items = getattr(value, "__dict__", {}).items() if enters_objects else ()
    for name, each in list(items):
        if type(each) not in _SCALARS and not isinstance(each, ModuleRecord):
            yield from _nested(each, f"{path}.{name}", seen, depth - 1, enters_objects)


class Snapshot:
    """What some modules hold, so that a plan or a failure can leave them as they were."""

    def __init__(self, named: Sequence[tuple[str, Module]]) -> None:
        self._stores: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for _, module in named:
            attributes = vars(module)
            for store in (attributes, *[attributes[name] for name in _compat.MODULE_STORES]):
                self._stores.append((store, dict(store)))

    def has_changed(self) -> bool:
        return any(
            store.keys() != was.keys() or any(store[name] is not was[name] for name in was)
            for store, was in self._stores
        )

    def restore(self) -> None:
        for store, was in self._stores:
            store.clear()
            store.update(was)
