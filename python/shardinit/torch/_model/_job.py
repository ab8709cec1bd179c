"""One call of `plan` or `materialize`: from the request to each tensor's recipe."""

import fnmatch
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch.nn import Module

from shardinit import Algorithm, Key, _rules
from shardinit.torch._compat import _frames, _modes
from shardinit.torch._compat._process import paused_collector
from shardinit.torch._model import (
    _checks,
    _copies,
    _equal_keys,
    _existing,
    _inventory,
    _megatron,
    _names,
    _placement,
    _recordings,
    _shared_memory,
    _slots,
    _transformer_engine,
)
from shardinit.torch._model._allocate import Installation
from shardinit.torch._model._apply_rules import apply_rules
from shardinit.torch._model._defaults import awaits_defaults
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._reinit import InitFn, Reinit
from shardinit.torch._record import _edit_keys, _hooks, _initial_values, _published, _session
from shardinit.torch._tape import _real_values, _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Label

Patterns = str | Collection[str]


class Request(NamedTuple):
    """The arguments of `materialize`, or of one of its like."""

    key: Key
    rules: _rules.Rules | None = None
    init_fn: InitFn | None = None
    prefix: str = ""
    aliases: Mapping[str, str] | None = None
    only_missing: bool | None = None
    reset_parameters: bool = False
    unkeyed: Patterns = ()
    algorithm: Algorithm = "philox"
    device: torch.device | str | int | None = None
    is_dry: bool = False
    redraws: bool = False
    """Whether, by default, what an earlier `materialize` wrote gets its recipe again."""


class Job:
    """Call `prepare`, and then `close` whatever happens. Unless it has been given an installation
    by then, the model is as it was."""

    def __init__(self, model: Module, request: Request) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if _session.is_recording():
            raise RuntimeError(
                "materialize and plan cannot run inside deferred or an initializer: call them "
                "before or after"
            )
        self._model, self._request = model, request
        self.entries: list[TensorEntry] = []
        self._snapshot: _slots.Snapshot | None = None
        self._reinit: Reinit | None = None
        self.installation: Installation | None = None

    def prepare(self) -> None:
        """Gives each entry its recipe, after every error."""
        request = self._request
        paused_collector.hold(self)
        _frames.check_frames()
        self.named = _slots.modules(self._model, _names.root_path(self._model, request.prefix))
        self._names = _names.Names(self.named, request.aliases or {}, request.prefix)
        self.keys = Keys(self._key_of, request.algorithm)
        with _modes.NotFollowing(), _modes.without_function_hooks():
            self._take_inventory()
            device = _placement.default_device(self.entries, request.device)
            self._place(device)
        for entry in self.entries:
            if not entry.is_kept:
                _transformer_engine.refuse_quantized(entry.slots[0].module)
        if request.init_fn is not None:
            _megatron.refuse_init_fn_on_copies(self.entries)

        resets = request.reset_parameters and any(map(awaits_defaults, self.entries))
        if resets or request.init_fn is not None:
            self._snapshot = _slots.Snapshot(self.named)
            self._reinit = Reinit(self.entries, self._names, self.keys, device, request.is_dry)
            self.entries = self._reinit.run(
                request.init_fn, resets, self._snapshot, asked_to_keep=bool(request.only_missing)
            )
            with _modes.without_modes():
                self._place(device)
                self._accept_unkeyed()
                _edit_keys.settle([entry.recipe for entry in self.entries if entry.recipe])
        with _modes.without_modes():
            _checks.refuse(self.entries, request.algorithm)
            if request.only_missing is not False:
                _existing.refuse_lost_checkpoint(self.entries)
                _existing.refuse_replacing_loaded(self.entries)
            if request.prefix:
                _checks.refuse_part_built_alone(self._model, self.entries)
            _equal_keys.refuse(self.entries, self._names, request.key)
            _copies.refuse_parted(self.entries)
            _checks.warn_of_whole_tensors(self.entries)

    def _key_of(self, label: Label) -> Key:
        key = self._request.key.fold_in(self._names.of_label(label))
        if label.edit:
            return key.fold_in("edit").fold_in(label.edit)
        return key.fold_in(label.repeat) if label.repeat else key

    def _keeps(self, entry: TensorEntry) -> bool:
        if self._request.only_missing is not None:
            return self._request.only_missing
        return not (self._request.redraws and _recordings.was_materialized(entry))

    def _take_inventory(self) -> None:
        """Finds each tensor's recording and its rule."""
        request, held = self._request, list(_slots.tensors(self.named).values())
        entries = self.entries = _inventory.entries_of(held, self._names, self._keeps)
        self._accept_unkeyed()
        if request.only_missing is None:
            is_recorded = any(e.is_on_tape for e in entries) or _slots.is_recorded(self.named)
            _existing.refuse_doubtful(entries, is_recorded)
        _edit_keys.settle([entry.recorded for entry in entries if entry.recorded])
        if request.rules is not None:
            apply_rules(entries, request.rules, self._names, bool(request.only_missing))
        for entry in entries:
            if entry.rule is not None:
                view = _initial_values.new_view(entry.shape, entry.local.dtype)
                key = self._key_of(Label(None, entry.name, 0))
                _initial_values.from_rule(view, key, entry.rule)
                entry.recipe = Recipe(view, _steps.now())

    def _accept_unkeyed(self) -> None:
        unkeyed = self._request.unkeyed
        for pattern in [unkeyed] if isinstance(unkeyed, str) else unkeyed or ():
            for entry in self.entries:
                names = [entry.name, *(slot.path for slot in entry.slots)]
                entry.may_be_unkeyed |= bool(fnmatch.filter(names, pattern))

    def _place(self, default: torch.device) -> None:
        _placement.place_all(self.named, self.entries, default, self._request.device is not None)

    def close(self) -> None:
        try:
            if self._reinit is not None:
                self._reinit.close()
            if self.installation is not None:
                self._install(self.installation)
            elif self._snapshot is not None:
                self._snapshot.restore()
            _hooks.while_deferred.release(self)  # This may have been the last deferred model.
        finally:
            paused_collector.release(self)

    def _install(self, installation: Installation) -> None:
        with torch.inference_mode(False), _modes.without_modes():
            _recordings.remember(self.named, self.entries)
            _equal_keys.remember(self.entries, self._request.key)
            _shared_memory.note_materialized(self.entries)
            installation.finish()
        installation.refresh_fsdp_references(self.named, self.entries)
        _real_values.release(_recordings.kept_memories(self.named), _published.all_memories)
