"""A stretch of code whose every operation is recorded: `build`, or a model's initializers."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from shardinit.torch._compat import _modes
from shardinit.torch._record import _device_functions, _hooks
from shardinit.torch._record._function_mode import FunctionMode
from shardinit.torch._record._operator_mode import OperatorMode
from shardinit.torch._record._places import CPU
from shardinit.torch._record._published import published
from shardinit.torch._record._randomness import OutsideNumbers, Reseeding
from shardinit.torch._record._storages import Storages
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._record._write_counts import Writes
from shardinit.torch._tape import _steps
from shardinit.torch._tape._faults import Doubt
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys

Result = TypeVar("Result")

_ASKED_FOR_META = Doubt(
    "was made on the meta device by the model's own code, and a constructor that sees this may "
    "skip its initialization: remove that request, since deferred allocates nothing anyway"
)


def is_recording() -> bool:
    return _modes.thread.session is not None


@contextlib.contextmanager
def ignore_generators() -> Iterator[None]:
    """Inside `build` or `init_fn`: draws follow the key, whatever the code does with generators.

    A draw with a CPU generator otherwise has that generator's numbers, and each rank computes all
    of it. A draw with a GPU's generator is an error, and so is one after `torch.manual_seed`,
    `fork_rng` or `set_rng_state`. Use this for code that does these only so that all ranks agree.
    In `init_fn`, a draw straight into a parameter ignores its `generator=` even without this.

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
    operators = _modes.thread.session.operators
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
    state, outer_error = _modes.ThreadState(), sys.exception()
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
        self.on_attach: Callable[[torch.nn.Module], None] = lambda module: None
        """Called with a module whenever the code has put something in it."""
        self.outside_numbers, self.reseeding = OutsideNumbers(), Reseeding()
        self.storages.watch = self.outside_numbers.watch
        self.operators.watch_draw = self.reseeding.watch

    @contextlib.contextmanager
    def recording(self, device: torch.device) -> Iterator[None]:
        """Records this thread, with `device` as the default."""
        is_default = (_modes.default_device() or CPU) == device
        default = contextlib.nullcontext() if is_default else device
        _device_functions.handle_all_devices()
        try:
            _hooks.while_deferred.hold(self)
            _hooks.while_recording.hold(self)
            _modes.thread.session, _modes.thread.fans = self, None
            with _modes.NotFollowing(), default, self.functions, self.operators:
                self.functions.default_at_start = _modes.default_device()
                yield
        finally:
            _modes.thread.session = _modes.thread.fans = None
            _hooks.while_recording.release(self)
            with _modes.without_modes():
                self.storages.close()

    def close(self) -> None:
        """Takes the hooks out again, unless a model is still deferred."""
        _hooks.while_recording.release(self)
        _hooks.while_deferred.release(self)

    def was_bypassed(self, tensor: torch.Tensor) -> bool:
        """Whether something that the modes did not see, such as another thread, has written it."""
        is_unmet = isinstance(tensor, DeferredTensor) and id(tensor) not in self.storages.checked
        memory = self.storages.find(tensor)
        if memory is None or (is_unmet and memory in self.storages.inherited):
            return False
        is_taken_over = published.get(tensor.untyped_storage(), memory) is not memory
        return is_taken_over or not Writes.of(memory).explain(tensor)

    def is_from_another_thread(self, real: torch.Tensor) -> bool:
        """Whether it is of a layer that was constructed meanwhile, with PyTorch's own generator."""
        storage = real.untyped_storage() if real.layout == torch.strided else None
        return getattr(storage, _hooks.ATTACHED_AT, -1) > self.start

    def add_late_doubts(self, recipes: Sequence[Recipe]) -> None:
        """Marks the steps that can be judged only once the model's tensors are known."""
        self.reseeding.settle(recipes)
        for memory in self.functions.asked_for_meta:
            for step, _ in memory.writes:
                step.doubt = _ASKED_FOR_META
