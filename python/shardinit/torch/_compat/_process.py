"""Changes that reach beyond one call, each of which is undone again."""

import functools
import gc
import inspect
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")


class Change(Protocol):
    def apply(self) -> None: ...
    def undo(self) -> None: ...


class Lock:
    """A reentrant lock that Ctrl-C cannot leave held, as it can by skipping the end of a `with`."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()

    def run(self, work: Callable[[], Result]) -> Result:
        was_held = self._lock._is_owned()
        try:
            with self._lock:
                return work()
        finally:
            while not was_held and self._lock._is_owned():
                self._lock.release()


class ProcessWide:
    """Changes that are in force while any thread holds them, or they are still needed.

    After Ctrl-C, calling `release` again completes it.
    """

    def __init__(self, *changes: Change, is_still_needed: Callable[[], bool] = bool) -> None:
        self._changes, self._is_still_needed = changes, is_still_needed
        self._lock, self._applied = Lock(), 0
        self.holders: set[Hashable] = set()

    def hold(self, holder: Hashable) -> None:
        self._lock.run(lambda: self._hold(holder))

    def release(self, holder: Hashable) -> None:
        self._lock.run(lambda: self._release(holder))

    def _hold(self, holder: Hashable) -> None:
        self.holders.add(holder)
        for change in self._changes[self._applied :]:
            self._applied += 1
            change.apply()

    def _release(self, holder: Hashable) -> None:
        self.holders.discard(holder)
        if not self.holders and not self._is_still_needed():
            for change in reversed(self._changes[: self._applied]):
                change.undo()
            self._applied = 0


class _CollectorPause:
    _was_enabled = False

    def apply(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def undo(self) -> None:
        if self._was_enabled:
            gc.enable()


paused_collector = ProcessWide(_CollectorPause())
"""We make a few lasting objects for each tensor, and Python would answer by searching its whole
heap for garbage, again and again."""


class _CollectorSlowdown:
    _YOUNG_OBJECTS = 50_000
    _before: int | None = None

    def apply(self) -> None:
        if 0 < (before := gc.get_threshold()[0]) < self._YOUNG_OBJECTS:
            self._before = before
            gc.set_threshold(self._YOUNG_OBJECTS)

    def undo(self) -> None:
        if self._before is not None and gc.get_threshold()[0] == self._YOUNG_OBJECTS:
            gc.set_threshold(self._before)
        self._before = None


slower_collector = _CollectorSlowdown()
"""The same for the user's code, which may run for long and leave garbage."""


def _call_hook(*args: Any, _hook: Callable[..., Any], **kwargs: Any) -> Any:
    return _hook(*args, **kwargs)


class Redirect:
    """Has a function call `hook(original, ...)`. Only its body changes, so this reaches code that
    has imported it by name, and it can still be pickled."""

    def __init__(self, function: Any, hook: Callable[..., Any]) -> None:
        self._function = function = inspect.unwrap(function)
        self._original = types.FunctionType(
            function.__code__, function.__globals__, argdefs=function.__defaults__
        )
        self._original.__kwdefaults__ = function.__kwdefaults__
        self._original.__annotations__ = function.__annotations__
        self._hook = functools.partial(hook, self._original)

    def apply(self) -> None:
        self._function.__wrapped__ = self._original  # for its signature
        self._function.__kwdefaults__ = (self._original.__kwdefaults__ or {}) | {
            "_hook": self._hook
        }
        self._function.__code__ = _call_hook.__code__

    def undo(self) -> None:
        self._function.__code__ = self._original.__code__
        self._function.__kwdefaults__ = self._original.__kwdefaults__
        vars(self._function).pop("__wrapped__", None)


class Override:
    """Gives a class another attribute."""

    def __init__(self, owner: type, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._original = vars(owner).get(name)  # None if it is inherited

    def apply(self) -> None:
        setattr(self._owner, self._name, self._value)

    def undo(self) -> None:
        if self._original is not None:
            setattr(self._owner, self._name, self._original)
        elif self._name in vars(self._owner):
            delattr(self._owner, self._name)
