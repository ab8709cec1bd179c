"""One call of `plan` or `materialize`: from the request to each tensor's recipe."""

import gc
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.nn import Module

from shardinit import Algorithm, Key, _rules
from shardinit._warnings import warn
from shardinit.torch import _compat
from shardinit.torch._model import (
    _checks,
    _copies,
    _guesses,
    _inventory,
    _megatron,
    _names,
    _notes,
    _placement,
    _recordings,
    _reinit,
    _slots,
)
from shardinit.torch._model._allocate import Installation
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._reinit import InitFn, Reinit
from shardinit.torch._record import _initial_values, _session, _storages
from shardinit.torch._tape import _real_values, _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Label


class Request(NamedTuple):
    rules: _rules.Rules | None
    init_fn: InitFn | None
    prefix: str
    aliases: Mapping[str, str] | None
    only_missing: bool | None
    key: Key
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
        self._had_collector = gc.isenabled()
        self._snapshot: _slots.Snapshot | None = None
        self._reinit: Reinit | None = None
        self.installation: Installation | None = None

    def prepare(self) -> None:
        """Gives each entry its recipe, after every error and warning."""
        # We make a few lasting objects for each tensor, and Python would answer by searching its
        # whole heap for garbage, again and again.
        gc.disable()
        rules, init_fn, prefix, aliases, only_missing, root, algorithm, asked, is_dry, _ = (
            self._request
        )
        self.named = named = _slots.modules(self._model, _names.root_path(self._model, prefix))
        names = _names.Names(named, aliases or {}, follow_paths=bool(prefix))

        def key_of(label: Label) -> Key:
            key = root.fold_in(names.of_label(label))
            if label.edit:
                return key.fold_in("edit").fold_in(label.edit)
            return key.fold_in(label.repeat) if label.repeat else key

        self.keys = Keys(key_of, algorithm)
        with _compat.NotFollowing(), _compat.without_function_hooks():
            held = list(_slots.tensors(named).values())
            is_recorded = _inventory.is_recorded(named, held)
            entries = _inventory.entries_of(held, names, lambda e: self._keeps(e, is_recorded))
            if rules is not None:
                must_cover = init_fn is None and not is_recorded
                _inventory.apply_rules(
                    entries, rules, must_cover=must_cover, counts_kept=bool(only_missing)
                )
            for entry in entries:
                if entry.rule is not None:
                    view = _initial_values.new_view(entry.shape, entry.local.dtype)
                    _initial_values.from_rule(view, key_of(Label(None, entry.name, 0)), entry.rule)
                    entry.recipe = Recipe(view, _steps.now())
            device = _placement.default_device(entries, asked)
            _placement.place_all(named, entries, device, overrides=asked is not None)

        notes = list(_notes.on_names(named, prefix, bool(init_fn or rules)))
        if not aliases and not prefix:
            notes += _megatron.notes_on_other_experts(named)
        if init_fn is not None:
            notes += _megatron.notes_on_init_fn(entries)
        if _reinit.is_needed(entries, init_fn):
            self._snapshot = _slots.Snapshot(named)
            self._reinit = Reinit(named, entries, names, self.keys, device, is_dry)
            entries = self._reinit.run(init_fn, self._snapshot, asked_to_keep=bool(only_missing))
            notes += self._reinit.notes
            with _compat.without_modes():
                _placement.place_all(named, entries, device, overrides=asked is not None)
        self.entries = entries
        with _compat.without_modes():
            caveat = _checks.caveat(named, is_recorded, init_fn is not None)
            notes += _recordings.keep_what_was_released(entries)
            _checks.refuse(entries, algorithm, caveat)
            _recordings.refuse_equal_keys(entries, names)
            notes += _recordings.check_repeated_draws(entries)
            notes += _guesses.notes(named, entries)
            notes += _copies.notes(entries)
            notes += _notes.on_tensors(entries, only_missing, caveat)
        for note in notes:
            warn(*note)

    def _keeps(self, entry: TensorEntry, is_recorded: bool) -> bool:
        if self._request.only_missing is not None:
            return self._request.only_missing
        return is_recorded and not (self._request.redraws and _recordings.was_materialized(entry))

    def close(self) -> None:
        try:
            if self._reinit is not None:
                self._reinit.close()
            if self.installation is not None:
                self._install(self.installation)
            elif self._snapshot is not None:
                self._snapshot.restore()
        finally:
            if self._had_collector:
                gc.enable()

    def _install(self, installation: Installation) -> None:
        with torch.inference_mode(False), _compat.without_modes():
            _recordings.remember(self.named, self.entries)
            installation.finish()
        installation.refresh_fsdp_references(self.named, self.entries)
        _real_values.release_all_but(list(_storages.published.values()))
