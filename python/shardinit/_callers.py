"""Who has called us, read off this thread's stack."""

import itertools
import sys
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """From the function that iterates, outward."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_inside(package: str, function_name: str, within: int | None = None) -> bool:
    """Whether that package's function runs, at most `within` calls above the one that asks."""
    frame: FrameType | None = sys._getframe(1)
    for _ in itertools.count() if within is None else range(within + 1):
        if frame is None:
            break
        if frame.f_code.co_name == function_name and package_of(frame) == package:
            return True
        frame = frame.f_back
    return False


def first_outside(*packages: str) -> tuple[int, FrameType | None]:
    """The nearest frame that is in none of these packages, and its `stacklevel` for the asker."""
    level = 0
    for frame in frames():
        if package_of(frame) not in packages:
            return level, frame
        level += 1
    return level, None
