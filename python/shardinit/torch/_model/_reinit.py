"""Records `reset_parameters`, a model's scheme and `init_fn`, over what the tensors already are."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn import Module

from shardinit import _rules
from shardinit._warnings import (
    GuessedInitializationWarning,
    LostWriteWarning,
    Note,
    ShardingWarning,
)
from shardinit.torch import _compat
from shardinit.torch._model import _hugging_face, _slots
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._names import Names
from shardinit.torch._model._slots import Kind, Slot, Snapshot
from shardinit.torch._model._stand_ins import StandIn
from shardinit.torch._record import _initial_values, _left_outside, _places
from shardinit.torch._record._session import Session
from shardinit.torch._record._storages import on_meta
from shardinit.torch._sharding import _shards, _wrappers
from shardinit.torch._tape import _steps, _unshard
from shardinit.torch._tape._labels import Labeller
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Fault, Label, Memory, Unknown, Values, View

InitFn = Callable[[Module], object]


class UnusableResetError(ValueError, TypeError, AttributeError, NotImplementedError):
    """It is also what `reset_parameters` raised, for callers that catch that."""


def is_needed(entries: Sequence[TensorEntry], init_fn: InitFn | None) -> bool:
    return init_fn is not None or any(map(_awaits_defaults, entries))


def _awaits_defaults(entry: TensorEntry) -> bool:
    if entry.is_decided or entry.recorded is not None:
        return False
    return entry.kind is Kind.PARAMETER or not entry.is_real


def _takes_no_arguments(reset: Callable[..., object]) -> bool:
    """An adapter's `reset_parameters` may need its name, and then we cannot call it."""
    code = getattr(reset, "__code__", None)
    return code is None or code.co_argcount - len(getattr(reset, "__defaults__", None) or ()) <= 1


def _children_first(
    module: Module, path: str, scheme: InitFn | None
) -> Iterator[tuple[str, Module, InitFn | None]]:
    """Each module, with the scheme of the nearest Hugging Face model round it."""
    scheme = _hugging_face.scheme_of(module) or scheme
    for name, child in module.named_children():
        yield from _children_first(child, _slots.child_path(path, name), scheme)
    yield path, module, scheme


class Reinit:
    """Does what the constructors did: every module's defaults, then one scheme over them all."""

    def __init__(
        self,
        named: Sequence[tuple[str, Module]],
        entries: list[TensorEntry],
        names: Names,
        keys: Keys,
        device: torch.device,
        is_dry: bool,
    ) -> None:
        self._named, self._names, self._keys = named, names, keys
        self._device, self._is_dry = device, is_dry
        self._given = entries
        self._entries = [each for each in entries if is_dense(each.local)]
        self._labeller = Labeller(None, names.of_label)
        self._session = Session(self._look, is_dry)
        self._storages, self._functions = self._session.storages, self._session.functions
        self._functions.is_loading = _hugging_face.is_loading
        self._views: dict[TensorEntry, View] = {}
        self._stand_ins: dict[TensorEntry, StandIn] = {}
        self._held: dict[Values, TensorEntry] = {}
        self._versions: _compat.Versions | None = None
        self._path = ""  # of the module whose code is running
        self.notes: list[Note] = []

    def run(
        self, init_fn: InitFn | None, snapshot: Snapshot, asked_to_keep: bool
    ) -> list[TensorEntry]:
        """Gives the entries their recipes, and returns them with those that the code has added."""
        with _compat.without_modes():
            for entry in self._entries:
                self._put_on_tape(entry)
            tensors = [each.tensor for each in self._entries]
            self._versions = _compat.Versions([*tensors, *[each.local for each in self._entries]])
        start = _steps.now()
        root, model = self._named[0]
        modules = list(_children_first(model, root, None))
        unloaded = [each.tensor for each in self._entries if not each.is_kept]
        with (
            _hugging_face.as_in_the_constructor([each for _, each in self._named], unloaded),
            torch.no_grad(),
            self._session.recording(self._device),
        ):
            self._run_defaults(modules, with_schemes=init_fn is None)
            if init_fn is not None:
                self._run_init_fn(modules, init_fn, asked_to_keep)
        if self._is_dry:
            for generator, state in self._session.operators.generators.items():
                generator.set_state(state)
        with _compat.without_modes():
            whole = [(each.name, each.local) for each in self._entries if each.shard is None]
            self.notes += self._session.unseen_writes(whole)
            self._versions.restore()
            return self._finish(start, snapshot, is_guess=init_fn is None)

    def close(self) -> None:
        """Takes this call's steps off the tape, whose cycles must not keep weights alive."""
        if self._versions is not None:
            self._versions.restore()
        self._storages.roll_back()
        for view in self._views.values():
            if view.memory not in self._storages.inherited:
                view.memory.keep_first(0)
        self._held.clear()
        self._versions = None

    def _look(self, recipe: Recipe) -> Keys:
        self._labeller.label_look(self._names.alias(_slots.join(self._path, "<temporary>")), recipe)
        return self._keys

    def _put_on_tape(self, entry: TensorEntry) -> None:
        """With what the tensor holds before any code runs."""
        if not entry.is_real:
            self._storages.part_from_twins(entry.local)
            self._storages.places[entry.local.untyped_storage()] = entry.place
        if entry.shard is None:
            view = self._storages.add(entry.local)
            self._storages.given.add(view.memory)
            view.memory.expected_version += _compat.version(entry.local)
        else:
            self._stand_ins[entry] = StandIn(entry, self._functions)
            view = self._stand_ins[entry].whole
        self._views[entry] = view
        self._functions.protected.add(id(entry.tensor))
        view.memory.name = view.memory.name or entry.name
        self._labeller.own(entry.name, view)

        if (dist := entry.rule or entry.last_resort) is not None:
            _initial_values.from_rule(view, self._keys.of_label(Label(None, entry.name, 0)), dist)
        elif (recipe := entry.recorded) is not None:
            self._continue_recording(entry, view, recipe)
        elif entry.is_real and (entry.is_kept or entry.kind is not Kind.PARAMETER):
            local = view
            if entry.shard is not None:
                local = _initial_values.new_view(tuple(entry.local.shape), view.dtype)
            held = Values(local, entry.local.detach())
            self._held[held] = entry
            _steps.append(held)
            if entry.shard is not None:
                _initial_values.from_shard(view, local, entry.shard)

    def _continue_recording(self, entry: TensorEntry, view: View, recipe: Recipe) -> None:
        if entry.identity is not None:
            self._labeller.inherit(entry.name, entry.identity.draws)
        if entry.shard is not None and entry.was_recorded_as_shard:
            if {*recipe.random} <= _unshard.global_draws(recipe, entry.shape):
                local = _initial_values.new_view(tuple(entry.local.shape), view.dtype)
                _initial_values.from_recording(local, recipe)
                _initial_values.from_shard(view, local, entry.shard)
            else:
                _steps.append(Unknown(view, Fault.SHARD_ALONE))
        elif entry.is_on_tape and entry.shard is None:
            self._storages.carry_over(entry.local)
        else:
            _initial_values.from_recording(view, recipe)

    def _ignore_writes(self, is_ignored: Callable[[TensorEntry], bool]) -> None:
        """A memory that several tensors share takes writes if one of them does."""
        writable = {view.memory for each, view in self._views.items() if not is_ignored(each)}
        for view in self._views.values():
            view.memory.ignored_writes = None if view.memory in writable else []

    def _run_init_fn(
        self, modules: Sequence[tuple[str, Module, object]], init_fn: InitFn, asked_to_keep: bool
    ) -> None:
        self._ignore_writes(lambda entry: entry.is_decided)
        self._session.operators.fuses_inverse_cdf = any(each.recorded for each in self._entries)
        kept = {
            each: self._functions.in_place_of(each.tensor) for each in self._entries if each.is_kept
        }
        for path, module, _ in modules:
            self._call(path, module, init_fn, module)

        def was_dropped(entry: TensorEntry) -> bool:
            """Asking to keep a tensor answers code that would replace it, but not code that would
            change a part of it or build on it."""
            view, slot = self._views[entry], entry.slots[0]
            writes = view.memory.ignored_writes or []
            is_replaced = (
                self._functions.in_place_of(entry.tensor) is not kept[entry]
                or slot.store.get(slot.attribute, entry.tensor) is not entry.tensor
                or any(not s.updates and at.layout.count == view.layout.count for s, at in writes)
            )
            return not asked_to_keep if is_replaced else bool(writes)

        if dropped := [each.name for each in kept if was_dropped(each)]:
            self.notes.append(
                Note(
                    LostWriteWarning,
                    f"init_fn writes {_rules.listed(dropped, 5)}, which already have values and "
                    "are kept as they are: change them after materialize, or pass "
                    "only_missing=True if init_fn is not meant to replace them",
                )
            )

    def _call(self, path: str, module: Module, code: Callable[..., object], *args: Module) -> None:
        self._path = path
        try:
            code(*args)
        except Exception as error:
            error.add_note(f"while initializing module {path!r} ({type(module).__name__})")
            raise

    def _reset(self, path: str, module: Module, reset: Callable[[], object]) -> None:
        try:
            self._call(path, module, reset)
        except (AttributeError, NotImplementedError, TypeError) as error:
            # As when a constructor has left something out, because it saw the meta device.
            raise UnusableResetError(
                f"reset_parameters of {path or 'the model'!r} ({type(module).__name__}) fails on "
                f"this unrecorded model, with {error!r}: build it with shardinit.torch.deferred"
            ) from error

    def _run_defaults(
        self, modules: Sequence[tuple[str, Module, InitFn | None]], with_schemes: bool
    ) -> None:
        def is_closed(entry: TensorEntry) -> bool:
            return entry.is_decided or entry.recorded is not None

        self._ignore_writes(is_closed)
        self._session.operators.fuses_inverse_cdf = (
            False  # Unrecorded, that chain's own values are frozen.
        )
        slots = [slot for each in self._entries if not is_closed(each) for slot in each.slots]
        wanted = _slots.with_ancestors(self._named, {slot.module for slot in slots})
        modules = [each for each in modules if each[1] in wanted]

        visits: dict[str, _hugging_face.Visit] = {}
        with self._untied() as borrowers:
            for path, module, _ in modules:
                if (reset := _compat.default_initializer(module)) and _takes_no_arguments(reset):
                    with self._sparing(borrowers.get(module, ())):
                        self._reset(path, module, reset)
            for path, module, scheme in modules if with_schemes else ():
                if scheme is not None and module in wanted:
                    wanted.remove(module)
                    self._call(path, module, scheme, module)
                    visits[path] = _hugging_face.Visit(module)
        if asked := [path for path, visit in visits.items() if visit.was_asked_about]:
            text = (
                f"the model's _init_weights asks whether {_rules.listed(asked)} is initialized "
                "already, so its constructor may give it other values: build the model with "
                "shardinit.torch.deferred"
            )
            self.notes.append(Note(GuessedInitializationWarning, text))
        for entry in filter(is_closed, self._entries):
            self._put_back(entry)

    @contextlib.contextmanager
    def _untied(self) -> Iterator[dict[Module, list[TensorEntry]]]:
        """Takes back the ties that a Hugging Face model makes after its initialization, and gives
        the modules that hold another's tensor all the same."""
        paths = _hugging_face.tied_afterwards(self._named)
        borrowers: dict[Module, list[TensorEntry]] = defaultdict(list)
        untied = []
        for entry in (each for each in self._entries if len(each.slots) > 1):
            late = _hugging_face.late_slots(entry.slots, paths)
            for slot in late:
                spare = torch.empty(entry.shape, dtype=entry.local.dtype)
                slot.store[slot.attribute] = torch.nn.Parameter(spare, requires_grad=False)
                untied.append((slot, entry))
            owners = dict.fromkeys(slot.module for slot in entry.slots if slot not in late)
            for module in list(owners)[1:]:
                borrowers[module].append(entry)
        yield borrowers
        for slot, entry in untied:
            spare, slot.store[slot.attribute] = slot.store[slot.attribute], entry.tensor
            # Some schemes reach a tied bias through its layer alone.
            if not self._views[entry].memory.writes:
                entry.tensor.copy_(spare)

    @contextlib.contextmanager
    def _sparing(self, borrowed: Sequence[TensorEntry]) -> Iterator[None]:
        """Stops a tied module's reset from overwriting the owner's weight."""
        stand_ins = self._functions.stand_ins
        spared = [each.tensor for each in borrowed if self._views[each].memory.writes]
        before = {id(each): stand_ins[id(each)] for each in spared if id(each) in stand_ins}
        for tensor in spared:
            stand_ins[id(tensor)] = tensor, tensor.clone()
        yield
        for tensor in spared:
            stand_ins.pop(id(tensor), None)
        stand_ins.update(before)

    def _put_back(self, entry: TensorEntry) -> None:
        for slot in entry.slots:
            if "." not in slot.attribute:
                slot.store[slot.attribute] = entry.tensor
        if entry.shard is None:
            self._functions.stand_ins.pop(id(entry.tensor), None)

    def _finish(self, start: int, snapshot: Snapshot, is_guess: bool) -> list[TensorEntry]:
        entries = self._follow_assignments() if snapshot.has_changed() else self._given
        for entry in entries:
            if entry in self._views and not entry.is_decided:
                self._settle(entry, start, is_guess)
        recipes = [(each.name, each.recipe) for each in entries if each.recipe is not None]
        self._labeller.label(recipes)
        self.notes += self._session.notes_on_randomness(recipes)

        # Old values that something still needs must outlast the writes.
        for _, recipe in recipes:
            for step in recipe.steps:
                if not isinstance(step, Values) or (owner := self._held.pop(step, None)) is None:
                    continue
                if owner.recipe is not None and not self._is_dry:
                    step.values = step.values.clone()

        self._functions.stand_ins.clear()
        owned: set[Memory] = {recipe.view.memory for _, recipe in recipes}
        _left_outside.make_real(
            self._storages,
            owned,
            lambda recipe: not self._is_dry or _left_outside.is_small_constant(recipe),
        )
        return entries

    def _settle(self, entry: TensorEntry, start: int, is_guess: bool) -> None:
        view, stand_in = self._views[entry], self._stand_ins.get(entry)
        if stand_in is not None:
            stand_in.check(start)
        if stand_in is not None and stand_in.is_local:
            final = stand_in.local
        else:
            current = _wrappers.unwrap(self._functions.in_place_of(entry.tensor))
            final = self._storages.view(current)
            if final != view and stand_in is None:
                entry.local = on_meta(current)
                _places.set_place(entry.local, self._storages.place_of(current))
            elif (final.layout.shape, final.dtype) != (view.layout.shape, view.dtype):
                raise ValueError(
                    f"the model's code reshapes or casts the sharded {entry.name!r}: do that "
                    "before sharding"
                )
        if final != view:
            self._labeller.own(entry.name, final)
        elif not _steps.was_written(view, start) and entry.last_resort is None:
            return
        entry.recipe = Recipe(final, _steps.now())
        entry.is_guessed = is_guess

    def _follow_assignments(self) -> list[TensorEntry]:
        """The entries, after code has put other tensors in the modules."""
        known = {id(each.tensor): each for each in self._given}
        earlier = {}
        for entry in self._entries:
            slot = entry.slots[0]
            current = slot.store.get(slot.attribute, entry.tensor)
            earlier[slot.module, slot.attribute] = entry
            held = {id(each.store.get(each.attribute, entry.tensor)) for each in entry.slots}
            if len(held) > 1 and entry.shard is not None and not entry.is_decided:
                text = (
                    f"the model's code undoes the tie of the sharded {entry.name!r}, which it does "
                    "not do as it would without sharding: untie it before sharding"
                )
                self.notes.append(Note(ShardingWarning, text))
            if current is entry.tensor:
                continue
            is_new = isinstance(current, torch.Tensor) and id(current) not in known
            if entry.is_decided:
                self._put_back(entry)
            elif is_new and entry.shard is not None and not _compat.is_dtensor(current):
                if _wrappers.is_wrapper(current):
                    raise ValueError(
                        f"the model's code makes a {type(current).__name__} of the sharded "
                        f"{entry.name!r}: do that before sharding"
                    )
                self._functions.stand_ins[id(entry.tensor)] = entry.tensor, current
                self._put_back(entry)

        root, model = self._named[0]
        entries = []
        for tensor, slots in _slots.tensors(_slots.modules(model, root)).values():
            replaced = earlier.get((slots[0].module, slots[0].attribute))
            entries.append(known.get(id(tensor)) or self._new_entry(tensor, slots, replaced))
        return entries

    def _new_entry(
        self, tensor: torch.Tensor, slots: list[Slot], replaced: TensorEntry | None
    ) -> TensorEntry:
        name = self._names.alias(slots[0].path) if replaced is None else replaced.name
        local = _shards.local_of(tensor)
        entry = TensorEntry(name, tensor, slots, local, _shards.shard_of(tensor, slots[0].module))
        is_in_place = not local.is_meta and (not local.is_cpu or self._device.type == "cpu")
        entry.is_kept = not is_dense(local) or is_in_place
        if not entry.is_kept:
            stand_in = self._functions.in_place_of(tensor)
            view = self._storages.view(local if stand_in is tensor else stand_in)
            self._labeller.own(name, view)
            entry.local, entry.recipe = on_meta(local), Recipe(view, _steps.now())
            if replaced is not None:
                entry.identity, entry.recorded = replaced.identity, replaced.recorded
        return entry
