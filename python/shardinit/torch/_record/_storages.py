"""From the tensors that recorded code handles to views on the tape, and back to real values."""

import weakref
from collections.abc import Callable

import torch

from shardinit.torch._compat import _modes, _tensors
from shardinit.torch._record import _left_behind, _places, _twins
from shardinit.torch._record._mirrors import Mirror
from shardinit.torch._record._places import META, UNNAMED, Place
from shardinit.torch._record._published import published, shared_layout_of, view_in
from shardinit.torch._record._write_counts import Writes
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import row_major
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._tape import _needs, _real_values, _replay, _steps
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Carry, Memory, Step, Unknown, Values, View

_SNAPSHOT = "_shardinit_snapshot"  # an attribute of a real storage


def _snapshot(real: torch.Tensor) -> torch.Tensor:
    """A copy that nobody changes. Code that reads one tensor again and again shares it."""
    values = real.detach().resolve_conj().resolve_neg().cpu()
    last = getattr(real.untyped_storage(), _SNAPSHOT, lambda: None)()
    if last is None or not _has_same_bytes(last, values):
        last = values.clone()
        setattr(real.untyped_storage(), _SNAPSHOT, weakref.ref(last))
    return last


def _has_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape, first.stride()) != (second.dtype, second.shape, second.stride()):
        return False
    return torch.equal(*(tensor.unsqueeze(-1).view(torch.uint8) for tensor in (first, second)))


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def all_of(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def on_storage(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    shape, strides, offset = layout_of(like)
    return all_of(storage, like.dtype).as_strided(shape, strides, offset)


class Storages:
    """Knows each storage that recorded code has met. Call it with PyTorch's hooks off.

    Args:
        look: Gives keys to a recipe whose values are needed before the recording ends.
        is_dry: Whether writes to real tensors that are not on the tape are dropped.
    """

    def __init__(self, look: Callable[[Recipe], Keys], is_dry: bool = False) -> None:
        self._look, self._is_dry = look, is_dry
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = (
            weakref.WeakKeyDictionary()
        )
        self._mirrors: dict[Memory, Mirror] = {}
        # `set_` cannot give a meta tensor a real storage, so a meta one stands for that.
        self._proxied: dict[torch.UntypedStorage, tuple[torch.UntypedStorage, torch.dtype]] = {}
        self._outside: dict[Memory, torch.Tensor] = {}
        self.given: set[Memory] = set()
        """Those that were there before the session began, but not on the tape."""
        self.inherited: dict[Memory, int] = {}
        """Those of earlier recordings, and how many writes each had when this session met it."""
        self.written: set[Memory] = set()
        """Those of either kind that it has written."""
        self.real_values: list[weakref.ref[Values]] = []
        self.checked: set[int] = set()
        self._carried: set[View] = set()
        self.wrappers_on_meta: list[weakref.ref[torch.Tensor]] = []
        """The wrappers that have been moved to meta, where their inner tensors are for now."""
        self.borrowed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """Real memory that the code itself has made tensors on, such as a NumPy array's."""
        self.places: dict[torch.UntypedStorage, Place] = {}
        """Where `materialize` is going to put some storages, which hold for this session alone."""
        self.before_use: dict[Memory, Callable[[bool], None]] = {}
        """Called with whether the use is a write."""
        self.before_outside_write: Callable[[Recipe], None] = lambda recipe: None
        self.watch: Callable[[Step], None] = lambda step: None
        """Called with each step that the code makes."""

    def _memory_of(self, storage: torch.UntypedStorage) -> Memory | None:
        memory = self._memories.get(storage)
        if memory is None and (memory := published.get(storage)) is not None:
            self.inherited.setdefault(memory, len(memory.writes))
        return memory

    def find(self, tensor: torch.Tensor) -> Memory | None:
        return self._memory_of(tensor.untyped_storage()) if tensor.layout == torch.strided else None

    def made(self) -> list[tuple[torch.UntypedStorage, Memory]]:
        """The storages that the code has made, and that are still alive."""
        return [pair for pair in list(self._memories.items()) if pair[1] not in self.given]

    def place_of(self, tensor: torch.Tensor) -> Place:
        is_known = self.places and tensor.layout == torch.strided
        decided = self.places.get(tensor.untyped_storage()) if is_known else None
        return decided or _places.place_of(tensor)

    def add(self, tensor: torch.Tensor, place: Place = UNNAMED) -> View:
        """A tensor's view. If it is the first on its storage, nothing has written that."""
        storage = tensor.untyped_storage()
        if (memory := self._memory_of(storage)) is not None:
            return view_in(memory, tensor)
        layout = shared_layout_of(tensor)
        memory = self._memories[storage] = Memory(tensor.dtype, layout)
        if place != UNNAMED:
            _places.set_place(tensor, place)
        return View(memory, tensor.dtype, layout)

    def twin_of(self, tensor: torch.Tensor, place: Place) -> torch.Tensor | None:
        """The tensor on another device, if that needs no step. See `_twins`."""
        if not tensor.is_meta or self.real_behind(tensor) is not None:
            return None
        memory = self.view(tensor).memory
        # A memory that `init_fn`'s session has named, or that is exported, must not be shared.
        if memory.name or memory in self._mirrors or not _twins.keeps_layout(tensor):
            return None
        storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=META)
        self._memories[storage] = memory
        _twins.join(memory, tensor.untyped_storage(), storage)
        twin = on_storage(storage, tensor)
        _places.set_place(twin, place)
        Writes.of(memory).admit(twin)
        return twin

    def part_from_twins(self, tensor: torch.Tensor, keeps_memory: bool = True) -> None:
        """Afterwards no tensor on another device shares this one's memory."""
        if (memory := self.find(tensor)) is None or not _twins.has_twins(memory):
            return
        for storage, copy in _twins.part(memory, tensor.untyped_storage(), keeps_memory):
            Writes.of(copy).counts = Writes.of(memory).counts
            if storage in published:
                published[storage] = copy
            if storage in self._memories:
                self._memories[storage] = copy

    def publish(self, tensor: torch.Tensor) -> Memory:
        """Ties a meta tensor's storage to the tape for good."""
        memory = published[tensor.untyped_storage()] = self.find(tensor) or self.view(tensor).memory
        return memory

    def check_writes(self, tensor: torch.Tensor) -> None:
        """From now on, for a tensor that was there before the session."""
        if id(tensor) not in self.checked:
            self.checked.add(id(tensor))
            Writes.of(self.add(tensor).memory).admit(tensor)

    def carry_over(self, tensor: torch.Tensor) -> None:
        """Marks where this session takes up a tensor of an earlier recording. The rules for keys
        treat all of the tensor as one from there on."""
        view = self.add(tensor)
        self.check_writes(tensor)
        is_simple = _layouts.is_nested(view.layout) and not view.memory.is_reinterpreted
        if is_simple and view.memory in self.inherited and view not in self._carried:
            self._carried.add(view)
            if Recipe(view, _steps.now()).is_written:
                _steps.append(Carry(view, view))

    def keep(self) -> None:
        """For steps that stay on the tape: lets their real values be released when possible."""
        _real_values.note(filter(None, (ref() for ref in self.real_values)))

    def roll_back(self) -> None:
        """Leaves earlier recordings as this session found them."""
        for memory, count in self.inherited.items():
            memory.keep_first(count)
            memory.name = memory.ignored_writes = None
        self.before_use.clear()

    def constant(
        self, values: torch.Tensor, place: Place | None = None, is_loaded: bool = False
    ) -> torch.Tensor:
        """A meta tensor with these values, which nobody may change afterwards."""
        tensor = torch.empty_like(values, device=META)
        kept = values if values.is_cpu and not values.requires_grad else values.detach().cpu()
        self._add_values(
            self.add(tensor, place or _places.place_of(values)), kept
        ).is_loaded = is_loaded
        return tensor

    def _add_values(self, view: View, values: torch.Tensor) -> Values:
        step = Values(view, values)
        self.real_values.append(weakref.ref(step))
        self.watch(step)
        _steps.append(step)
        return step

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
        return None if proxied is None else on_storage(proxied[0], tensor)

    def view(self, tensor: torch.Tensor, is_write: bool = False) -> View:
        """A real tensor from outside gives a view of a copy, which a write is carried back from."""
        memory = self._memory_of(tensor.untyped_storage())
        if memory is None:
            if (real := self.real_behind(tensor)) is not None:
                view = self.add(self.constant(_snapshot(real), is_loaded=True))
                if is_write:
                    self._outside[view.memory] = real
                return view
            whole = self.add(all_of(tensor.untyped_storage(), tensor.dtype))
            _steps.append(Unknown(whole, Fault.NOT_RECORDED))
            memory = whole.memory
            Writes.of(memory).counts = {_tensors.version(tensor)}
            self.given.add(memory)
        if memory in self.inherited and (name := _left_behind.materialized_from(tensor)):
            return _left_behind.view_of(tensor, name, is_write)
        if is_write:
            if _twins.has_twins(memory):
                self.part_from_twins(tensor)
            Writes.of(memory).expect(tensor)
            if memory in self.inherited or memory in self.given:
                self.written.add(memory)
        if memory in self._mirrors:
            self._take_back(memory)
        if memory in self.before_use:
            self.before_use[memory](is_write)
        return view_in(memory, tensor)

    def may_compute(self, memory: Memory) -> bool:
        """Whether `view` or `commit` may run operators for a write to it."""
        return bool(self._mirrors or self._outside) or memory in self.before_use

    def commit(self, step: Step) -> None:
        """Puts a step on the tape, and shows its writes to whatever holds their real memory."""
        self.watch(step)
        _steps.append(step)
        if not self._outside and not self._mirrors:
            return
        for view in step.writes:
            if (real := self._outside.pop(view.memory, None)) is not None and not self._is_dry:
                recipe = Recipe(view, _steps.now())
                self.before_outside_write(recipe)
                with _modes.without_modes():
                    real.detach().copy_(self.compute(recipe))
            if view.memory in self._mirrors:
                self._refresh(self._mirrors[view.memory])

    def values(self, view: View, may_be_blank: bool = False) -> torch.Tensor:
        """What a view holds now, on the CPU. Elements that nothing has written are zero."""
        recipe = Recipe(view, _steps.now())
        blanks = recipe.blanks if recipe.is_written or may_be_blank else (view.memory,)
        if name := next((memory.name for memory in blanks if memory.name), None):
            raise ValueError(f"the model's code reads {name!r} before anything initializes it")
        return self.compute(recipe)

    def compute(self, recipe: Recipe) -> torch.Tensor:
        name = recipe.view.memory.name
        what = repr(name) if name else "a value that the code looks at"
        if fault := recipe.fault:
            raise ValueError(f"{what} {fault.value}")
        _needs.refuse_other_ranks(what, recipe, [row_major(recipe.view.layout.shape)])
        with _modes.without_modes():
            return _replay.values(recipe, self._look(recipe))

    def export(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real tensor that acts as this one's memory, for reading and for writing."""
        if (real := self.real_behind(tensor)) is not None:
            return real
        self.part_from_twins(tensor, keeps_memory=False)  # Most exports only read.
        memory = self.view(tensor).memory
        if memory in self.before_use:
            self.before_use[memory](True)
        if (mirror := self._mirrors.get(memory)) is None:
            mirror = self._mirrors[memory] = Mirror(memory, tensor.untyped_storage().nbytes())
            self._refresh(mirror)
        with _modes.without_modes():
            return on_storage(mirror.export(), tensor)

    def _refresh(self, mirror: Mirror) -> None:
        if mirror.view.memory.writes:
            mirror.show(self.values(mirror.view, may_be_blank=True))

    def _take_back(self, memory: Memory) -> None:
        mirror = self._mirrors[memory]
        if (values := mirror.changed_values()) is not None:
            self._add_values(mirror.view, values)
        if not mirror.is_in_use:
            del self._mirrors[memory]

    def close(self) -> None:
        """Records the writes that went to exported or proxied memory."""
        for memory in list(self._mirrors):
            self._take_back(memory)
        self._mirrors.clear()
        for meta, (real, dtype) in self._proxied.items():
            view = self.add(all_of(meta, dtype))
            Writes.of(view.memory).is_checked = False  # Its writes went to the real storage.
            self._add_values(view, all_of(real, dtype))
        self._proxied.clear()
