"""A stretch of code whose every operation is recorded: `build`, or a model's initializers."""

import contextlib
import random
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from shardinit import _rules
from shardinit._warnings import LostWriteWarning, Note, RandomSourceWarning
from shardinit.torch import _compat
from shardinit.torch._record import _device_functions, _init_hooks
from shardinit.torch._record._function_mode import FunctionMode
from shardinit.torch._record._operator_mode import OperatorMode
from shardinit.torch._record._places import CPU
from shardinit.torch._record._recorded import Recorded
from shardinit.torch._record._storages import Storages
from shardinit.torch._tape import _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Step

Result = TypeVar("Result")
NamedRecipes = Sequence[tuple[str, Recipe]]


def is_recording() -> bool:
    return _compat.thread.session is not None


@contextlib.contextmanager
def ignore_generators() -> Iterator[None]:
    """Inside `build` or `init_fn`: draws follow the key, even if they name a `generator=`.

    A draw with a CPU generator otherwise has that generator's numbers, and each rank computes all
    of it. Use this for code that brings a generator only so that all ranks agree. In `init_fn`, a
    draw straight into a parameter follows the key even without this.

    Raises:
        RuntimeError: Nothing is being recorded.

    Examples:
        >>> from shardinit.torch import deferred, materialize
        >>> def build():
        ...     layer = torch.nn.Linear(4, 2)
        ...     with ignore_generators():
        ...         torch.nn.init.normal_(layer.weight, generator=torch.Generator())
        ...     return layer
        >>> torch.equal(*(materialize(deferred(build), key).weight for key in (1, 2)))
        False
    """
    if not is_recording():
        raise RuntimeError(
            "ignore_generators has no effect here: use it inside the function that deferred "
            "calls, or inside an init_fn"
        )
    operators = _compat.thread.session.operators
    before, operators.ignores_generators = operators.ignores_generators, True
    try:
        yield
    finally:
        operators.ignores_generators = before


def then_always(work: Callable[[], Result], finish: Callable[[], None]) -> Result:
    """Does `work` and then `finish`, and leaves PyTorch as it was if either fails.

    Ctrl-C may come anywhere, even in a `finally` or an `__exit__`. So `finish` must bear being
    called again.
    """
    state, outer_error = _compat.ThreadState(), sys.exception()
    try:
        result = work()
        finish()
        return result
    except BaseException as error:
        # An interrupt inside one of PyTorch's context managers makes the next one fail too.
        interrupt: BaseException | None = error
        while interrupt is not None and not isinstance(interrupt, KeyboardInterrupt):
            interrupt = interrupt.__context__
        if interrupt is outer_error:
            interrupt = None
        if interrupt is not None:
            # A context manager that was left open would otherwise restore its state much later.
            traceback.clear_frames(interrupt.__traceback__)
            traceback.clear_frames(error.__traceback__)
        state.restore()
        finish()
        if interrupt is not None and interrupt is not error:
            raise KeyboardInterrupt from error
        raise


def _host_generators() -> dict[str, object]:
    _, words, *position = np.random.get_state()
    return {"NumPy's": (np.asarray(words).tobytes(), position), "Python's": random.getstate()}


def reaching(recipes: NamedRecipes, steps: Container[Step]) -> list[str]:
    """The names of the tensors that depend on any of these steps."""
    if not steps:
        return []
    return [name for name, recipe in recipes if any(step in steps for step in recipe.steps)]


class Session:
    """The modes that record, and what they learn.

    Args:
        look: Gives keys to a recipe whose values are needed before the session ends.
        is_dry: Whether writes to real tensors that are not on the tape are dropped.
    """

    def __init__(self, look: Callable[[Recipe], Keys], is_dry: bool = False) -> None:
        self.storages = Storages(look, is_dry)
        self.operators = OperatorMode(self.storages)
        self.functions = FunctionMode(self.operators)
        self.start = _steps.now()
        self._host_generators_used: list[str] = []

    @contextlib.contextmanager
    def recording(self, device: torch.device) -> Iterator[None]:
        """Records this thread, with `device` as the default."""
        before = _host_generators()
        is_default = (_compat.default_device() or CPU) == device
        default = contextlib.nullcontext() if is_default else device
        _device_functions.handle_all_devices()
        _compat.thread.session = self
        try:
            with (
                _init_hooks.installed(),
                _compat.NotFollowing(),
                default,
                self.functions,
                self.operators,
            ):
                self.functions.default_at_start = _compat.default_device()
                yield
        finally:
            _compat.thread.session = None
            with _compat.without_modes():
                self.storages.close()
        after = _host_generators()
        self._host_generators_used = [name for name in before if before[name] != after[name]]

    def unseen_writes(self, named: Sequence[tuple[str, torch.Tensor]]) -> list[Note]:
        """About tensors that autograd has counted more writes to than we have recorded."""
        names = [
            name
            for name, tensor in named
            if not isinstance(tensor, Recorded)
            and (memory := self.storages.find(tensor)) is not None
            and _compat.version(tensor) > memory.expected_version
        ]
        text = (
            f"something wrote {_rules.listed(names)} where the recording could not see it, such as "
            "another thread, and that write is lost: initialize the model on the calling thread"
        )
        return [Note(LostWriteWarning, text)] if names else []

    def notes_on_randomness(self, recipes: NamedRecipes) -> Iterator[Note]:
        if used := self._host_generators_used:
            yield Note(
                RandomSourceWarning,
                f"the model's code drew from {' and '.join(used)} global generator, which the key "
                "does not control: seed it alike on every rank, or the ranks may get different "
                "weights",
            )
        if names := reaching(recipes, self.operators.with_gpu_generator):
            yield Note(
                RandomSourceWarning,
                f"the GPU generator that the model's code drew {_rules.listed(names)} with is "
                "ignored, and the key decides the values: pass a CPU generator if its very numbers "
                "matter",
            )
        if names := reaching(recipes, self.operators.after_reseeding):
            yield Note(
                RandomSourceWarning,
                "the model's code called torch.manual_seed before it drew "
                f"{_rules.listed(names, 5)}, but only the key and the names decide the values. If "
                "that seed differs from rank to rank, give each rank's part a prefix or a key of "
                "its own in materialize; otherwise, move the call out",
            )
