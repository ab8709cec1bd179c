"""Lets go of the copies of real tensors on the tape, once no meta tensor needs them.

A materialized model keeps its recording, and must not keep a second copy of its weights.
"""

import weakref
from collections.abc import Callable, Iterable

from shardinit.torch._compat._process import Lock
from shardinit.torch._tape._steps import SMALL_BYTES, Memory, Values, steps_behind

_held: weakref.WeakSet[Values] = weakref.WeakSet()
_lock = Lock()


def note(steps: Iterable[Values]) -> None:
    """For steps that outlast the code that recorded them."""
    _lock.run(lambda: _held.update(steps))


def release(materialized: Iterable[Memory], needed: Callable[[], Iterable[Memory]]) -> None:
    """The smallest stay, up to a limit for all of them together, for drawing the model again.

    Finding what is `needed` takes a look at every deferred model, so that is done only where the
    materialized tensors have more than the limit behind them.
    """
    if _held:
        _lock.run(lambda: _release(materialized, needed))


def _release(materialized: Iterable[Memory], needed: Callable[[], Iterable[Memory]]) -> None:
    behind = steps_behind(materialized)
    unneeded = {step for step in behind if isinstance(step, Values) and step in _held}
    if sum(step.nbytes for step in unneeded) > SMALL_BYTES:
        unneeded = set(_held).difference(steps_behind(needed()))
    budget = SMALL_BYTES
    for step in sorted(unneeded, key=lambda step: (step.nbytes, step.time)):
        budget -= step.nbytes
        if budget < 0:
            step.release()
    _held.difference_update(unneeded)
