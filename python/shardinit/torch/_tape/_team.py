"""Runs tasks on threads that each use PyTorch alone, so that their number decides no bits."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable

import torch

from shardinit.torch._compat import _modes


def run(tasks: Iterable[Callable[[], object]]) -> None:
    """On as many threads as PyTorch may use here, this one among them. After an error or Ctrl-C no
    further task begins. The other threads have ended when this returns."""
    pending = collections.deque(tasks)
    errors: list[BaseException] = []

    def work() -> None:
        with _modes.one_thread():
            while task := _next_of(pending):
                task()

    def assist(is_inference: bool) -> None:
        try:
            with torch.inference_mode(is_inference), _modes.without_modes():
                work()
        except BaseException as error:
            pending.clear()
            errors.append(error)

    assistants = []
    try:
        for _ in range(min(torch.get_num_threads(), len(pending)) - 1):
            assistant = threading.Thread(target=assist, args=[torch.is_inference_mode_enabled()])
            assistant.start()
            assistants.append(assistant)
        work()
    finally:
        pending.clear()
        for assistant in assistants:
            assistant.join()
    if errors:
        raise errors[0]


def _next_of(pending: collections.deque[Callable[[], object]]) -> Callable[[], object] | None:
    with contextlib.suppress(IndexError):
        return pending.popleft()
    return None
