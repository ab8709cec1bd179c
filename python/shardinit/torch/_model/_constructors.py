"""Reads a module's constructors for signs that they set the values of tensors."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from shardinit.torch import _compat

# We run these ourselves.
_RESETS = frozenset(_compat.RESET_METHODS)
_RUN_BY_US = _RESETS | {"post_init"}

_WRITES = frozenset({"apply", "data", "no_grad", "load_state_dict", "deepcopy"})
_WEIGHTS = frozenset({"weight", "bias", "data"})
_INIT_WORDS = frozenset({"init", "initialize", "initializer"})
_EMPTIES = frozenset({"empty", "empty_like", "empty_strided", "Tensor", "FloatTensor", "nn"})
_DEEPEST_CALL = 4


def package_of(thing: Any) -> str:
    return str(thing.__module__ or "").partition(".")[0]


@functools.cache
def may_initialize(kind: Any, has_scheme: bool) -> bool:
    """With `has_scheme` only a write counts, since a scheme gives each new parameter its values."""
    reader = _Reader(kind, has_scheme)
    constructors = [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    return any(reader.finds_a_sign(each, _DEEPEST_CALL) for each in constructors)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _closure(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    return values


def _is_write(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_in_place or name in _WRITES


class _Reader:
    def __init__(self, kind: type, has_scheme: bool) -> None:
        self._kind, self._has_scheme = kind, has_scheme
        self._seen: set[Any] = set()

    def finds_a_sign(self, function: Any, depth: int) -> bool:
        """In a function, or in one that it names."""
        if isinstance(function, staticmethod | classmethod | types.MethodType):
            function = function.__func__
        if isinstance(function, types.FunctionType):
            function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType) or package_of(function) == "torch":
            return False
        if function in self._seen:
            return False
        self._seen.add(function)

        closure = _closure(function)
        on_self = has_values = False
        loaded: Any = None  # what the last instruction put on the stack, if we can tell
        for instruction in _instructions(function.__code__):
            operation, name = instruction.opname, instruction.argval
            if isinstance(name, tuple) and "FAST" in operation:
                name = name[-1]
            if operation == "STORE_ATTR" and name in _WEIGHTS and not on_self:
                return True
            if "LOAD" not in operation or "CONST" in operation or not isinstance(name, str):
                on_self, loaded = False, None
                continue

            owner, is_attribute = loaded, "ATTR" in operation or "METHOD" in operation
            if not is_attribute:
                loaded = closure.get(name, function.__globals__.get(name))
            elif isinstance(owner, types.ModuleType):
                loaded = vars(owner).get(name)
            else:
                loaded = inspect.getattr_static(self._kind, name, None)
            on_self = name == "self"

            if name in _RUN_BY_US:
                has_values &= name not in _RESETS
                continue
            if (is_attribute or "GLOBAL" in operation) and _is_write(name):
                return True
            if depth and self.finds_a_sign(loaded, depth - 1):
                return True
            if self._has_scheme or name.startswith("__"):
                continue
            if loaded is None and not _INIT_WORDS.isdisjoint(name.split("_")):
                return True  # a callback, or another object's method, which we cannot follow
            is_torchs = isinstance(owner, types.ModuleType) and owner.__name__ == "torch"
            has_values |= is_attribute and is_torchs and name not in _EMPTIES and callable(loaded)
        return has_values and "Parameter" in function.__code__.co_names
