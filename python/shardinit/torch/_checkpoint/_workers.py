"""Computes a file's pieces side by side, each on one thread.

Dividing each piece among threads is slower: they all wait while Python prepares the next one, and
for any thread that has lost its processor to the disk's.
"""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from shardinit import _core
from shardinit.torch._compat import _modes

Result = TypeVar("Result")

# More would mostly wait for Python's lock, and each holds a piece in memory.
_MOST_THREADS = 6


def results_in_order(tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Tasks start in order, and only a few ahead of the result that was last taken."""
    threads = min(_core.default_threads(), _MOST_THREADS)
    started: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as workers:
        for task in tasks:
            started.append(workers.submit(_on_one_thread, task))
            if len(started) > threads + 2:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def _on_one_thread(task: Callable[[], Result]) -> Result:
    with _modes.one_thread():
        return task()


class Once(Generic[Result]):
    """A task that several others need. The first to ask runs it, and any other waits for that."""

    def __init__(self, task: Callable[[], Result]) -> None:
        self._task, self._lock = task, threading.Lock()

    def __call__(self) -> Result:
        with self._lock:
            result = self._task()
            self._task = lambda: result  # This also frees what the task held.
            return result
