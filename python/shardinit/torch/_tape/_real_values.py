"""Lets go of the copies of real tensors on the tape, once no meta tensor needs them.

A materialized model keeps its recording, and must not keep a second copy of its weights.
"""

import threading
import weakref
from collections.abc import Callable, Iterable

from shardinit.torch._tape._steps import SMALL_BYTES, Memory, Values, steps_behind

_held: weakref.WeakSet[Values] = weakref.WeakSet()
_lock = threading.RLock()


def note(steps: Iterable[Values]) -> None:
    """For steps that outlast the code that recorded them."""
    with _lock:
        _held.update(steps)


def release_all_but(needed: Callable[[], Iterable[Memory]]) -> None:
    """The smallest stay, up to a limit for all of them together, for drawing the model again."""
    with _lock:
        unneeded = set(_held)
        if sum(step.nbytes for step in unneeded) > SMALL_BYTES:
            unneeded.difference_update(steps_behind(needed()))
        budget = SMALL_BYTES
        for step in sorted(unneeded, key=lambda step: (step.nbytes, step.time)):
            budget -= step.nbytes
            if budget < 0:
                step.release()
        _held.difference_update(unneeded)
