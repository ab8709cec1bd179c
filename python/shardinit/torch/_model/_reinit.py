"""Records `reset_parameters`, a model's scheme and `init_fn`, over what the tensors already are."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn import Module

from shardinit import _rules
from shardinit.torch import _compat, _hugging_face
from shardinit.torch._model import _slots
from shardinit.torch._model._inventory import TensorEntry, is_dense
from shardinit.torch._model._names import Names
from shardinit.torch._model._slots import Kind, Slot, Snapshot
from shardinit.torch._model._stand_ins import StandIn
from shardinit.torch._record import _function_mode, _initial_values
from shardinit.torch._record._function_mode import FunctionMode
from shardinit.torch._record._operator_mode import OperatorMode
from shardinit.torch._record._storages import Storages, is_small_constant, on_meta, unseen_writes
from shardinit.torch._sharding import _shards
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._tape import _steps
from shardinit.torch._tape._labels import Labeller
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Label, Memory, Unknown, Values, View

InitFn = Callable[[Module], object]

_RECORDED_AS_SHARD = (
    "was recorded as a shard alone, so init_fn must overwrite all of it or leave it: move that "
    "step inside the function that deferred calls"
)


def is_needed(entries: Sequence[TensorEntry], init_fn: InitFn | None) -> bool:
    return init_fn is not None or any(map(_awaits_defaults, entries))


def _awaits_defaults(entry: TensorEntry) -> bool:
    if entry.is_decided or entry.binding is not None:
        return False
    return entry.kind is Kind.PARAMETER or not entry.is_real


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
        self._labeller = Labeller()
        self._storages = Storages(self._look, is_dry)
        self._recorder = OperatorMode(self._storages)
        self._disguise = FunctionMode(self._recorder, adopt=lambda tensor: None)
        self._views: dict[TensorEntry, View] = {}
        self._stand_ins: dict[TensorEntry, StandIn] = {}
        self._held: dict[Values, TensorEntry] = {}
        self._path = ""  # of the module whose code is running
        self.notes: list[str] = []

    def run(self, init_fn: InitFn | None, snapshot: Snapshot) -> list[TensorEntry]:
        """Gives the entries their recipes, and returns them with those that the code has added."""
        with _compat.without_modes():
            for entry in self._entries:
                self._seed(entry)
            tensors = [each.tensor for each in self._entries]
            versions = _compat.keeping_versions([*tensors, *[t.local for t in self._entries]])
        start = _steps.now()
        root, model = self._named[0]
        modules = list(_children_first(model, root, None))
        unloaded = [each.tensor for each in self._entries if not each.is_kept]
        with (
            versions,
            _hugging_face.as_in_the_constructor([each for _, each in self._named], unloaded),
            torch.no_grad(),
            _function_mode.recording(self._disguise, self._device) as self.notes,
        ):
            self._run_defaults(modules, with_schemes=init_fn is None)
            if init_fn is not None:
                self._close(lambda entry: entry.is_decided)
                self._recorder.fuses_inverse_cdf = any(each.binding for each in self._entries)
                for path, module, _ in modules:
                    self._call(path, module, init_fn, module)
            with _compat.without_modes():
                self.notes += unseen_writes(self._written_unseen())
        if self._is_dry:
            for generator, state in self._recorder.generators.items():
                generator.set_state(state)
        with _compat.without_modes():
            return self._finish(start, snapshot, is_guess=init_fn is None)

    def close(self) -> None:
        """The tape and this object are full of cycles, which must not keep weights alive."""
        for view in self._views.values():
            view.memory.writes.clear()
        self._storages.before_use.clear()
        vars(self).clear()

    def _written_unseen(self) -> list[str]:
        return [
            entry.name
            for entry, view in self._views.items()
            if entry.shard is None and _compat.version(entry.local) > view.memory.expected_version
        ]

    def _look(self, recipe: Recipe) -> Keys:
        self._labeller.label_look(_slots.join(self._path, "<temporary>"), recipe)
        return self._keys

    def _seed(self, entry: TensorEntry) -> None:
        """Puts on the tape what a tensor holds before any code runs."""
        device = entry.local.device if entry.is_real else self._device
        if entry.shard is None:
            view = self._storages.add(entry.local, device)
            self._storages.given.add(view.memory)
            view.memory.expected_version += _compat.version(entry.local)
        else:
            self._stand_ins[entry] = StandIn(entry, self._disguise, device)
            view = self._stand_ins[entry].whole
        self._views[entry] = view
        self._disguise.protected.add(id(entry.tensor))
        view.memory.name = view.memory.name or entry.name
        self._labeller.own(entry.name, view)

        if (dist := entry.rule or entry.last_resort) is not None:
            _initial_values.rule(view, self._keys.of_label(Label(None, entry.name, 0)), dist)
        elif entry.was_recorded_as_shard:
            _steps.append(Unknown(view, _RECORDED_AS_SHARD))
        elif (binding := entry.binding) is not None:
            _initial_values.continue_recording(view, binding, entry.fault)
            self._labeller.inherit(entry.name, binding.recording.draws.get(binding.name, ()))
        elif entry.is_real and (entry.is_kept or entry.kind is not Kind.PARAMETER):
            held = Values(
                view, _shards.pieces(entry.local, entry.shard or Shard.whole(entry.shape))
            )
            self._held[held] = entry
            _steps.append(held)

    def _close(self, is_closed: Callable[[TensorEntry], bool]) -> None:
        """A memory that several tensors share stays open if one of them is."""
        open_ones = {view.memory for each, view in self._views.items() if not is_closed(each)}
        for view in self._views.values():
            view.memory.is_closed = view.memory not in open_ones

    def _call(self, path: str, module: Module, code: Callable[..., object], *args: Module) -> None:
        self._path = path
        try:
            code(*args)
        except Exception as error:
            error.add_note(f"while initializing module {path!r} ({type(module).__name__})")
            raise

    def _run_defaults(
        self, modules: Sequence[tuple[str, Module, InitFn | None]], with_schemes: bool
    ) -> None:
        def is_closed(entry: TensorEntry) -> bool:
            return entry.is_decided or entry.binding is not None

        self._close(is_closed)
        self._recorder.fuses_inverse_cdf = False  # Unrecorded, that chain's own values are frozen.
        slots = [slot for each in self._entries if not is_closed(each) for slot in each.slots]
        wanted = _slots.with_ancestors(self._named, {slot.module for slot in slots})
        modules = [each for each in modules if each[1] in wanted]

        visits: dict[str, _hugging_face.Visit] = {}
        with self._untied() as borrowers:
            for path, module, _ in modules:
                if (reset := _compat.default_initializer(module)) is not None:
                    with self._sparing(borrowers.get(module, ())):
                        self._call(path, module, reset)
            for path, module, scheme in modules if with_schemes else ():
                if scheme is not None and module in wanted:
                    wanted.remove(module)
                    self._call(path, module, scheme, module)
                    visits[path] = _hugging_face.Visit(module)
        if asked := [path for path, visit in visits.items() if visit.was_asked_about]:
            self.notes.append(
                f"the model's scheme asks whether {_rules.listed(asked)} is initialized, and may "
                "do otherwise in its constructor: build the model with shardinit.torch.deferred"
            )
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
        """A module's defaults went to a tensor of its own, before it was tied to another's."""
        stand_ins = self._disguise.stand_ins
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
            self._disguise.stand_ins.pop(id(entry.tensor), None)

    def _finish(self, start: int, snapshot: Snapshot, is_guess: bool) -> list[TensorEntry]:
        entries = self._follow_assignments() if snapshot.has_changed() else self._given
        for entry in entries:
            if entry in self._views and not entry.is_decided:
                self._settle(entry, start, is_guess)
        recipes = [(each.name, each.recipe) for each in entries if each.recipe is not None]
        self._labeller.label(recipes)

        # Old values that something still needs must outlast the writes.
        for _, recipe in recipes:
            for step in recipe.steps:
                if not isinstance(step, Values) or (owner := self._held.pop(step, None)) is None:
                    continue
                if owner.recipe is not None and not self._is_dry:
                    step.pieces = [(piece.clone(), index) for piece, index in step.pieces]

        self._disguise.stand_ins.clear()
        owned: set[Memory] = {recipe.view.memory for _, recipe in recipes}
        self._storages.release_strays(
            owned, lambda recipe: not self._is_dry or is_small_constant(recipe)
        )
        return entries

    def _settle(self, entry: TensorEntry, start: int, is_guess: bool) -> None:
        view, stand_in = self._views[entry], self._stand_ins.get(entry)
        if stand_in is not None:
            stand_in.check(start)
        if stand_in is not None and stand_in.is_local:
            final = stand_in.local
        else:
            current = self._disguise.in_place_of(entry.tensor)
            final = self._storages.view(current)
            if final != view and stand_in is None:
                entry.local = on_meta(current)
            elif (final.layout.shape, final.dtype) != (view.layout.shape, view.dtype):
                raise ValueError(
                    f"the model's code reshapes or casts the sharded {entry.name!r}: do that "
                    "before sharding"
                )
        if final != view:
            self._labeller.own(entry.name, final)
        elif not _steps.was_written(view, start) and entry.last_resort is None:
            return
        entry.recipe, entry.fault = Recipe(final, _steps.now()), None
        entry.is_guessed = is_guess

    def _follow_assignments(self) -> list[TensorEntry]:
        """The entries, after code has put other tensors in the modules."""
        known = {id(each.tensor): each for each in self._given}
        names = {}
        for entry in self._entries:
            slot = entry.slots[0]
            current = slot.store.get(slot.attribute, entry.tensor)
            names[slot.module, slot.attribute] = entry.name
            if current is entry.tensor:
                continue
            is_new = isinstance(current, torch.Tensor) and id(current) not in known
            if entry.is_decided:
                self._put_back(entry)
            elif is_new and entry.shard is not None and not _compat.is_dtensor(current):
                self._disguise.stand_ins[id(entry.tensor)] = entry.tensor, current
                self._put_back(entry)

        root, model = self._named[0]
        entries = []
        for tensor, slots in _slots.tensors(_slots.modules(model, root)).values():
            first = slots[0]
            name = names.get((first.module, first.attribute)) or self._names.alias(first.path)
            entries.append(known.get(id(tensor)) or self._new_entry(name, tensor, slots))
        return entries

    def _new_entry(self, name: str, tensor: torch.Tensor, slots: list[Slot]) -> TensorEntry:
        local = _shards.local_of(tensor)
        entry = TensorEntry(name, tensor, slots, local, _shards.shard_of(tensor, slots[0].module))
        entry.is_kept = not is_dense(local) or local.device.type == self._device.type
        if not entry.is_kept:
            view = self._storages.view(local)
            self._labeller.own(name, view)
            entry.local, entry.recipe = on_meta(local), Recipe(view, _steps.now())
        return entry
