"""From the tensors that recorded code handles to views on the tape, and back to real values."""

import gc
import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardinit import _rules
from shardinit.torch import _compat
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._tape import _replay, _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Memory, Step, Unknown, Values, View

CPU, META = torch.device("cpu"), torch.device("meta")

_NOT_RECORDED = (
    "depends on a meta tensor whose values were never recorded: build all of the model inside "
    "one deferred call"
)

# A stray tensor this small is cheaper to compute than to prove dead.
_SMALL_BYTES = 2**20


def unseen_writes(names: Sequence[str]) -> list[str]:
    """A warning for tensors that autograd has counted more writes to than we have recorded."""
    if not names:
        return []
    return [
        f"something wrote {_rules.listed(names)} where the recording could not see it, such as "
        "another thread, and that write is lost: initialize the model on the calling thread"
    ]


def is_small_constant(recipe: Recipe) -> bool:
    view = recipe.view
    return view.layout.count * view.dtype.itemsize <= _SMALL_BYTES and not recipe.random


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _all_of(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    shape, strides, offset = layout_of(like)
    return _all_of(storage, like.dtype).as_strided(shape, strides, offset)


def _values_step(view: View, values: torch.Tensor) -> Values:
    return Values(view, [(values, row_major(view.layout.shape))])


class _Mirror(NamedTuple):
    """A memory's bytes, lent to code that the recording cannot follow, such as NumPy's."""

    view: View
    lent: np.ndarray[tuple[int], np.dtype[np.uint8]]
    agreed: np.ndarray[tuple[int], np.dtype[np.uint8]]  # what the tape has
    loans: list[weakref.ref[object]]


class Storages:
    """Knows each storage that recorded code has met. Call it with PyTorch's hooks off.

    Args:
        look: Gives keys to a recipe whose values are needed before the recording ends.
        is_dry: Whether writes to real tensors that are not on the tape are dropped.
    """

    def __init__(self, look: Callable[[Recipe], Keys], is_dry: bool = False) -> None:
        self._look, self._is_dry = look, is_dry
        self._memories: weakref.WeakKeyDictionary[object, Memory] = weakref.WeakKeyDictionary()
        self._mirrors: dict[Memory, _Mirror] = {}
        # `set_` cannot give a meta tensor a real storage, so a meta one stands for that.
        self._proxied: dict[torch.UntypedStorage, tuple[torch.UntypedStorage, torch.dtype]] = {}
        self._outside: dict[Memory, torch.Tensor] = {}
        self.given: set[Memory] = set()
        """Those that were there before the recording began."""
        self.borrowed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """Real memory that the code itself has made tensors on, such as a NumPy array's."""
        self.before_use: dict[Memory, Callable[[bool], None]] = {}
        """Called with whether the use is a write."""
        self.on_outside_write: Callable[[torch.Tensor, Recipe], None] = lambda tensor, recipe: None

    def find(self, tensor: torch.Tensor) -> Memory | None:
        if tensor.layout != torch.strided:
            return None
        return self._memories.get(tensor.untyped_storage())

    def add(self, tensor: torch.Tensor, device: torch.device) -> View:
        """A tensor's view. If it is the first on its storage, nothing has written that."""
        storage = tensor.untyped_storage()
        if (memory := self._memories.get(storage)) is not None:
            return self._view_in(memory, tensor)
        layout = layout_of(tensor)
        memory = self._memories[storage] = Memory(tensor.dtype, layout, device)
        return View(memory, tensor.dtype, layout)

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """A meta tensor with these values, which nobody may change afterwards."""
        tensor = torch.empty_like(values, device=META)
        _steps.append(_values_step(self.add(tensor, values.device), values.detach().cpu()))
        return tensor

    def proxy(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.UntypedStorage:
        known = (meta for meta, (real, _) in self._proxied.items() if real is storage)
        meta = next(known, None) or torch.UntypedStorage(storage.nbytes(), device=META)
        self._proxied[meta] = storage, dtype
        return meta

    def real_behind(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The real tensor that this is, or stands for, unless it is on the tape."""
        if not tensor.is_meta:
            return tensor if self.find(tensor) is None else None
        proxied = self._proxied.get(tensor.untyped_storage()) if self._proxied else None
        return None if proxied is None else _on(proxied[0], tensor)

    def view(self, tensor: torch.Tensor, is_write: bool = False) -> View:
        """A real tensor from outside gives a view of a copy, which a write is carried back from."""
        memory = self._memories.get(tensor.untyped_storage())
        if memory is None:
            if (real := self.real_behind(tensor)) is not None:
                copy = real.detach().resolve_conj().resolve_neg().clone()
                view = self.add(self.constant(copy), real.device)
                if is_write:
                    self._outside[view.memory] = real
                return view
            whole = self.add(_all_of(tensor.untyped_storage(), tensor.dtype), CPU)
            _steps.append(Unknown(whole, _NOT_RECORDED))
            memory = whole.memory
            memory.expected_version = _compat.version(tensor)
            self.given.add(memory)
        memory.expected_version += is_write
        if memory in self._mirrors:
            self._take_back(memory)
        if memory in self.before_use:
            self.before_use[memory](is_write)
        return self._view_in(memory, tensor)

    def _view_in(self, memory: Memory, tensor: torch.Tensor) -> View:
        view = View(memory, tensor.dtype, layout_of(tensor), tensor.is_conj(), tensor.is_neg())
        if view.dtype != memory.dtype or view.is_conj or view.is_neg:
            memory.is_reinterpreted = True
        return view

    def commit(self, step: Step) -> None:
        """Puts a step on the tape, and shows its writes to whatever holds their real memory."""
        _steps.append(step)
        if not self._outside and not self._mirrors:
            return
        for view in step.writes:
            if (real := self._outside.pop(view.memory, None)) is not None and not self._is_dry:
                recipe = Recipe(view, _steps.now())
                with _compat.without_modes():
                    real.detach().copy_(self._compute(recipe))
                self.on_outside_write(real, recipe)
            if view.memory in self._mirrors:
                self._refresh(self._mirrors[view.memory])

    def values(self, view: View, may_be_blank: bool = False) -> torch.Tensor:
        """What a view holds now, on the CPU. Elements that nothing has written are zero."""
        recipe = Recipe(view, _steps.now())
        blanks = recipe.blanks if recipe.is_written or may_be_blank else (view.memory,)
        if name := next((memory.name for memory in blanks if memory.name), None):
            raise ValueError(f"the model's code reads {name!r} before anything initializes it")
        return self._compute(recipe)

    def _compute(self, recipe: Recipe) -> torch.Tensor:
        if reason := recipe.unknown:
            name = recipe.view.memory.name
            raise ValueError(f"{repr(name) if name else 'a value that the code looks at'} {reason}")
        with _compat.without_modes():
            return _replay.values(recipe, self._look(recipe))

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real tensor that acts as this one's memory, for reading and for writing."""
        if (real := self.real_behind(tensor)) is not None:
            return real
        memory = self.view(tensor).memory
        if memory in self.before_use:
            self.before_use[memory](True)
        if (mirror := self._mirrors.get(memory)) is None:
            count = tensor.untyped_storage().nbytes() // memory.dtype.itemsize
            # All ones are NaN, so that what the code leaves of a blank tensor does not pass for 0.
            lent = np.full(count * memory.dtype.itemsize, 0xFF, np.uint8)
            everything = View(memory, memory.dtype, Layout((count,), (1,)))
            mirror = self._mirrors[memory] = _Mirror(everything, lent, lent.copy(), [])
            self._refresh(mirror)
        loan = mirror.lent.view()
        mirror.loans.append(weakref.ref(loan))
        with _compat.without_modes():
            return _on(torch.from_numpy(loan).untyped_storage(), tensor)

    def _refresh(self, mirror: _Mirror) -> None:
        if mirror.view.memory.writes:
            values = self.values(mirror.view, may_be_blank=True)
            with _compat.without_modes():
                mirror.lent[:] = mirror.agreed[:] = values.view(torch.uint8).numpy()

    def _take_back(self, memory: Memory) -> None:
        mirror = self._mirrors[memory]
        if not np.array_equal(mirror.lent, mirror.agreed):
            mirror.agreed[:] = mirror.lent
            with _compat.without_modes():
                values = torch.from_numpy(mirror.lent.copy()).view(memory.dtype)
            _steps.append(_values_step(mirror.view, values))
        if all(loan() is None for loan in mirror.loans):
            del self._mirrors[memory]

    def close(self) -> None:
        """Puts on the tape what has happened behind its back."""
        for memory in list(self._mirrors):
            self._take_back(memory)
        self._mirrors.clear()
        for meta, (real, dtype) in self._proxied.items():
            view = self.add(_all_of(meta, dtype), CPU)
            view.memory.expected_version = (
                sys.maxsize
            )  # Its writes went to the real storage, uncounted.
            _steps.append(_values_step(view, _all_of(real, dtype)))
        self._proxied.clear()

    def release_strays(
        self, owned: Collection[Memory], is_wanted: Callable[[Recipe], bool]
    ) -> list[torch.Tensor]:
        """Gives real values to the tensors that the code left outside the model, and returns those
        that stay on meta.

        A cache, or a module that the code imported, would otherwise keep meta tensors for ever.
        """
        if not self._strays(owned):
            return []
        if any(
            storage.nbytes() > _SMALL_BYTES or not is_wanted(recipe)
            for storage, recipe in self._strays(owned).items()
        ):
            gc.collect()
        strays = self._strays(owned)
        holders: dict[torch.UntypedStorage, list[torch.Tensor]] = {each: [] for each in strays}
        for each in gc.get_objects() if strays else ():
            if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_meta:
                holders.get(each.untyped_storage(), []).append(each)
        left = []
        for storage, tensors in holders.items():
            if not is_wanted(strays[storage]) or strays[storage].unknown:
                left += [each for each in tensors if not _compat.is_held_by_pytorch(each)]
            elif tensors:
                self._make_real(tensors, strays[storage])
        return left

    def _strays(self, owned: Collection[Memory]) -> dict[torch.UntypedStorage, Recipe]:
        found = {}
        for storage, memory in list(self._memories.items()):
            if memory not in owned and memory not in self.given:
                assert isinstance(storage, torch.UntypedStorage)
                everything = Layout((storage.nbytes() // memory.dtype.itemsize,), (1,))
                found[storage] = Recipe(View(memory, memory.dtype, everything), _steps.now())
        return found

    def _make_real(self, tensors: Sequence[torch.Tensor], recipe: Recipe) -> None:
        storage = self._compute(recipe).to(recipe.view.memory.device).untyped_storage()
        for tensor in tensors:
            _compat.become(tensor, _on(storage, tensor))
