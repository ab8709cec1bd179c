"""Checks and times one library. It has a process of its own, since a bad kernel may end it."""

import faulthandler
import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from shardinit._check.findings import MismatchError, Result, Speed, Verdict
from shardinit._check.library import CPU, OURS, ZEROING, Library

# Both are larger than most caches. A GPU is called several times for each wait.
_TIMED_ELEMENTS_ON_CPU = 2**23
_TIMED_ELEMENTS_ON_GPU = 2**27
_CALLS_ON_GPU = 5
_ROUNDS = 3


@dataclass(frozen=True)
class Starting:
    """Tells the parent what to blame if nothing more comes."""

    device: str
    check: str


Message = Starting | Result | Speed


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, MismatchError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())


def _rate(library: Library, device: str, write: Callable[[], object], elements: int) -> float:
    calls = 1 if device == CPU else _CALLS_ON_GPU
    start = time.perf_counter_ns()
    for _ in range(calls - 1):
        write()
    library.wait(device, write())
    return calls * elements / (time.perf_counter_ns() - start)


def _time(name: str, library: Library, device: str, elements: int | None) -> Iterator[Message]:
    """The contenders take turns, so that the machine's noise falls on all of them alike."""
    if elements is None:
        elements = _TIMED_ELEMENTS_ON_CPU if device == CPU else _TIMED_ELEMENTS_ON_GPU
    try:
        contenders = library.contenders(device, elements)
        _rate(library, device, contenders[ZEROING], elements)
    except Exception as error:  # A GPU that another job has filled is no fault of ours.
        yield Result(name, device, "timing", Verdict.SKIPPED, _describe(error))
        return

    rates: dict[tuple[str, str], list[float]] = {case: [] for case in contenders}
    for _ in range(1 + _ROUNDS):
        for who, work in list(rates):
            try:
                rates[who, work].append(_rate(library, device, contenders[who, work], elements))
            except Exception as error:
                verdict = Verdict.FAILED if who in OURS.values() else Verdict.SKIPPED
                yield Result(name, device, "timing", verdict, f"{who} {work}: {_describe(error)}")
                del rates[who, work]
    for case, found in rates.items():
        # The first round compiles, and touches the memory.
        yield Speed(name, device, *case, statistics.median(found[1:]))


def _messages(name: str, timed_elements: int | None) -> Iterator[Message]:
    try:
        library: Library = importlib.import_module(f"shardinit._check.with_{name}").Checker()
        devices = library.devices()
    except Exception as error:
        yield Result(name, "", "start", Verdict.FAILED, _describe(error))
        return
    found = [f"{device} is {model}" for device, model in devices.items() if model]
    verdict = Verdict.OK if devices else Verdict.SKIPPED
    found += [] if devices else ["it finds no CPU or CUDA device"]
    yield Result(name, "", "start", verdict, "; ".join([f"version {library.version}", *found]))

    failed = set()
    for device in devices:
        for title, check in library.checks(device).items():
            yield Starting(device, title)
            try:
                yield Result(name, device, title, Verdict.OK, check())
            except Exception as error:  # One failure must not hide the others.
                failed.add(device)
                yield Result(name, device, title, Verdict.FAILED, _describe(error))

    if timed_elements == 0:
        return
    # A machine's GPUs are nearly always alike, so one of each model is timed.
    first_of_model = {model: device for device, model in reversed(devices.items())}
    for device in sorted(set(first_of_model.values()) - failed):
        yield Starting(device, "timing")
        yield from _time(name, library, device, timed_elements)


def work(name: str, timed_elements: int | None, parent: Connection) -> None:
    """Sends each message, and then None."""
    faulthandler.enable()
    # JAX would otherwise take most of every GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for message in _messages(name, timed_elements):
        parent.send(message)
    parent.send(None)
