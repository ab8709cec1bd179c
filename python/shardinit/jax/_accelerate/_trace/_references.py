"""Finds objects wherever a Python program keeps them, and puts others in their place.

A model need not be a pytree, and a function may store its arrays anywhere: Keras, penzai and NNX
all keep them in attributes of objects whose identity matters.
"""

import collections
import contextlib
import functools
import gc
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np

_ATOMS = (str, bytes, int, float, type(None))
_SHARED = (type, types.ModuleType, types.CodeType, types.FrameType, types.TracebackType)
_CACHED_FUNCTION = type(functools.lru_cache(len))

_Item = TypeVar("_Item")
_Store = Callable[[object], object]


def reachable(*roots: object, into_caches: bool = True) -> list[object]:
    """The objects that the roots hold, short of modules, classes and the insides of arrays."""
    skipped = _ATOMS + _SHARED + (() if into_caches else (_CACHED_FUNCTION,))
    found: dict[int, object] = {}
    stack = list(roots)
    while stack:
        item = stack.pop()
        kind = type(item)  # isinstance would ask a proxy for its __class__.
        if issubclass(kind, skipped) or id(item) in found:
            continue
        found[id(item)] = item
        stack += contents(item)
    return list(found.values())


def contents(item: Any) -> list[object]:
    if type(item) is types.FunctionType:
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
    if issubclass(type(item), np.ndarray):
        return list(item.flat) if item.dtype == object else []
    return [] if is_array(item) else gc.get_referents(item)


def is_array(item: object) -> TypeGuard[jax.Array]:
    return issubclass(type(item), jax.Array | jax.core.Tracer)


def is_tracer(item: object) -> bool:
    return issubclass(type(item), jax.core.Tracer)


def holders(objects: Sequence[object]) -> list[object]:
    """All objects in the process that hold these, at once or within tuples. This is slow."""
    found: dict[int, object] = {}
    while objects:
        new = [each for each in gc.get_referrers(*objects) if id(each) not in found]
        new = [each for each in new if each is not objects]
        found.update((id(each), each) for each in new)
        objects = [each for each in new if issubclass(type(each), tuple)]
    # The interpreter caches a class's attributes, so they must change through the class.
    namespaces = [each for each in found.values() if type(each) is dict and "__module__" in each]
    for owner in gc.get_referrers(*namespaces) if namespaces else ():
        if issubclass(type(owner), type):
            found.update((id(each), owner) for each in gc.get_referents(owner) if id(each) in found)
    return list(found.values())


def substitute(
    containers: Iterable[object], kind: type[_Item], new: Callable[[_Item], object]
) -> None:
    """In each container that can change, puts `new(x)` for every `x` of this kind.

    A tuple that holds one is rebuilt. Attributes are set past `__setattr__`, since the object is to
    be as if it had been given the new value in the first place.
    """
    tuples: dict[int, tuple[object, object]] = {}

    def swapped(item: Any) -> object:
        if type(item) is kind:
            return new(item)
        if not issubclass(type(item), tuple):
            return item
        if id(item) not in tuples:
            tuples[id(item)] = item, _rebuilt(item, swapped)
        return tuples[id(item)][1]

    for container in containers:
        for value, store in _places(container):
            if (replacement := swapped(value)) is not value:
                store(replacement)


def _rebuilt(old: tuple[object, ...], swapped: Callable[[object], object]) -> tuple[object, ...]:
    items = [swapped(item) for item in tuple.__iter__(old)]
    if all(a is b for a, b in zip(items, tuple.__iter__(old), strict=True)):
        return old
    rebuilt = tuple.__new__(type(old), items)
    if hasattr(old, "__dict__"):
        rebuilt.__dict__ = old.__dict__
    return rebuilt


def _places(container: Any) -> list[tuple[object, _Store]]:
    """Each value that a container holds, with a function that stores another there."""
    kind, partial = type(container), functools.partial
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # It is empty.
            return [(container.cell_contents, partial(setattr, container, "cell_contents"))]
        return []
    if issubclass(kind, functools.partial):
        *_, (fn, _, keywords, attributes) = container.__reduce__()
        return [
            (container.args, lambda args: container.__setstate__((fn, args, keywords, attributes)))
        ]
    if issubclass(kind, np.ndarray):
        items = enumerate(container.flat) if container.dtype == object else ()
        return [(item, partial(container.flat.__setitem__, i)) for i, item in items]
    if issubclass(kind, type):
        names = list(vars(container).items())
        return [(item, partial(type.__setattr__, container, name)) for name, item in names]
    if is_array(container) or issubclass(kind, _SHARED):
        return []

    places: list[tuple[object, _Store]] = []
    if issubclass(kind, dict):
        entries = list(dict.items(container))  # in one step, as another thread may add to it
        places += [(item, partial(dict.__setitem__, container, key)) for key, item in entries]
    for base in (list, collections.deque):
        if issubclass(kind, base):
            items = enumerate(list(base.__iter__(container)))
            places += [(item, partial(base.__setitem__, container, i)) for i, item in items]
    if kind is types.FunctionType:
        places.append((container.__defaults__, partial(setattr, container, "__defaults__")))
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):  # It is unset.
            places.append((slot.__get__(container), partial(slot.__set__, container)))
    with contextlib.suppress(AttributeError, TypeError):
        places += _places(object.__getattribute__(container, "__dict__"))
    return places


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    classes = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for base in classes for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]
