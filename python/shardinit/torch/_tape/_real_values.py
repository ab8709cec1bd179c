"""Lets go of the copies of real tensors on the tape, once no meta tensor needs them.

A materialized model keeps its recording, and must not keep a second copy of its weights.
"""

import weakref
from collections.abc import Iterable

from shardinit.torch._tape._steps import SMALL_BYTES, Memory, Values

_held: weakref.WeakSet[Values] = weakref.WeakSet()


def note(steps: Iterable[Values]) -> None:
    """For steps that outlast the code that recorded them."""
    _held.update(steps)


def release_all_but(needed: Iterable[Memory]) -> None:
    """The smallest stay, up to a limit for all of them together, for drawing the model again."""
    unneeded = set(_held)
    if sum(step.nbytes for step in unneeded) > SMALL_BYTES:
        unneeded -= _values_behind(needed)
    budget = SMALL_BYTES
    for step in sorted(unneeded, key=lambda step: (step.nbytes, step.time)):
        budget -= step.nbytes
        if budget < 0:
            step.release()
    _held.difference_update(unneeded)


def _values_behind(memories: Iterable[Memory]) -> set[Values]:
    seen = set(memories)
    pending, found = list(seen), set()
    while pending:
        for step, _ in pending.pop().writes:
            if isinstance(step, Values):
                found.add(step)
            sources = {view.memory for view in step.reads} - seen
            seen |= sources
            pending += sources
    return found
