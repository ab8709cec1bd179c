"""Records `init_fn`, or the modules' defaults, over what the tensors already are."""

from collections.abc import Callable

import torch
from torch.nn import Module

from shardinit import _rules
from shardinit.torch._compat import _modes, _tensors
from shardinit.torch._model import _assignments, _defaults, _hugging_face, _slots
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._names import Names
from shardinit.torch._model._slots import Kind, Slot, Snapshot
from shardinit.torch._model._stand_ins import StandIn
from shardinit.torch._record import _holders, _initial_values, _left_outside, _places
from shardinit.torch._record._session import Session
from shardinit.torch._record._storages import on_meta
from shardinit.torch._record._write_counts import Writes
from shardinit.torch._sharding import _shards, _wrappers
from shardinit.torch._tape import _steps, _unshard
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._labels import Labeller
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Label, Memory, Unknown, Values, View

InitFn = Callable[[Module], object]


class Reinit:
    """One session, whose steps are taken off the tape again afterwards."""

    def __init__(
        self,
        entries: list[TensorEntry],
        names: Names,
        keys: Keys,
        device: torch.device,
        is_dry: bool,
    ) -> None:
        self._named, self._names, self._keys = names.named, names, keys
        self._device, self._is_dry = device, is_dry
        self._given = entries
        self._entries = [entry for entry in entries if is_dense(entry.local)]
        self._labeller = Labeller(None, names.of_label)
        self._session = Session(self._look, is_dry)
        self._storages, self._functions = self._session.storages, self._session.functions
        self._functions.is_loading = _hugging_face.is_loading
        self._views: dict[TensorEntry, View] = {}
        self._stand_ins: dict[TensorEntry, StandIn] = {}
        self._held: dict[Values, TensorEntry] = {}
        self._versions: dict[torch.Tensor, int] = {}
        self._path = ""  # of the module whose code is running

    def run(
        self, init_fn: InitFn | None, resets: bool, snapshot: Snapshot, asked_to_keep: bool
    ) -> list[TensorEntry]:
        """Gives the entries their recipes, and returns them with those that the code has added."""
        with _modes.without_modes():
            tensors = [tensor for entry in self._entries for tensor in (entry.tensor, entry.local)]
            self._versions = {
                one: _tensors.version(one) for one in tensors if not one.is_inference()
            }
            for entry in self._entries:
                self._put_on_tape(entry)
        start = _steps.now()
        unloaded = [entry.tensor for entry in self._entries if not entry.is_kept]
        with (
            _hugging_face.as_in_the_constructor([module for _, module in self._named], unloaded),
            torch.no_grad(),
            self._session.recording(self._device),
        ):
            if resets:
                self._run_defaults(init_fn is None, asked_to_keep)
            if init_fn is not None:
                self._run_init_fn(init_fn, asked_to_keep)
        if self._is_dry:
            for generator, state in self._session.operators.generators.items():
                generator.set_state(state)
        with _modes.without_modes():
            for entry in self._entries:
                edited_at = Writes.of(self._storages.add(entry.local).memory).last_in_plain_code
                if edited_at > start or self._session.was_bypassed(entry.local):
                    raise ValueError(f"{entry.name!r} {Fault.OTHER_THREAD.value}")
            return _holders.lock.run(lambda: self._finish(start, snapshot))

    def close(self) -> None:
        """Takes this call's steps off the tape, whose cycles must not keep weights alive."""
        _tensors.set_versions(self._versions)  # A write that is only recorded must not count.
        self._versions = {}
        self._storages.roll_back()
        for view in self._views.values():
            if view.memory not in self._storages.inherited:
                view.memory.keep_first(0)
        self._held.clear()
        self._session.close()

    def _look(self, recipe: Recipe) -> Keys:
        self._labeller.label_look(self._names.alias(_slots.join(self._path, "<temporary>")), recipe)
        return self._keys

    def _put_on_tape(self, entry: TensorEntry) -> None:
        """Gives the tensor a first step, for what it holds before any code runs."""
        if not entry.is_real:
            self._storages.part_from_twins(entry.local)
            self._storages.places[entry.local.untyped_storage()] = entry.place
        if entry.shard is None:
            view = self._storages.add(entry.local)
            self._storages.given.add(view.memory)
        else:
            self._stand_ins[entry] = StandIn(entry, self._functions)
            view = self._stand_ins[entry].whole
        self._storages.check_writes(entry.local)
        self._views[entry] = view
        self._functions.protected.add(id(entry.tensor))
        view.memory.name = view.memory.name or entry.name
        self._labeller.own(entry.name, view)

        if (dist := entry.rule) is not None:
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
        writable = {view.memory for entry, view in self._views.items() if not is_ignored(entry)}
        for view in self._views.values():
            view.memory.ignored_writes = None if view.memory in writable else []

    def _run_defaults(self, with_init_weights: bool, asked_to_keep: bool) -> None:
        self._ignore_writes(_defaults.has_other_source)
        # Without a recording, the values of timm's chain as it is written are frozen.
        self._session.operators.fuses_inverse_cdf = False
        _defaults.Defaults(self._named, self._views, self._functions, self._call).run(
            with_init_weights
        )
        kept = (entry for entry in self._entries if entry.is_kept and entry.kind is Kind.PARAMETER)
        names = [entry.name for entry in kept if self._views[entry].memory.ignored_writes]
        if names and not asked_to_keep:
            raise ValueError(
                f"reset_parameters=True would overwrite {_rules.listed(names, 5)}, which are not "
                "on meta: pass only_missing=True to keep them, or False to initialize them too"
            )
        for entry in filter(_defaults.has_other_source, self._entries):
            _assignments.put_back(entry, self._functions)

    def _run_init_fn(self, init_fn: InitFn, asked_to_keep: bool) -> None:
        self._ignore_writes(lambda entry: entry.is_decided)
        self._session.operators.fuses_inverse_cdf = any(entry.recorded for entry in self._entries)
        kept = {
            entry: self._functions.in_place_of(entry.tensor)
            for entry in self._entries
            if entry.is_kept
        }
        for path, module, _ in _defaults.children_first(*self._named[0]):
            self._call(path, module, init_fn)

        def was_dropped(entry: TensorEntry) -> bool:
            """`only_missing=True` allows a full overwrite, but not a partial one or an update."""
            view, slot = self._views[entry], entry.slots[0]
            writes = view.memory.ignored_writes or []
            is_replaced = (
                self._functions.in_place_of(entry.tensor) is not kept[entry]
                or slot.store.get(slot.attribute, entry.tensor) is not entry.tensor
                or any(not s.updates and at.layout.count == view.layout.count for s, at in writes)
            )
            return not asked_to_keep if is_replaced else bool(writes)

        if dropped := [entry.name for entry in kept if was_dropped(entry)]:
            raise ValueError(
                f"init_fn writes {_rules.listed(dropped, 5)}, which already have values and are "
                "kept: change them after materialize, or pass only_missing=False to initialize "
                "them. With only_missing=True, a write that replaces all of a tensor is skipped"
            )

    def _call(self, path: str, module: Module, code: InitFn) -> None:
        self._path = path
        try:
            code(module)
        except Exception as error:
            error.add_note(f"while initializing module {path!r} ({type(module).__name__})")
            raise

    def _finish(self, start: int, snapshot: Snapshot) -> list[TensorEntry]:
        entries = self._given
        if snapshot.has_changed():
            entries = _assignments.follow(self._named, entries, self._functions, self._new_entry)
        for entry in entries:
            if entry in self._views and not entry.is_decided:
                self._settle(entry, start)
        recipes = [(entry.name, entry.recipe) for entry in entries if entry.recipe is not None]
        self._labeller.label(recipes)
        self._session.add_late_doubts([recipe for _, recipe in recipes])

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

    def _settle(self, entry: TensorEntry, start: int) -> None:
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
        elif not _steps.was_written(view, start):
            return
        entry.recipe = Recipe(final, _steps.now())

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
